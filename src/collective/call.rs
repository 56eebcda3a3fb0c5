//! One rank's call: checking its arguments, and choosing its algorithm.

use super::Refusal;
use super::plan::{Blocks, Plan};
use crate::buffer::Region;
use crate::engine::schedule::{OnLoss, Schedule, Space, Span, Step};
use crate::envelope::Context;
use crate::topology::Topology;
use crate::{Error, Rank, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier = 1,
    Broadcast,
    Reduce,
    Allreduce,
    /// An allreduce whose input is in its output.
    AllreduceInPlace,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    Gatherv,
    Scatterv,
    Allgatherv,
    Alltoallv,
    SparseExchange,
    #[cfg_attr(not(feature = "ndarray"), expect(dead_code))]
    Halo,
    /// Either part of a broadcast whose length only the root knows.
    BroadcastUpTo,
}

impl Kind {
    /// How many blocks a rank's input and output have, in a group of `size`.
    #[inline(always)]
    pub fn blocks(self, size: usize, is_root: bool) -> [usize; 2] {
        use Kind::*;
        let at_root = |blocks: usize| if is_root { blocks } else { 0 };
        match self {
            Barrier | SparseExchange | Halo => [0, 0],
            Broadcast | BroadcastUpTo | AllreduceInPlace => [0, 1],
            Allreduce | Scan | ExclusiveScan => [1, 1],
            Reduce => [1, at_root(1)],
            Gather | Gatherv => [1, at_root(size)],
            Scatter | Scatterv => [at_root(size), 1],
            ReduceScatter => [size, 1],
            Allgather | Allgatherv => [1, size],
            Alltoall | Alltoallv => [size, size],
        }
    }
}

pub(crate) struct Call<'a> {
    pub kind: Kind,
    pub root: Rank,
    input: Region,
    output: Region,
    /// The size of an item, which is never zero.
    item: usize,
    /// How many items of the input are for each rank, and how many of the output come from each.
    counts: [&'a [usize]; 2],
    /// The size of the items that `counts` count.
    unit: usize,
}

impl<'a> Call<'a> {
    /// # Safety
    /// The regions are contiguous and do not overlap, and `output` may be written.
    #[inline(always)]
    pub unsafe fn new(kind: Kind, input: Region, output: Region, item: usize) -> Self {
        Self { kind, root: Rank(0), input, output, item: item.max(1), counts: [&[]; 2], unit: item }
    }

    /// A call with no buffers.
    #[inline(always)]
    pub fn empty(kind: Kind, item: usize) -> Self {
        // SAFETY: there is no memory.
        unsafe { Self::new(kind, Region::EMPTY, Region::EMPTY, item) }
    }

    #[inline(always)]
    pub fn rooted(self, root: Rank) -> Self {
        Self { root, ..self }
    }

    #[inline(always)]
    pub fn counted(self, input: &'a [usize], output: &'a [usize]) -> Self {
        Self { counts: [input, output], ..self }
    }

    #[inline(always)]
    pub(super) fn buffers(&self) -> (Region, Region) {
        (self.input, self.output)
    }

    /// All that the schedule depends on, besides the counts.
    #[inline(always)]
    fn key(&self, context: Context) -> [u64; 5] {
        let call = self.kind as u64 | u64::from(self.root.0) << 8;
        [context.0, call, self.item as u64, self.input.len() as u64, self.output.len() as u64]
    }

    #[inline(always)]
    pub(super) fn is_planned_in(&self, schedule: &Schedule, context: Context) -> bool {
        // Word by word, since wider loads would wait for the stores that have just made the call.
        schedule.key.iter().zip(self.key(context)).all(|(&old, new)| old == new)
            && (0..2).all(|side| {
                let offsets = &schedule.offsets[side];
                offsets.is_empty() || self.has_offsets(side, offsets)
            })
    }

    #[inline(never)]
    fn has_offsets(&self, side: usize, offsets: &[usize]) -> bool {
        let lens = self.counts[side].iter().map(|count| count.saturating_mul(self.unit));
        lens.eq(offsets.windows(2).map(|pair| pair[1] - pair[0]))
    }

    /// Writes the schedule of rank `me`. If the arguments do not fit together, it is one in which the
    /// rank can still tell the others so.
    #[inline(never)]
    pub(super) fn plan(
        &self,
        schedule: &mut Schedule,
        context: Context,
        (members, me): (&[Rank], Rank),
        topology: &Topology,
    ) -> Refusal {
        use Kind::*;
        let (size, me, root) = (members.len(), me.index(), self.root.index());
        schedule.offsets.iter_mut().for_each(Vec::clear);
        let [mut sent, mut got] = std::mem::take(&mut schedule.offsets);
        let lengths = self.lengths(size, me, [&mut sent, &mut got]);
        let (input, output) = lengths.spans();
        let has_counts = matches!(self.kind, Gatherv | Scatterv | Allgatherv | Alltoallv);
        schedule.steps.clear();
        schedule.scratch = 0;
        schedule.key = if lengths.fault.is_some() { Schedule::NO_KEY } else { self.key(context) };
        schedule.signature = self.signature(lengths.block, &got);
        schedule.on_loss = match self.kind {
            Reduce | Gather | Gatherv if me != root => OnLoss::Relay,
            _ => OnLoss::Fail,
        };

        let blocks =
            |uneven| if has_counts { Blocks::Uneven(uneven) } else { Blocks::Even(lengths.block) };
        let item = if self.is_reduction() { self.item } else { 1 };
        let mut plan = Plan { schedule, members, topology, me, item };
        match self.kind {
            Barrier => plan.barrier(),
            Broadcast => plan.broadcast(root, output),
            BroadcastUpTo => plan.broadcast_up_to(root, output),
            Reduce => plan.reduce_to(root, input, output),
            Allreduce => plan.allreduce(input, output),
            AllreduceInPlace => plan.allreduce(output, output),
            ReduceScatter => plan.reduce_scatter(input, output),
            Scan | ExclusiveScan => plan.scan(input, output, self.kind == Scan),
            Gather | Gatherv => plan.gather(root, input, output, blocks(&got)),
            Scatter | Scatterv => plan.scatter(root, input, output, blocks(&sent)),
            Allgather | Allgatherv => plan.allgather(input, output, blocks(&got)),
            Alltoall | Alltoallv => plan.alltoall((input, blocks(&sent)), (output, blocks(&got))),
            SparseExchange => plan.sparse_exchange(),
            Halo => plan.push(Step::Faces),
        }
        schedule.steps.pop_if(|step| matches!(step, Step::Wait));
        schedule.is_one_round = !schedule.steps.iter().any(|step| matches!(step, Step::Wait));
        schedule.offsets = [sent, got];
        lengths.fault.map(Box::new)
    }

