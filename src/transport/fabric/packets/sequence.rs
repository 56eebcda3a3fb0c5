//! Sequence numbers: they put one peer's packets back in order, and bound how many are under way.
//!
//! A packet advances the number by its weight, which is about the memory that a provider spends on
//! holding it. So one window bounds both many small packets and a few large ones. A packet with no
//! records only acknowledges, and weighs nothing. All arithmetic wraps.
#![forbid(unsafe_code)]

/// The weight that may be unacknowledged before a send queue takes no new packet.
pub(crate) const WINDOW: u32 = 4 << 20;

/// How far ahead of the expected packet another may be: the window, and what was queued when the
/// window filled.
const HORIZON: u32 = 2 * WINDOW;

/// After how many ticks without an answer a sender says what it has sent.
pub(crate) const REMINDER_TICKS: u32 = 8;

/// For how many ticks a receiver waits for what has left its sender, before it counts as lost.
/// Ticks pass only while a rank polls, so a busy one misjudges nothing.
pub(crate) const LOSS_TICKS: u32 = 30;

/// Close to the wrap, so that every job crosses it early.
const FIRST: u32 = 0u32.wrapping_sub(WINDOW / 8);

#[inline]
fn weight(records_len: usize) -> u32 {
    if records_len == 0 { 0 } else { records_len.max(8 << 10) as u32 }
}

/// The sender's side.
pub(crate) struct Window {
    next: u32,
    acknowledged: u32,
    /// Since the last packet with records.
    ticks: u32,
}

impl Window {
    pub fn new() -> Self {
        Self { next: FIRST, acknowledged: FIRST, ticks: 0 }
    }

    /// The number of the next packet.
    #[inline]
    pub fn next(&self) -> u32 {
        self.next
    }

    #[inline]
    pub fn advance(&mut self, records_len: usize) {
        self.next = self.next.wrapping_add(weight(records_len));
        if records_len > 0 {
            self.ticks = 0;
        }
    }

    /// Counts a tick. Returns whether the peer is due a reminder, which it is ever more rarely.
    pub fn tick(&mut self) -> bool {
        self.ticks = self.ticks.wrapping_add(1);
        self.unacknowledged() > 0 && self.ticks >= REMINDER_TICKS && self.ticks.is_power_of_two()
    }

    #[inline]
    pub fn unacknowledged(&self) -> u32 {
        self.next.wrapping_sub(self.acknowledged)
    }

    /// Notes that everything before `number` has arrived. An overtaken number changes nothing.
    #[inline]
    pub fn acknowledge(&mut self, number: u32) {
        if number.wrapping_sub(self.acknowledged) <= self.unacknowledged() {
            self.acknowledged = number;
        }
    }

    /// Whether everything before `number`, which this window has reached, has arrived.
    #[inline]
    pub fn has_arrived(&self, number: u32) -> bool {
        self.next.wrapping_sub(number) >= self.unacknowledged()
    }
}

/// What to do with a packet.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// Deliver it, and then whatever [`Inbox::take_due`] gives.
    Due,
    /// It is kept until its turn.
    Early,
    /// It has come another way already.
    Repeated,
    /// No peer that keeps to the window sends this.
    Impossible,
}

/// The receiver's side.
pub(crate) struct Inbox {
    expected: u32,
    /// What the peer was last told to be expected.
    reported: u32,
    /// Records by sequence number. They weigh at most [`HORIZON`] together.
    early: Vec<(u32, Vec<u8>)>,
    /// The peer is closing, and waits for acknowledgements.
    urged: bool,
    /// A packet that has left the peer and not arrived, and for how many ticks that has been known.
    missing: Option<(u32, u32)>,
}

impl Inbox {
    pub fn new() -> Self {
        Self { expected: FIRST, reported: FIRST, early: Vec::new(), urged: false, missing: None }
    }

    #[inline]
    pub fn expected(&self) -> u32 {
        self.expected
    }

    /// The weight that has been delivered but not acknowledged.
    #[inline]
    pub fn unreported(&self) -> u32 {
        self.expected.wrapping_sub(self.reported)
    }

