//! Alltoall. Short blocks are joined, by the nodes' leaders or by Bruck's algorithm.

use super::plan::{Blocks, Circle, Levels, Plan, doublings};
use crate::engine::schedule::{Span, Step};
use crate::topology::Teams;

/// The most peers that a rank exchanges with in one round.
const WINDOW: usize = 32;
/// From this many bytes on, crowded ranks exchange with one peer at a time. With all at once, a
/// ring would have left the cache before its reader's turn came.
const LONG_BLOCK: usize = 64 << 10;
/// Up to this many bytes, a block costs less to copy again than to send to another node.
const SHORT_BLOCK: usize = 2 << 10;
/// The most nodes whose leaders exchange with each other, and the most bytes that one should hold.
const FEW_NODES: usize = 64;
const LEADER_BYTES: usize = 4 << 20;
/// Up to this many bytes, a block is worth sending a logarithmic number of times.
const TINY_BLOCK: usize = 256;

impl<'a> Plan<'a> {
    pub fn alltoall(
        &mut self,
        (input, sent): (Span, Blocks<'_>),
        (output, got): (Span, Blocks<'_>),
    ) {
        let runs = self.runs_for(self.size() * input.len);
        let (size, teams) = (self.size(), runs.leaders().len());
        match sent {
            Blocks::Even(block @ ..=SHORT_BLOCK)
                if teams < size
                    && teams <= FEW_NODES
                    && size / teams * input.len <= LEADER_BYTES =>
            {
                self.alltoall_through_leaders(runs, input, output, block)
            }
            Blocks::Even(block @ ..=TINY_BLOCK) if size > WINDOW => {
                self.bruck(input, output, block)
            }
            _ => self.exchange_among(
                (self.me, size),
                |rank| rank,
                |rank| input.part(sent.at(rank)),
                |rank| output.part(got.at(rank)),
            ),
        }
    }

    /// Sends each index of `circle` a span, and receives one from each.
    pub fn exchange_directly(
        &mut self,
        circle: Circle<'_>,
        to: impl Fn(usize) -> Span,
        from: impl Fn(usize) -> Span,
    ) {
        self.exchange_among((circle.me, circle.size()), |index| circle.rank(index), to, from);
    }

    pub fn exchange_among(
        &mut self,
        (me, size): (usize, usize),
        rank: impl Fn(usize) -> usize,
        to: impl Fn(usize) -> Span,
        from: impl Fn(usize) -> Span,
    ) {
        let is_long = to(me).len >= LONG_BLOCK;
        let window = if is_long && self.topology.crowd.is_some() { 1 } else { WINDOW };
        for first in (1..size.max(2)).step_by(window) {
            let distances = first..size.min(first + window);
            for index in distances.clone().map(|distance| (me + distance) % size) {
                self.send(rank(index), to(index));
            }
            if first == 1 {
                self.copy(to(me), from(me));
            }
            for index in distances.map(|distance| (me + size - distance) % size) {
                self.recv(rank(index), from(index));
            }
            self.wait();
        }
    }

    fn alltoall_through_leaders(
        &mut self,
        runs: &'a Teams,
        input: Span,
        output: Span,
        block: usize,
    ) {
        let Levels { team, leaders } = self.levels(runs, 0);
        let Some(leaders) = leaders else {
            self.send(team.rank(team.root), input);
            return self.recv(team.rank(team.root), output);
        };
        let (locals, rows) = (team.size(), Blocks::Even(input.len));
        let [by_local, outgoing, incoming] = [(); 3].map(|()| self.scratch(locals * input.len));
        self.copy(input, by_local.part(rows.at(0)));
        team.others().for_each(|index| self.recv(team.rank(index), by_local.part(rows.at(index))));
        self.wait();
        // The blocks go out by their receivers, and so come in by team, receiver and sender.
        for local in 0..locals {
            let (from, into) =
                (by_local.part(rows.at(local)), outgoing.part(local * block..outgoing.len));
            self.copy_strided((from, 1), (into, locals as isize), self.size(), block);
        }
        let bytes = |team: usize| Blocks::Even(locals * block).of(runs.extent(team..team + 1));
        self.exchange_directly(
            leaders,
            |it| outgoing.part(bytes(it)),
            |it| incoming.part(bytes(it)),
        );
        for (other, local) in
            (0..leaders.size()).flat_map(|it| (0..locals).map(move |local| (it, local)))
        {
            let senders = Blocks::Even(block).of(runs.extent(other..other + 1));
            let from = incoming.part(bytes(other)).part(Blocks::Even(senders.len()).at(local));
            let row = if local == 0 { output } else { by_local.part(rows.at(local)) };
            self.copy(from, row.part(senders));
        }
        team.others().for_each(|index| self.send(team.rank(index), by_local.part(rows.at(index))));
    }

    /// A block that has `n` ranks to go travels in the rounds whose distances add up to `n`.
    fn bruck(&mut self, input: Span, output: Span, block: usize) {
        let (me, size, blocks) = (self.me, self.size(), Blocks::Even(block));
        let [by_distance, outgoing, incoming] = [(); 3].map(|()| self.scratch(input.len));
        self.copy(input.part(blocks.of(me..size)), by_distance.part(blocks.of(0..size - me)));
        self.copy(input.part(blocks.of(0..me)), by_distance.part(blocks.of(size - me..size)));
        for distance in doublings(size) {
            // Every other run of `distance` blocks goes, and the last of those may be cut short.
            let (runs, run) = (size / (2 * distance), distance * block);
            let first = by_distance.part(blocks.of(distance..size));
            let last = by_distance.part(blocks.of(size.min((2 * runs + 1) * distance)..size));
            let (all, rest) = (0..runs * run + last.len, runs * run..runs * run + last.len);
            self.copy_strided((first, 2), (outgoing, 1), runs, run);
            self.copy(last, outgoing.part(rest.clone()));
            self.send((me + distance) % size, outgoing.part(all.clone()));
            self.recv((me + size - distance) % size, incoming.part(all));
            self.wait();
            self.copy_strided((incoming, 1), (first, 2), runs, run);
            self.copy(incoming.part(rest), last);
        }
        // The farther a block has come, the lower its sender, until that wraps around.
        let wrapped = by_distance.part(blocks.of(me + 1..size));
        self.copy_strided((by_distance, 1), (output.part(blocks.at(me)), -1), me + 1, block);
        self.copy_strided(
            (wrapped, 1),
            (output.part(blocks.at(size - 1)), -1),
            size - me - 1,
            block,
        );
    }

    /// Copies `count` blocks, from the start of one span to the start of another. The strides are in
    /// blocks.
    fn copy_strided(
        &mut self,
        from: (Span, isize),
        into: (Span, isize),
        count: usize,
        block: usize,
    ) {
        let strides = [from.1, into.1].map(|stride| stride * block as isize);
        let [from, into] = [from.0, into.0].map(|span| Span { len: block, ..span });
        self.push(Step::CopyStrided { from, into, count, strides });
    }
}
