//! Every collective gives what a sequential program would, wherever the ranks are and whoever dies.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::job;
use super::network::Network;
use crate::buffer::Region;
use crate::collective::Kind::{self, *};
use crate::collective::{Call, Extra, load, offers};
use crate::engine::Target;
use crate::engine::schedule::{Itemwise, Run, Step};
use crate::envelope::Context;
use crate::{Error, Group, Rank, Result};

/// The first and last rank that an item has been combined from, and a sum. Its size is no power of two,
/// and it is long, so that long vectors take few calls of the operation.
type Item = [u32; 21];
const UNTOUCHED: Item = [u32::MAX; 21];

fn item(rank: usize, nth: usize) -> Item {
    let mut item = [(nth * 7919 + rank * rank) as u32; 21];
    [item[0], item[1]] = [rank as u32; 2];
    item
}

/// Is associative, and allows only neighbours in the right order.
fn join(mut left: Item, right: Item) -> Item {
    assert_eq!(left[1] + 1, right[0]);
    (left[1], left[20]) = (right[1], left[20].wrapping_add(right[20]));
    left
}

#[derive(Clone, Debug)]
struct Case {
    nodes: Vec<u32>,
    is_crowded: bool,
    root: usize,
    /// In items: of every block, or of the longest if they are uneven.
    block: usize,
    /// How many messages each rank starts before it dies.
    lives: Vec<usize>,
    seed: u64,
}

impl Case {
    fn size(&self) -> usize {
        self.nodes.len()
    }

    /// How many items `from` has for `to`.
    fn count(&self, kind: Kind, from: usize, to: usize) -> usize {
        let uneven = |salt: usize| match (self.seed as usize >> (salt % 50)).wrapping_add(salt) % 4
        {
            0 => 0,
            share => self.block.div_ceil(share),
        };
        match kind {
            Gatherv | Allgatherv => uneven(from),
            Scatterv => uneven(to),
            Alltoallv => uneven(from * 17 + to),
            Barrier => 0,
            _ => self.block,
        }
    }

    fn input(&self, kind: Kind, rank: usize) -> Vec<Item> {
        let len = match kind {
            Scatter | Scatterv if rank != self.root => 0,
            Scatter | Scatterv | Alltoall | Alltoallv | ReduceScatter => {
                (0..self.size()).map(|to| self.count(kind, rank, to)).sum()
            }
            _ => self.count(kind, rank, 0),
        };
        (0..len).map(|nth| item(rank, nth)).collect()
    }

    /// The reference: what `rank` should have in its output.
    fn expected(&self, kind: Kind, inputs: &[Vec<Item>], rank: usize) -> Vec<Item> {
        let block = |from: usize| {
            let start = (0..rank).map(|to| self.count(kind, from, to)).sum();
            &inputs[from][start..][..self.count(kind, from, rank)]
        };
        let fold = |vectors: &mut dyn Iterator<Item = &[Item]>| {
            let first = vectors.next().map_or(vec![UNTOUCHED; self.block], <[_]>::to_vec);
            vectors
                .fold(first, |all, next| all.iter().zip(next).map(|(a, b)| join(*a, *b)).collect())
        };
        let up_to = |end: usize| fold(&mut inputs[..end].iter().map(Vec::as_slice));
        match kind {
            Reduce | Gather | Gatherv if rank != self.root => Vec::new(),
            Broadcast => inputs[self.root].clone(),
            Reduce | Allreduce | AllreduceInPlace => up_to(self.size()),
            Scan => up_to(rank + 1),
            ExclusiveScan => up_to(rank),
            ReduceScatter => fold(&mut (0..self.size()).map(block)),
            Scatter | Scatterv => block(self.root).to_vec(),
            Alltoall | Alltoallv => (0..self.size()).map(block).collect::<Vec<_>>().concat(),
            _ => inputs.concat(),
        }
    }

    /// Whether the result of `rank` may depend on `other`. A relay counts, but a leaf does not.
    fn depends(&self, kind: Kind, rank: usize, other: usize, relays: &[bool]) -> bool {
        match kind {
            Reduce | Gather | Gatherv => rank == self.root,
            Broadcast | Scatter | Scatterv => {
                rank != self.root && (other == self.root || relays[other])
            }
            Scan | ExclusiveScan => other < rank,
            _ => true,
        }
    }

