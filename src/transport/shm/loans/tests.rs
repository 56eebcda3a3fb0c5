//! Random lending between two pools of a real segment, held by one process.

use std::collections::BTreeSet;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shm_ring::Segment;

use super::block::HEADER;
use super::{Block, Pools, footprint, spread};
use crate::Rank;

const SIZE: usize = 1 << 20;

/// A lender and a receiver, in a segment of the length that `stretch` makes of the least.
fn pools(stretch: fn(u64) -> u64) -> (Segment, [Pools; 2]) {
    let each = footprint(SIZE as u64);
    let segment = Segment::create("loans", stretch(2 * each)).unwrap();
    let pools = [0, 1].map(|me| {
        let extents = [(Rank(0), 0..each), (Rank(1), each..2 * each)].into_iter();
        let presence = Arc::new(segment.hold(me).unwrap());
        Pools::new(segment.clone(), presence, extents, me as usize).unwrap()
    });
    (segment, pools)
}

#[derive(Clone, Debug)]
enum Step {
    Keep(usize),
    Send(usize),
    Drop(prop::sample::Index),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let len = || (0..=SIZE.ilog2()).prop_flat_map(|bits| 0..=1usize << bits);
    let step = prop_oneof![
        1 => len().prop_map(Step::Keep),
        4 => len().prop_map(Step::Send),
        4 => any::<prop::sample::Index>().prop_map(Step::Drop),
    ];
    prop::collection::vec(step, 0..400)
}

/// The bytes of the pages that `blocks` touch.
fn in_use(blocks: &[(Block, u8)]) -> usize {
    let page = rustix::param::page_size();
    let pages = blocks.iter().flat_map(|(block, _)| {
        let start = block.offset() as usize;
        start / page..(start + HEADER + block.bytes().len()).div_ceil(page)
    });
    pages.collect::<BTreeSet<_>>().len() * page
}

/// Checks that no block is overwritten, that memory stays within the pool, and that all of it comes
/// back. With `ample` offsets, it also checks that every loan that fits is granted.
fn run(steps: Vec<Step>, ample: bool) {
    let (segment, [mut lender, mut receiver]) = pools(if ample { spread } else { |len| len });
    let memory = || rustix::fs::fstat(&segment).unwrap().st_blocks as usize * 512;
    let most = memory() + SIZE + (64 << 10);
    let check =
        |(block, fill): (Block, u8)| assert!(*block.bytes() == *vec![fill; block.bytes().len()]);
    let mut blocks = Vec::new();
    for (step, fill) in steps.into_iter().zip((1..=u8::MAX).cycle()) {
        match step {
            Step::Drop(_) if blocks.is_empty() => {}
            Step::Drop(nth) => check(blocks.swap_remove(nth.index(blocks.len()))),
            Step::Keep(len) | Step::Send(len) => {
                let Some(mut block) = lender.lend(len).unwrap() else {
                    assert!(!ample || in_use(&blocks) + len > SIZE, "{len} bytes would fit");
                    continue;
                };
                block.bytes_mut().fill(fill);
                if matches!(step, Step::Send(_)) {
                    let offset = block.offset();
                    lender.hand_over(block, Rank(1));
                    block = receiver.open(Rank(0), offset, len).unwrap();
                    assert!(lender.has_borrowers());
                }
                blocks.push((block, fill));
            }
        }
        assert!(memory() <= most);
    }
    blocks.into_iter().for_each(check);
    let whole = lender.lend(SIZE).unwrap();
    assert!(whole.is_some() && lender.lend(SIZE).unwrap().is_none() && !lender.has_borrowers());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_loan_that_fits_is_granted_and_memory_stays_within_the_pool(steps in steps()) {
        run(steps, true);
    }

    #[test]
    fn a_pool_with_no_offsets_to_spare_still_gets_everything_back(steps in steps()) {
        run(steps, false);
    }
}

#[test]
fn a_block_outside_its_senders_pool_is_refused() {
    let (segment, [mut lender, mut receiver]) = pools(spread);
    let offset = lender.lend(0).unwrap().unwrap().offset();
    for (from, offset, len) in [
        (0, 0, 0),
        (0, offset + 8, 0),
        (0, offset, usize::MAX),
        (0, segment.len(), 0),
        (1, offset, 0),
        (2, offset, 0),
    ] {
        assert!(receiver.open(Rank(from), offset, len).is_err());
    }
}
