//! Agreeing on the survivors of a group, however many die meanwhile.
//!
//! Each rank greets the lower ones, and so has a *proposal*: itself, and the higher ranks that have
//! greeted it. It then waits for each lower rank's proposal or death, adopts the last proposal that
//! comes, and sends it to all higher ranks. The lowest rank that lives reaches every rank above it, so
//! those adopt its proposal, or the same one from a rank in between.

use super::plan::Plan;
use crate::engine::schedule::Span;
use crate::envelope::Context;

const CONTEXT: usize = size_of::<u64>();

/// A context for the new group, and a byte for each rank of the old one that says whether it lives.
pub(super) struct Proposal(pub Vec<u8>);

impl Proposal {
    pub fn new(context: Context, me: usize, size: usize) -> Self {
        let alive = (0..size).map(|rank| u8::from(rank == me));
        Self(context.0.to_le_bytes().into_iter().chain(alive).collect())
    }

    pub fn context(&self) -> Context {
        Context(bytemuck::pod_read_unaligned::<u64>(&self.0[..CONTEXT]).to_le())
    }

    pub fn survivors(&self) -> impl Iterator<Item = usize> {
        self.0[CONTEXT..].iter().enumerate().filter(|(_, alive)| **alive != 0).map(|(rank, _)| rank)
    }

    /// The operation of the schedule's reductions, by which a lower rank's proposal is adopted.
    pub fn adopt(lower: u8, _own: u8) -> u8 {
        lower
    }
}

impl Plan<'_> {
    pub fn shrink(&mut self, proposal: Span) {
        let (me, higher) = (self.me, self.me + 1..self.size());
        let alive = |rank: usize| proposal.part(CONTEXT + rank..CONTEXT + rank + 1);
        (0..me).for_each(|rank| self.send(rank, alive(me)));
        higher.clone().for_each(|rank| self.recv(rank, alive(rank)));
        self.wait();
        (0..me).for_each(|rank| self.reduce(rank, proposal, proposal));
        higher.for_each(|rank| self.send(rank, proposal));
    }
}