    /// Runs every rank's call. Also says which ranks send anything.
    fn run(&self, calls: Vec<(Call<'_>, Extra<'_>)>) -> (Vec<Option<Result<()>>>, Vec<bool>) {
        let (members, topology) = job(&self.nodes, self.is_crowded);
        let begin = |(rank, (call, mut extra)): (&Rank, (Call<'_>, _))| {
            let mut run = Run::default();
            let checked =
                call.plan(&mut run.schedule, Context::WORLD, (&members, *rank), &topology);
            // SAFETY: the calls' buffers and operations outlast the runs.
            unsafe { load(&mut run, (Context::WORLD, self.seed), (&call, checked), &mut extra) };
            run
        };
        let mut runs: Vec<_> = members.iter().zip(calls).map(begin).collect();
        let sends = |run: &Run| run.schedule.steps.iter().any(|it| matches!(it, Step::Send(..)));
        let relays = runs.iter().map(sends).collect();
        let rng = fastrand::Rng::with_seed(self.seed);
        (Network::new(rng, &self.nodes, self.lives.clone()).run(&mut runs), relays)
    }

    fn check(&self, kind: Kind) {
        let ranks = 0..self.size();
        let inputs: Vec<_> = ranks.clone().map(|rank| self.input(kind, rank)).collect();
        let expected: Vec<_> =
            ranks.clone().map(|rank| self.expected(kind, &inputs, rank)).collect();
        let is_in_place = kind.blocks(self.size(), true)[0] == 0;
        let mut outputs: Vec<_> = match is_in_place {
            true => inputs.clone(),
            false => expected.iter().map(|it| vec![UNTOUCHED; it.len()]).collect(),
        };
        let counts = |rank| -> [Vec<_>; 2] {
            let sent = ranks.clone().map(|to| self.count(kind, rank, to));
            [sent.collect(), ranks.clone().map(|from| self.count(kind, from, rank)).collect()]
        };
        let (counts, join): (Vec<_>, _) =
            (ranks.clone().map(counts).collect(), Itemwise::new(join));
        let calls = outputs.iter_mut().enumerate().map(|(rank, output)| {
            let input = if is_in_place { &[] } else { &inputs[rank][..] };
            // SAFETY: the vectors are left alone until the runs have ended.
            let call = unsafe {
                Call::new(
                    kind,
                    Region::of(input),
                    Region::of_mut(&mut output[..]),
                    size_of::<Item>(),
                )
            };
            let call =
                call.rooted(Rank(self.root as u32)).counted(&counts[rank][0], &counts[rank][1]);
            (call, Extra::Operation(&join))
        });
        let (outcomes, relays) = self.run(calls.collect());
        for (rank, outcome) in outcomes.iter().enumerate() {
            match outcome {
                None => {}
                Some(Ok(())) => {
                    assert!(outputs[rank] == expected[rank], "{kind:?} is wrong on rank {rank}");
                    assert!(kind != Barrier || self.lives.iter().all(|&lives| lives > 0));
                }
                Some(Err(Error::PeerFailed(failure))) => {
                    let lost = failure.rank.index();
                    assert!(outcomes[lost].is_none() && self.depends(kind, rank, lost, &relays));
                }
                Some(Err(error)) => panic!("{kind:?} on rank {rank}: {error}"),
            }
        }
    }
}

fn cases(
    sizes: impl Strategy<Value = usize>,
    blocks: BoxedStrategy<usize>,
) -> impl Strategy<Value = Case> {
    sizes.prop_flat_map(move |size| {
        let placed = |node: fn(u32, u32) -> u32| {
            (1..=size as u32)
                .prop_map(move |n| (0..size as u32).map(|rank| node(rank, n)).collect())
        };
        let scattered = prop::collection::vec(0..3u32, size);
        let nodes = prop_oneof![
            Just(vec![0; size]),
            placed(|rank, n| rank / n),
            placed(|rank, n| rank % n),
            scattered
        ];
        let deaths = prop::collection::vec((0..size, prop_oneof![0..8usize, 0..3 * size]), 1..4);
        let lives = prop::option::of(deaths).prop_map(move |deaths| {
            let mut lives = vec![usize::MAX; size];
            deaths.into_iter().flatten().for_each(|(rank, messages)| lives[rank] = messages);
            lives
        });
        let lives = prop_oneof![1 => Just(vec![usize::MAX; size]), 2 => lives];
        (nodes, 0..size, blocks.clone(), lives, any::<(u64, bool)>()).prop_map(
            |(nodes, root, block, lives, (seed, is_crowded))| Case {
                nodes,
                is_crowded,
                root,
                block,
                lives,
                seed,
            },
        )
    })
}

fn config(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(16);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(config(400))]

