//! The schedules of a rank's latest calls. A solver makes the same few again and again.
#![forbid(unsafe_code)]

use super::Schedule;

const KEPT: usize = 8;

#[derive(Default)]
pub(crate) struct Plans {
    schedules: [Schedule; KEPT],
    /// The one to give up next.
    oldest: usize,
}

impl Plans {
    /// Keeps the schedule in hand, if it can serve again. In its place comes one that `fits`, or
    /// else one to write over. Returns whether it fits.
    #[inline]
    pub fn exchange(&mut self, in_hand: &mut Schedule, fits: impl Fn(&Schedule) -> bool) -> bool {
        let is_spent = |schedule: &Schedule| schedule.key == Schedule::NO_KEY;
        let found = self.schedules.iter().position(fits);
        if found.is_some() || !is_spent(in_hand) {
            let slot = found.or_else(|| self.schedules.iter().position(is_spent));
            let slot = slot.unwrap_or_else(|| {
                self.oldest = (self.oldest + 1) % KEPT;
                self.oldest
            });
            std::mem::swap(in_hand, &mut self.schedules[slot]);
        }
        found.is_some()
    }
}