    /// Whether the peer needs an acknowledgement now, rather than with the next packet or tick.
    #[inline]
    pub fn owes_report(&mut self, urgent: bool) -> bool {
        self.urged |= urgent;
        self.unreported() > if self.urged { 0 } else { WINDOW / 4 }
    }

    #[inline]
    pub fn mark_reported(&mut self) {
        self.reported = self.expected;
    }

    /// Notes that everything before `number` has left the peer.
    #[inline]
    pub fn sent_before(&mut self, number: u32) {
        if (1..=HORIZON).contains(&number.wrapping_sub(self.expected))
            && self.missing.is_none_or(|(missing, _)| missing != self.expected)
        {
            self.missing = Some((self.expected, 0));
        }
    }

    /// Counts a tick. Returns whether a packet has been lost, as when a connection is reset.
    pub fn tick(&mut self) -> bool {
        let still = self.missing.filter(|&(missing, _)| missing == self.expected);
        self.missing = still.map(|(missing, ticks)| (missing, ticks.saturating_add(1)));
        self.missing.is_some_and(|(_, ticks)| ticks == LOSS_TICKS)
    }

    /// Places a packet that has records.
    #[inline]
    pub fn arrive(&mut self, number: u32, records: &[u8]) -> Arrival {
        if number != self.expected {
            return self.keep(number, records);
        }
        self.expected = number.wrapping_add(weight(records.len()));
        Arrival::Due
    }

    #[cold]
    fn keep(&mut self, number: u32, records: &[u8]) -> Arrival {
        let is_past = self.expected.wrapping_sub(number) as i32 >= weight(records.len()) as i32;
        if is_past || self.early.iter().any(|&(early, _)| early == number) {
            return Arrival::Repeated;
        }
        let held: u32 = self.early.iter().map(|(_, records)| weight(records.len())).sum();
        if number.wrapping_sub(self.expected) > HORIZON || held + weight(records.len()) > HORIZON {
            return Arrival::Impossible;
        }
        self.early.push((number, records.to_vec()));
        Arrival::Early
    }

    /// The records of a kept packet whose turn has come.
    #[inline]
    pub fn take_due(&mut self) -> Option<Vec<u8>> {
        let index = self.early.iter().position(|&(number, _)| number == self.expected)?;
        let (number, records) = self.early.swap_remove(index);
        self.arrive(number, &records);
        Some(records)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::transport::fabric::tests::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn packets_come_out_once_and_in_order_however_they_arrive(
            lens in prop::collection::vec(1..66_000usize, 40),
            order in Just((0..40).collect::<Vec<usize>>()).prop_shuffle(),
        ) {
            let (mut window, mut inbox) = (Window::new(), Inbox::new());
            let mut numbers = Vec::new();
            for &len in &lens {
                numbers.push(window.next());
                window.advance(len);
            }
            let mut delivered = Vec::new();
            for index in order {
                if inbox.arrive(numbers[index], &vec![0; lens[index]]) == Arrival::Due {
                    delivered.push(lens[index]);
                    delivered.extend(std::iter::from_fn(|| inbox.take_due()).map(|due| due.len()));
                }
                let again = inbox.arrive(numbers[index], &vec![0; lens[index]]);
                prop_assert_eq!(again, Arrival::Repeated);
                window.acknowledge(inbox.expected());
                window.acknowledge(numbers[0]);
                let arrived = numbers.iter().skip(1).filter(|&&next| window.has_arrived(next));
                prop_assert_eq!(arrived.count(), delivered.len().min(39));
            }
            prop_assert_eq!(delivered, lens);
            prop_assert_eq!(window.unacknowledged(), 0);
        }
    }

    #[test]
    fn a_peer_that_ignores_the_window_cannot_fill_memory() {
        let mut inbox = Inbox::new();
        assert_eq!(inbox.arrive(FIRST.wrapping_add(HORIZON + 1), &[1]), Arrival::Impossible);
        assert_eq!(inbox.arrive(FIRST - 1, &[1]), Arrival::Impossible);
        let kept =
            (0..5000).take_while(|nth| inbox.arrive(FIRST + 1 + nth, &[1]) == Arrival::Early);
        assert_eq!(kept.count() as u32, HORIZON / weight(1));
    }
}
