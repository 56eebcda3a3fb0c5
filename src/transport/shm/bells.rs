//! Which rings are polled, and how a rank hears of the rest.
//!
//! A rank polls only its *hot* rings. The writer of any other rings the reader's doorbell, which
//! makes that ring hot; one that stays idle cools again. Going to sleep is cooling every ring,
//! unless the rank has cooled some just before.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use shm_ring::raw::fence;

use super::{Neighbour, Shm, neighbour};
use crate::Rank;
use crate::transport::{Sleep, Transport, clock};

/// The longest sleep with no heavy fence before it, so that a bell may be missed.
const UNFENCED_SLEEP: Duration = Duration::from_millis(2);

/// The heavy fence interrupts every running rank of the machine. So a node's ranks make at most one
/// in this time, all together.
const FENCE_INTERVAL: Duration = Duration::from_micros(250);

/// Bounds how often a rank makes the heavy fence.
pub(super) struct FenceLimit {
    interval: Duration,
    /// `None` if the fence does not reach every member.
    next: Option<Instant>,
}

impl FenceLimit {
    pub fn new(members: usize, reaches_all: bool) -> Self {
        Self { interval: FENCE_INTERVAL * members as u32, next: reaches_all.then(clock::now) }
    }

    /// Whether a fence may be made `now`. If so, it is counted.
    fn allows(&mut self, now: Instant) -> bool {
        self.next
            .as_mut()
            .filter(|next| now >= **next)
            .map(|it| *it = now + self.interval)
            .is_some()
    }
}

impl Shm {
    /// Asks every writer, and every reader that owes us room, to wake this rank.
    pub(super) fn arm_doorbell(&mut self) -> Option<Sleep> {
        self.ask_for_room(true);
        let mut limit = if self.fences.next.is_some() { Duration::MAX } else { UNFENCED_SLEEP };
        let needs_fence = !(self.hot.is_empty() && self.blocked.is_empty());
        if needs_fence && self.fences.allows(clock::now()) {
            self.cool(|_| true);
        } else if needs_fence {
            // The rings stay hot. Only a frame that is being written just now rings no bell.
            self.ask_hot_rings_for_bells(true);
            limit = UNFENCED_SLEEP;
        }
        let has_room = self.blocked.iter().any(|&peer| {
            let Neighbour { writer, refused, .. } = neighbour(&mut self.neighbours, peer);
            writer.as_mut().zip(*refused).is_some_and(|(it, (len, keep))| it.has_room(len, keep))
        });
        let has_input = self.hot.iter().any(|&peer| self.has_input(peer));
        let is_cool = self.hot.is_empty() || limit == UNFENCED_SLEEP;
        if has_room || has_input || !is_cool || !self.doorbell.try_sleep() {
            self.withdraw_requests();
            return None;
        }
        Some(Sleep::on(self.alarm.descriptor(), limit))
    }

    fn ask_hot_rings_for_bells(&mut self, wanted: bool) {
        for &peer in &self.hot {
            if let Some(reader) = &mut neighbour(&mut self.neighbours, peer).reader {
                reader.set_wants_bell(wanted);
            }
        }
    }

    pub(super) fn room_bell(&self) -> usize {
        self.node.roster.len()
    }

    pub(super) fn departure_bell(&self) -> usize {
        self.node.roster.len() + 1
    }

    #[cold]
    pub(super) fn ring(&mut self, peer: Rank, bell: usize) {
        if neighbour(&mut self.neighbours, peer).doorbell.ring(bell) {
            self.alarm.wake(peer);
        }
    }

    #[cold]
    pub(super) fn note_refusal(&mut self, peer: Rank, len: usize, keep_free: usize) {
        let refused = &mut neighbour(&mut self.neighbours, peer).refused;
        if refused.replace((len, keep_free)).is_none() {
            self.blocked.push(peer);
        }
    }

    fn ask_for_room(&mut self, wanted: bool) {
        for &peer in &self.blocked {
            if let Some(writer) = &mut neighbour(&mut self.neighbours, peer).writer {
                writer.set_wants_bell(wanted);
            }
        }
    }

    /// Undoes what a sleep has asked for. The next flush notes again the refusals that still stand.
    pub(super) fn withdraw_requests(&mut self) {
        self.ask_hot_rings_for_bells(false);
        self.ask_for_room(false);
        for peer in self.blocked.drain(..) {
            neighbour(&mut self.neighbours, peer).refused = None;
        }
    }

    /// Returns whether a member has rung to say that it has left.
    #[cold]
    pub(super) fn heat_rung_rings(&mut self) -> bool {
        let (mut departure, departure_bell) = (false, self.departure_bell());
        let Self { doorbell, neighbours, node, hot, .. } = self;
        doorbell.answer(|bell| {
            departure |= bell == departure_bell;
            if let Some(peer) = node.roster.get(bell).map(|member| member.rank())
                && let Some(Some(from)) = neighbours.get_mut(peer.index())
                && !(from.hot || from.gone)
            {
                from.reader.get_or_insert_with(|| node.reader(bell)).set_wants_bell(false);
                (from.hot, from.active) = (true, true);
                hot.push(peer);
            }
        });
        self.note_hot_rings();
        departure
    }

    pub(super) fn cool_idle_rings(&mut self) {
        self.polls = 0;
        let any_idle = self.hot.iter().any(|&peer| !neighbour(&mut self.neighbours, peer).active);
        if any_idle && self.fences.allows(clock::now()) {
            self.cool(|neighbour| !neighbour.active);
        }
        for &peer in &self.hot {
            neighbour(&mut self.neighbours, peer).active = false;
        }
    }

    /// Asks the chosen rings' writers for the bell, then looks once more: after the heavy fence,
    /// either we see a frame or its writer sees the request.
    fn cool(&mut self, chosen: impl Fn(&Neighbour) -> bool) {
        for &peer in &self.hot {
            let it = neighbour(&mut self.neighbours, peer);
            it.hot = !chosen(it);
            if let Some(reader) = it.reader.as_mut().filter(|_| !it.hot) {
                reader.set_wants_bell(true);
            }
        }
        fence::heavy();
        self.hot.retain(|&peer| {
            let it = neighbour(&mut self.neighbours, peer);
            if let Some(reader) = it.reader.as_mut().filter(|reader| !it.hot && !reader.is_empty())
            {
                reader.set_wants_bell(false);
                it.hot = true;
            }
            it.hot
        });
        self.note_hot_rings();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_makes_as_few_fences_however_many_ranks_it_has() {
        for members in [2, 20, 200] {
            let (mut limit, start) = (FenceLimit::new(members, true), Instant::now());
            let times = (0..100_000).map(|nth| start + Duration::from_micros(10 * nth));
            assert_eq!(times.filter(|&now| limit.allows(now)).count() * members, 4000);
        }
        assert!(!FenceLimit::new(2, false).allows(Instant::now()));
    }
}