    #[test]
    fn short_collectives_match_the_reference(case in cases(1..=17usize, (0..5usize).boxed())) {
        Kind::ON_BUFFERS.iter().for_each(|&kind| case.check(kind));
    }

    #[test]
    fn crowding_leaves_the_brackets_of_a_reduction_alone(case in cases(1..=17usize, Just(0).boxed())) {
        let brackets = Itemwise::new(|left: u64, right: u64| (left ^ left >> 7).wrapping_mul(0x9e37_79b9) ^ right << 1);
        let [roomy, crowded] = [false, true].map(|is_crowded| {
            let mut values: Vec<_> = (1..=case.size() as u64).map(|it| [it]).collect();
            let calls = values.iter_mut().map(|it| {
                // SAFETY: the values are left alone until the runs have ended.
                let call = unsafe { Call::new(AllreduceInPlace, Region::EMPTY, Region::of_mut(&mut it[..]), 8) };
                (call, Extra::Operation(&brackets))
            });
            Case { is_crowded, lives: vec![usize::MAX; case.size()], ..case.clone() }.run(calls.collect());
            values
        });
        prop_assert_eq!(roomy, crowded);
    }

    #[test]
    fn a_sparse_exchange_delivers_every_message_in_order(case in cases(1..=17usize, (0..5usize).boxed())) {
        let (ranks, members) = (0..case.size(), job(&case.nodes, false).0);
        let sent = |from, to| (0..case.count(Alltoallv, from, to) % 3).map(move |nth| vec![(from * to) as u8; nth * to]);
        let to_all = |from| ranks.clone().flat_map(move |to| sent(from, to).map(move |it| (Rank(to as u32), it)));
        let outgoing: Vec<Vec<_>> = ranks.clone().map(|from| to_all(from).collect()).collect();
        let mut incoming = vec![Vec::new(); case.size()];
        let calls = incoming.iter_mut().zip(&outgoing).zip(&members).map(|((received, messages), &me)| {
            // SAFETY: the messages are left alone until the runs have ended.
            let messages = messages.iter().map(|(to, bytes)| (*to, unsafe { Region::of(bytes) }));
            let group = Group::new(Context::WORLD, members.clone(), me);
            (Call::empty(SparseExchange, 1), offers::<u8>(&group, messages, Target::vector::<u8>(), received))
        });
        let (outcomes, _) = case.run(calls.collect());
        for (to, outcome) in outcomes.iter().enumerate() {
            let all = ranks.clone().flat_map(|from| sent(from, to).map(move |it| (Rank(from as u32), it)));
            match outcome {
                Some(Ok(())) => prop_assert_eq!(&incoming[to], &all.collect::<Vec<_>>()),
                Some(Err(error)) => prop_assert!(matches!(error, Error::PeerFailed(it) if outcomes[it.rank.index()].is_none())),
                None => {}
            }
        }
    }
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn long_collectives_match_the_reference(case in cases(1..=17usize, prop_oneof![20..120usize, 390..500usize].boxed())) {
        Kind::ON_BUFFERS.iter().for_each(|&kind| case.check(kind));
    }

    #[test]
    fn larger_groups_match_the_reference(case in cases(18..70usize, (0..3usize).boxed())) {
        Kind::ON_BUFFERS.iter().for_each(|&kind| case.check(kind));
    }
}

proptest! {
    #![proptest_config(config(24))]

    #[test]
    fn very_long_blocks_match_the_reference(case in cases(3..=6usize, (800..2400usize).boxed())) {
        [Allgather, Allgatherv, Alltoall, Alltoallv].into_iter().for_each(|kind| case.check(kind));
    }

    #[test]
    fn vectors_of_several_segments_match_the_reference(case in cases(1..=9usize, (15_000..20_000usize).boxed())) {
        [Broadcast, Reduce, Allreduce, AllreduceInPlace, Scan, ExclusiveScan].into_iter().for_each(|kind| case.check(kind));
    }
}

#[test]
fn a_thousand_ranks_match_the_reference() {
    let nodes = (0..1000).map(|rank| rank / 24).collect();
    let case = Case {
        nodes,
        is_crowded: false,
        root: 777,
        block: 1,
        lives: vec![usize::MAX; 1000],
        seed: 1,
    };
    [Barrier, Broadcast, Reduce, Gather, Scatter].into_iter().for_each(|kind| case.check(kind));
}