    fn is_reduction(&self) -> bool {
        use Kind::*;
        matches!(
            self.kind,
            Reduce | Allreduce | AllreduceInPlace | ReduceScatter | Scan | ExclusiveScan
        )
    }

    /// Hashes what all members must agree on. Each message's length is checked besides.
    fn signature(&self, block: usize, offsets: &[usize]) -> u64 {
        let kind = if self.kind == Kind::AllreduceInPlace { Kind::Allreduce } else { self.kind };
        let item = if self.is_reduction() || kind == Kind::SparseExchange { self.item } else { 1 };
        let offsets = if kind == Kind::Allgatherv { offsets } else { &[] };
        let block = if kind == Kind::BroadcastUpTo { 0 } else { block };
        [kind as usize, self.root.index(), item, block]
            .iter()
            .chain(offsets)
            .fold(0, |hash, &word| {
                (hash.rotate_left(29) ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            })
    }

    /// Works out how long the buffers should be, and where each rank's block starts.
    fn lengths(&self, size: usize, me: usize, [sent, got]: [&mut Vec<usize>; 2]) -> Lengths {
        use Kind::*;
        let (input, output, is_root) =
            (self.input.len(), self.output.len(), me == self.root.index());
        let even = |block: usize| (block, self.kind.blocks(size, is_root).map(|it| it * block));
        let mut fault = None;
        let mut offsets = |into: &mut Vec<usize>, side: usize, room: usize| {
            if let Err(error) = self.offsets(into, (side, size), room) {
                into.clear();
                into.resize(size + 1, 0);
                fault.get_or_insert(error);
            }
            (into[size], into[me + 1] - into[me])
        };
        let (block, wanted) = match self.kind {
            Barrier | SparseExchange | Halo => even(0),
            Broadcast | AllreduceInPlace | Scatter | ReduceScatter => even(output),
            BroadcastUpTo => even(output),
            Reduce | Allreduce | Scan | ExclusiveScan | Gather | Allgather => even(input),
            Alltoall => even(input / self.item / size * self.item),
            Gatherv | Scatterv if !is_root => (0, [input, output]),
            Gatherv | Allgatherv => {
                let (all, own) = offsets(got, 1, output);
                (0, [own, all])
            }
            Scatterv => {
                let (all, own) = offsets(sent, 0, input);
                (0, [all, own])
            }
            Alltoallv => {
                let (sent, got) = (offsets(sent, 0, input), offsets(got, 1, output));
                if sent.1 != got.1 {
                    fault.get_or_insert(Error::invalid(
                        "the counts disagree on this rank's own block",
                    ));
                }
                (0, [sent.0, got.0])
            }
        };
        // Other ranks than the root may leave out what only the root needs.
        let is_exact = match self.kind {
            Reduce | Gather if !is_root => [true, false],
            Scatter if !is_root => [false, true],
            Gatherv | Allgatherv => [true, false],
            Scatterv => [false, true],
            Alltoallv => [false, false],
            _ => [true, true],
        };
        for (side, len) in [input, output].into_iter().enumerate() {
            if is_exact[side] && len != wanted[side] {
                let (name, has, needs) = (SIDES[side], len / self.item, wanted[side] / self.item);
                fault.get_or_insert(Error::invalid(format_args!(
                    "the {name} has {has} items, where this call on {size} ranks needs {needs}"
                )));
            }
        }
        Lengths { block, wanted, fault }
    }

    fn offsets(
        &self,
        into: &mut Vec<usize>,
        (side, size): (usize, usize),
        room: usize,
    ) -> Result<()> {
        let (name, counts) = (SIDES[side], self.counts[side]);
        if counts.len() != size {
            let given = counts.len();
            return Err(Error::invalid(format_args!(
                "the {name} has {given} counts for {size} ranks"
            )));
        }
        into.push(0);
        for (rank, count) in counts.iter().enumerate() {
            into.push(into[rank].saturating_add(count.saturating_mul(self.unit)));
        }
        if into[size] > room {
            let (has, needs) = (room / self.item, into[size] / self.item);
            return Err(Error::invalid(format_args!(
                "the {name} has {has} items, and its counts add up to {needs}"
            )));
        }
        Ok(())
    }
}

const SIDES: [&str; 2] = ["input", "output"];

struct Lengths {
    /// What each rank gives or gets, in bytes, if that is the same for all.
    block: usize,
    /// Of the input and the output.
    wanted: [usize; 2],
    fault: Option<Error>,
}

impl Lengths {
    fn spans(&self) -> (Span, Span) {
        let span = |space, len| Span { space, at: 0, len };
        (span(Space::Input, self.wanted[0]), span(Space::Output, self.wanted[1]))
    }
}
