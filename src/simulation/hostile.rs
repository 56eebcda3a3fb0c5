//! A peer that sends any bytes at all. It may be expelled, but it must not crash the rank, write
//! outside a buffer, or make it hold more than the budget.

use super::wire::{Wire, deliver};
use crate::buffer::Region;
use crate::envelope::{Context, Label, Pattern};
use crate::protocol::{Mode, Protocol, Target};
use crate::{Rank, Tag, Tags};

const BUDGET: u64 = 2048;
const GUARD: u8 = 0xa5;

/// Feeds frames, each after a byte that gives its length, to a rank with operations under way.
/// Returns whether the sender was expelled.
pub fn frames(mut bytes: &[u8]) -> bool {
    let peer = Rank(1);
    let payload = [1u8; 400];
    let mut buffers = [[GUARD; 401]; 4];
    let mut wire = Wire::new(2, BUDGET, false, 1000);
    let mut protocol = Protocol::new(Rank(0), 2, BUDGET, 100);

    for (nth, buffer) in buffers.iter_mut().enumerate() {
        let label = Label { context: Context::WORLD, tag: Tag(0), len: payload.len() };
        // SAFETY: both arrays outlive the protocol, and are left alone until it is dropped.
        let (from, into) = unsafe { (Region::of(&payload), Region::of_mut(&mut buffer[..400])) };
        super::send(&mut protocol, &mut wire, (Rank(0), peer), label, Mode::Standard, &from);
        let pattern = Pattern {
            context: Context::WORLD,
            tags: Tags::masked(Tag(nth as u64), 3),
            source: None,
        };
        protocol.post_recv(&pattern.into(), Target::buffer(into));
    }
    while let Some((&len, rest)) = bytes.split_first() {
        let frame;
        (frame, bytes) = rest.split_at(rest.len().min(len.into()));
        protocol.flush(&mut wire);
        deliver(&mut protocol, peer, frame, bytes.len() % 200);
        assert!(protocol.snapshot(|_| None).unexpected_bytes <= BUDGET);
    }
    protocol.flush(&mut wire);
    protocol.leave(&mut wire);
    let expelled = !protocol.failures().is_empty();
    drop(protocol);
    assert!(wire.placements.is_empty() && buffers.iter().all(|buffer| buffer[400] == GUARD));
    expelled
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Close enough to a real frame to get past the first checks.
    fn frame() -> impl Strategy<Value = Vec<u8>> {
        let operation = (0..9u64).prop_map(|slot| (slot + 1) << 32 | slot);
        let word = prop_oneof![3 => 0..4u64, 3 => 0..500u64, 3 => operation, 1 => any::<u64>()];
        let payload = prop_oneof![3 => Just(0), 1 => 0..190usize];
        (0..21u64, prop::array::uniform6(word), payload).prop_map(|(kind, words, payload)| {
            let header = [kind].into_iter().chain(words).flat_map(u64::to_le_bytes);
            [56 + payload as u8].into_iter().chain(header).chain(vec![7; payload]).collect()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_frames_break_a_rank(frames in prop::collection::vec(frame(), 0..8)) {
            super::frames(&frames.concat());
        }
    }

    #[test]
    fn a_send_has_only_one_zero_copy_transfer() {
        let (cts, first_send, place) = (8, 1 << 32, 1);
        let header = [cts, 0, first_send, 400, place, 0, 7].map(u64::to_le_bytes);
        let frame = [&[56], header.as_flattened()].concat();
        assert!(!super::frames(&frame));
        assert!(super::frames(&frame.repeat(2)));
    }

    #[test]
    fn a_malformed_frame_expels_its_sender_and_a_good_one_does_not() {
        assert!(super::frames(&[3, 1, 2, 3]));
        assert!(!super::frames(&[[16, 1].as_slice(), &[0; 15]].concat()));
    }
}
