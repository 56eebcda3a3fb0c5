//! Gather, scatter and allgather.
//!
//! Long blocks go straight to where they belong, which moves the fewest bytes. Short ones are joined
//! on the way, which sends the fewest messages.

use std::ops::Range;

use super::cube::Cube;
use super::plan::{Blocks, Circle, Levels, Plan, doublings};
use crate::engine::schedule::Span;

/// From this many bytes on, a block is worth a message of its own.
const LONG_BLOCK: usize = 8 << 10;
/// From this many on, an allgather passes blocks round a ring, so that a rank keeps to two links.
const RING_BLOCK: usize = 64 << 10;
/// Up to this many ranks of one node, the root serves each itself.
const FEW_LOCAL: usize = 32;
/// Up to this many ranks, each sends to each.
const FEW: usize = 4;

impl Plan<'_> {
    /// Only the root has an `output`, and need know the blocks if they are uneven.
    pub fn gather(&mut self, root: usize, input: Span, output: Span, blocks: Blocks<'_>) {
        let is_root = self.me == root;
        let Some(Subtree { parent, children, ranks }) = self.subtree(root, blocks) else {
            if !is_root {
                return self.send(root, input);
            }
            let others = (0..self.size()).filter(|&rank| rank != root);
            self.copy(input, output.part(blocks.at(root)));
            return others.for_each(|rank| self.recv(rank, output.part(blocks.at(rank))));
        };
        let all = self.room_for(&ranks, blocks, input, is_root.then_some(output));
        let part =
            |of: Range<usize>| all.part(blocks.of(of.start - ranks.start..of.end - ranks.start));
        self.copy(input, part(self.me..self.me + 1));
        children.for_each(|(child, ranks)| self.recv(child, part(ranks)));
        self.wait();
        parent.inspect(|&parent| self.send(parent, all));
    }

    /// Only the root has an `input`, and need know the blocks if they are uneven.
    pub fn scatter(&mut self, root: usize, input: Span, output: Span, blocks: Blocks<'_>) {
        let is_root = self.me == root;
        let Some(Subtree { parent, children, ranks }) = self.subtree(root, blocks) else {
            if !is_root {
                return self.recv(root, output);
            }
            let others = (0..self.size()).filter(|&rank| rank != root);
            others.for_each(|rank| self.send(rank, input.part(blocks.at(rank))));
            return self.copy(input.part(blocks.at(root)), output);
        };
        let all = self.room_for(&ranks, blocks, output, is_root.then_some(input));
        let part =
            |of: Range<usize>| all.part(blocks.of(of.start - ranks.start..of.end - ranks.start));
        parent.inspect(|&parent| self.recv(parent, all));
        self.wait();
        children.for_each(|(child, ranks)| self.send(child, part(ranks)));
        self.copy(part(self.me..self.me + 1), output);
    }

    pub fn allgather(&mut self, input: Span, output: Span, blocks: Blocks<'_>) {
        let output = output.part(blocks.of(0..self.size()));
        let runs = self.runs_for(self.size() * output.len);
        let Levels { team, leaders } = self.levels(runs, 0);
        if let Some(leaders) = leaders {
            let part = |teams: Range<usize>| output.part(blocks.of(runs.extent(teams)));
            let mut own = input;
            if team.size() > 1 {
                self.copy(input, output.part(blocks.at(self.me)));
                for rank in team.others().map(|index| team.rank(index)) {
                    self.recv(rank, output.part(blocks.at(rank)));
                }
                self.wait();
                own = part(leaders.me..leaders.me + 1);
            }
            if leaders.size() > 2 && output.len >= leaders.size() * RING_BLOCK {
                self.gather_round_ring(leaders, own, part);
            } else if leaders.size() <= FEW || output.len >= leaders.size() * LONG_BLOCK {
                self.exchange_directly(leaders, |_| own, |index| part(index..index + 1));
            } else {
                self.gather_by_doubling(leaders, own, part);
            }
        } else {
            self.send(team.rank(team.root), input);
        }
        self.broadcast_in(team, output);
    }

    /// Each rank passes on to the next what it has from the one before.
    fn gather_round_ring(
        &mut self,
        circle: Circle<'_>,
        own: Span,
        part: impl Fn(Range<usize>) -> Span,
    ) {
        let size = circle.size();
        let behind = |distance: usize| (circle.me + size - distance) % size;
        let block = |distance: usize| part(behind(distance)..behind(distance) + 1);
        self.copy(own, block(0));
        for distance in 1..size {
            self.send(circle.rank(behind(size - 1)), block(distance - 1));
            self.recv(circle.rank(behind(1)), block(distance));
            self.wait();
        }
    }

    fn gather_by_doubling(
        &mut self,
        circle: Circle<'_>,
        own: Span,
        part: impl Fn(Range<usize>) -> Span,
    ) {
        let (cube, me, all) = (Cube::new(circle), circle.me, part(0..circle.size()));
        if !cube.is_holder() {
            self.send(cube.holder(cube.corner), own);
            self.wait();
            self.recv(cube.holder(cube.corner), all);
            return self.wait();
        }
        self.copy(own, part(me..me + 1));
        cube.twin().inspect(|&twin| self.recv(twin, part(me ^ 1..(me ^ 1) + 1)));
        self.wait();
        for distance in doublings(cube.corners) {
            let other = cube.corner ^ distance;
            self.send(cube.holder(other), part(cube.around(cube.corner, distance)));
            self.recv(cube.holder(other), part(cube.around(other, distance)));
            self.wait();
        }
        cube.twin().inspect(|&twin| self.send(twin, all));
    }

    /// Where the blocks of a subtree are kept. A leaf has only its `own`.
    fn room_for(
        &mut self,
        ranks: &Range<usize>,
        blocks: Blocks<'_>,
        own: Span,
        all: Option<Span>,
    ) -> Span {
        all.unwrap_or_else(|| match ranks.len() {
            1 => own,
            count => self.scratch(blocks.of(0..count).len()),
        })
    }
}

struct Subtree<Children> {
    parent: Option<usize>,
    /// Each with the ranks of its own subtree.
    children: Children,
    ranks: Range<usize>,
}

impl<'a> Plan<'a> {
    /// This rank's place in the tree to `root`, unless the root had better serve each rank itself.
    fn subtree(
        &self,
        root: usize,
        blocks: Blocks<'_>,
    ) -> Option<Subtree<impl Iterator<Item = (usize, Range<usize>)> + use<'a>>> {
        let few = if self.topology.is_one_node { FEW_LOCAL } else { FEW };
        if !matches!(blocks, Blocks::Even(..LONG_BLOCK)) || self.size() <= few {
            return None;
        }
        let runs = &self.topology.runs;
        let Levels { team, leaders } = self.levels(runs, root);
        let (first, local, upper) = (self.me - team.me, Cube::new(team), leaders.map(Cube::new));
        let remote = upper.into_iter().flat_map(Cube::children);
        let children = remote.map(|(child, teams)| (child, runs.extent(teams))).chain(
            local.children().map(move |(child, it)| (child, first + it.start..first + it.end)),
        );
        let join = |all: Range<usize>, (_, it): (_, Range<usize>)| {
            all.start.min(it.start)..all.end.max(it.end)
        };
        let ranks = children.clone().fold(self.me..self.me + 1, join);
        Some(Subtree { parent: local.parent().or_else(|| upper?.parent()), children, ranks })
    }
}
