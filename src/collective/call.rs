//! One rank's call: checking its arguments, and choosing its algorithm.

use super::Refusal;
use super::items::{ItemType, Operator};
use super::kinds::{Arguments, Extent, Kind};
use super::plan::{Blocks, Plan};
use crate::buffer::Region;
use crate::engine::schedule::{NUMBERS, OnLoss, Schedule, Space, Span, Step, meaning};
use crate::envelope::Context;
use crate::topology::Topology;
use crate::{Error, Rank, Result};

/// Is always set, so that no key is `Schedule::NO_KEY`.
const IS_CALL: u32 = 1 << 8;
const IS_HALF: u32 = 1 << 9;
const IS_JOINED: u32 = 1 << 10;
const IS_MEAN: u32 = 1 << 11;

pub(crate) struct Call<'a> {
    pub kind: Kind,
    pub root: Rank,
    /// The kind and the flags below, in one word that compiles to a constant.
    variant: u32,
    /// Its item type and operation, as its messages carry them. The schedule does not depend on that.
    pub(super) meaning: u16,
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
    /// The regions do not overlap, and `output` may be written. They are contiguous, or else
    /// [joined](crate::buffer::Layout::joined) if it is made a [half](Self::half).
    #[inline(always)]
    pub unsafe fn new(kind: Kind, input: Region, output: Region, item: usize) -> Self {
        Self {
            kind,
            root: Rank(0),
            variant: kind as u32 | IS_CALL,
            meaning: 0,
            input,
            output,
            item: item.max(1),
            counts: [&[]; 2],
            unit: item,
        }
    }

    /// A call with no buffers.
    #[inline(always)]
    pub fn empty(kind: Kind, item: usize) -> Self {
        // SAFETY: there is no memory.
        unsafe { Self::new(kind, Region::EMPTY, Region::EMPTY, item) }
    }

    /// A call with no buffers, whose messages have items of type `T`.
    #[inline(always)]
    pub fn of_items<T: 'static>(kind: Kind) -> Self {
        Self::empty(kind, size_of::<T>()).of(ItemType::of::<T>(), Operator::Unknown)
    }

    #[inline(always)]
    pub fn rooted(self, root: Rank) -> Self {
        Self { root, ..self }
    }

    #[inline(always)]
    pub fn counted(self, input: &'a [usize], output: &'a [usize]) -> Self {
        Self { counts: [input, output], ..self }
    }

    /// Names the items, and the operation if it has one. Bytes that are only moved may be anything.
    #[inline(always)]
    pub fn of(self, items: ItemType, operator: Operator) -> Self {
        let is_untyped = items == ItemType::of::<u8>() && !self.kind.is_reduction();
        let meaning = if is_untyped { 0 } else { meaning(items.0, operator as u8) };
        let variant = self.variant | if operator == Operator::Mean { IS_MEAN } else { 0 };
        Self { meaning, variant, ..self }
    }

    /// Makes it one of two that share a turn.
    #[inline(always)]
    pub(super) fn half(self) -> Self {
        let is_joined = [self.input, self.output].iter().any(|it| it.contiguous(0).is_none());
        Self { variant: self.variant | IS_HALF | if is_joined { IS_JOINED } else { 0 }, ..self }
    }

    /// How many of its turn's numbers it uses up.
    #[inline(always)]
    pub(super) fn numbers(&self) -> u8 {
        if self.variant & IS_HALF == 0 { NUMBERS } else { NUMBERS / 2 }
    }

    #[inline(always)]
    pub(super) fn buffers(&self) -> (Region, Region) {
        (self.input, self.output)
    }

    /// All that the schedule depends on, besides the counts.
    #[inline(always)]
    fn key(&self, context: Context) -> [u64; 5] {
        let call = u64::from(self.variant) | u64::from(self.root.0) << 32;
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
        let (size, me, root) = (members.len(), me.index(), self.root.index());
        schedule.offsets.iter_mut().for_each(Vec::clear);
        let [mut sent, mut got] = std::mem::take(&mut schedule.offsets);
        let lengths = self.lengths(size, me, [&mut sent, &mut got]);
        let (input, output) = lengths.spans();
        let has_counts = self.kind.extents().into_iter().any(Extent::is_counted);
        schedule.steps.clear();
        schedule.scratch = 0;
        schedule.key = if lengths.fault.is_some() { Schedule::NO_KEY } else { self.key(context) };
        schedule.signature = self.signature(lengths.block, &got);
        schedule.on_loss = match self.kind {
            kind if me != root && kind.extents()[1].is_only_at_root() => OnLoss::Relay,
            _ => OnLoss::Fail,
        };

        let blocks =
            |uneven| if has_counts { Blocks::Uneven(uneven) } else { Blocks::Even(lengths.block) };
        let item = if self.kind.is_reduction() { self.item } else { 1 };
        let mut plan = Plan { schedule, members, topology, me, item };
        let arguments = Arguments { root, input, output, sent: blocks(&sent), got: blocks(&got) };
        self.kind.algorithm()(&mut plan, arguments);
        schedule.steps.pop_if(|step| matches!(step, Step::Wait));
        schedule.is_one_round = !schedule.steps.iter().any(|step| matches!(step, Step::Wait));
        schedule.is_reduction = self.kind.is_reduction();
        let terms = match self.kind {
            Kind::Scan => me + 1,
            Kind::ExclusiveScan => me,
            _ => size,
        };
        if self.variant & IS_MEAN != 0 && terms > 1 {
            schedule.steps.extend([Step::Wait, Step::Divide(output, terms as u32)]);
        }
        if self.variant & IS_JOINED != 0 {
            schedule.steps.iter_mut().for_each(|step| *step = step.joined());
        }
        schedule.offsets = [sent, got];
        lengths.fault.map(Box::new)
    }

    /// Hashes what all members must agree on. Each message's length is checked besides.
    fn signature(&self, block: usize, offsets: &[usize]) -> u64 {
        let kind = if self.kind == Kind::AllreduceInPlace { Kind::Allreduce } else { self.kind };
        let item =
            if self.kind.is_reduction() || kind == Kind::SparseExchange { self.item } else { 1 };
        let offsets = if kind.extents() == [Extent::One, Extent::Counted] { offsets } else { &[] };
        let block = if kind == Kind::BroadcastUpTo { 0 } else { block };
        [kind as usize, self.numbers().into(), self.root.index(), item, block]
            .iter()
            .chain(offsets)
            .fold(0, |hash, &word| {
                (hash.rotate_left(29) ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            })
    }

    /// Works out how long the buffers should be, and where each rank's block starts.
    fn lengths(&self, size: usize, me: usize, [sent, got]: [&mut Vec<usize>; 2]) -> Lengths {
        use Extent::*;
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
        let (block, wanted) = match self.kind.extents() {
            [CountedAtRoot, _] | [_, CountedAtRoot] if !is_root => (0, [input, output]),
            [One, Counted | CountedAtRoot] => {
                let (all, own) = offsets(got, 1, output);
                (0, [own, all])
            }
            [Counted | CountedAtRoot, One] => {
                let (all, own) = offsets(sent, 0, input);
                (0, [all, own])
            }
            [Counted | CountedAtRoot, _] | [_, Counted | CountedAtRoot] => {
                let (sent, got) = (offsets(sent, 0, input), offsets(got, 1, output));
                if sent.1 != got.1 {
                    fault.get_or_insert(Error::invalid(
                        "the counts disagree on this rank's own block",
                    ));
                }
                (0, [sent.0, got.0])
            }
            [Unused, Unused] => even(0),
            [One, _] => even(input),
            [_, One] => even(output),
            [Unused, _] => even(output / self.item / size * self.item),
            _ => even(input / self.item / size * self.item),
        };
        // Other ranks than the root may leave out what only the root needs.
        let is_exact =
            self.kind.extents().map(|it| !it.is_counted() && (is_root || !it.is_only_at_root()));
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
