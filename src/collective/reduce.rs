//! Reduce, allreduce and reduce-scatter: each team reduces to its leader, and the leaders go on.
//!
//! A short vector is combined whole at each join. A long one is halved at each (Rabenseifner's
//! algorithm), so that a rank moves about twice its length in all. Both give the same bits.

use std::ops::Range;

use super::cube::Cube;
use super::plan::{Blocks, Circle, Levels, Plan, doublings};
use crate::engine::schedule::{Span, Step};

/// From this many bytes on, a vector is halved.
const LONG: usize = 32 << 10;
/// A vector is reduced in segments, which stay in the cache from one round to the next. Each has
/// this many bytes for each rank, up to a limit.
const SEGMENT_SHARE: usize = 128 << 10;
const LONGEST_SEGMENT: usize = 16 << 20;

impl Plan<'_> {
    pub fn allreduce(&mut self, input: Span, output: Span) {
        let Levels { team, leaders } = self.levels(self.runs_for(self.size() * input.len), 0);
        let mut spare = None;
        for segment in self.cache_segments(input.len) {
            let (own, output) = (input.part(segment.clone()), output.part(segment));
            let own = self.reduce_to_root(team, own, output);
            match leaders.map(Cube::new) {
                Some(cube) if !cube.is_holder() => self.delegate(cube, own, output),
                Some(cube) => {
                    let own = self.absorb_twin(cube, own, output);
                    // Two ranks move as many bytes either way.
                    if own.len >= LONG && self.size() > 2 {
                        let cut = self.even_cuts(cube, own.len);
                        self.halve(cube, own, output, &cut, None);
                        self.regather(cube, output, &cut, true);
                        self.copy(if cube.corners == 1 { own } else { output }, output);
                    } else {
                        self.double(cube, own, output, &mut spare);
                    }
                    cube.twin().inspect(|&twin| self.send(twin, output));
                }
                None => {}
            }
            self.broadcast_in(team, output);
        }
    }

    /// Only the root has an `output`.
    pub fn reduce_to(&mut self, root: usize, input: Span, output: Span) {
        let Levels { team, leaders } = self.levels(&self.topology.runs, root);
        let mut spare = None;
        for segment in self.cache_segments(input.len) {
            let mut own = input.part(segment.clone());
            let sums = if self.me == root {
                output.part(segment)
            } else {
                spare.get_or_insert_with(|| self.scratch(own.len)).part(0..own.len)
            };
            own = self.reduce_to_root(team, own, sums);
            if let Some(leaders) = leaders {
                own = self.reduce_to_root(leaders, own, sums);
            }
            if self.me == root {
                self.copy(own, sums);
            }
        }
    }

    pub fn reduce_scatter(&mut self, input: Span, output: Span) {
        let (runs, blocks) = (self.runs_for(self.size() * input.len), Blocks::Even(output.len));
        let Levels { team, leaders } = self.levels(runs, 0);
        // With two ranks, the only join goes straight into the output.
        let sums = if self.size() > 2 { self.scratch(input.len) } else { input };
        let own = self.reduce_to_root(team, input, sums);
        let Some(cube) = leaders.map(Cube::new) else {
            return self.recv(team.rank(team.root), output);
        };
        let part = if team.size() > 1 { self.scratch(team.size() * output.len) } else { output };
        let bytes_of = |indices: Range<usize>| blocks.of(runs.extent(indices));
        // Halving leaves each corner with the blocks of its mirror image.
        let mirror = mirror_of(cube, cube.corner);
        let (me, mut source) = (cube.circle.me, Some(cube.holder(mirror)));
        if cube.is_holder() {
            let own = self.absorb_twin(cube, own, sums);
            let cut = |corners: Range<usize>| bytes_of(cube.indices(corners));
            let last = (cube.around(mirror, 1) == (me..me + 1)).then_some(part);
            let held = self.halve(cube, own, sums, &cut, last);
            let start = cut(mirror..mirror + 1).start;
            for index in cube.around(mirror, 1) {
                let bytes = bytes_of(index..index + 1);
                let theirs = held.part(bytes.start - start..bytes.end - start);
                if index == me {
                    self.copy(theirs, part);
                    source = None;
                } else {
                    self.send(cube.circle.rank(index), theirs);
                }
            }
        } else {
            self.send(cube.holder(cube.corner), own);
        }
        source.inspect(|&source| self.recv(source, part));
        self.wait();
        team.others().for_each(|index| self.send(team.rank(index), part.part(blocks.at(index))));
        self.copy(part.part(blocks.at(0)), output);
    }

    fn cache_segments(&self, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        self.segments(len, (self.size() * SEGMENT_SHARE).min(LONGEST_SEGMENT))
    }

    /// Returns where the root has the result, which is `own` or `sums`.
    fn reduce_to_root(&mut self, circle: Circle<'_>, mut own: Span, sums: Span) -> Span {
        let cube = Cube::new(circle);
        if circle.size() > 3 && self.is_crowded_for(circle.size() * own.len) {
            return self.reduce_at_root(cube, own, sums);
        } else if own.len >= LONG && cube.corners > 2 && cube.is_holder() {
            let (own, cut) = (self.absorb_twin(cube, own, sums), self.even_cuts(cube, own.len));
            self.halve(cube, own, sums, &cut, None);
            self.regather(cube, sums, &cut, false);
            return sums;
        }
        for (child, _) in cube.children() {
            self.reduce(child, own, sums);
            own = sums;
        }
        cube.parent().inspect(|&parent| self.send(parent, own));
        self.wait();
        own
    }

    /// The root takes every rank's vector at once, and makes all the joins itself.
    fn reduce_at_root(&mut self, cube: Cube<'_>, own: Span, sums: Span) -> Span {
        let circle = cube.circle;
        if circle.me != circle.root {
            self.send(circle.rank(circle.root), own);
            self.wait();
            return own;
        }
        let all = self.scratch(circle.size() * own.len);
        let of = |index: usize| all.part(Blocks::Even(own.len).at(index));
        self.copy(own, of(circle.me));
        circle.others().for_each(|index| self.recv(circle.rank(index), of(index)));
        self.wait();
        for (left, right) in cube.joins() {
            self.push(Step::Combine { left: of(left), right: of(right), into: of(left) });
        }
        self.copy(of(0), sums);
        sums
    }

    /// Leaves the work to the rank that holds this one's corner.
    fn delegate(&mut self, cube: Cube<'_>, own: Span, output: Span) {
        let holder = cube.holder(cube.corner);
        self.send(holder, own);
        self.wait();
        self.recv(holder, output);
        self.wait();
    }

    fn absorb_twin(&mut self, cube: Cube<'_>, own: Span, sums: Span) -> Span {
        cube.twin().map_or(own, |twin| {
            self.reduce(twin, own, sums);
            sums
        })
    }

    /// Recursive doubling. A round may not write what it sends, so the sums go back and forth.
    fn double(&mut self, cube: Cube<'_>, mut own: Span, output: Span, spare: &mut Option<Span>) {
        for distance in doublings(cube.corners) {
            let into = if own == output {
                spare.get_or_insert_with(|| self.scratch(own.len)).part(0..own.len)
            } else {
                output
            };
            let partner = cube.holder(cube.corner ^ distance);
            self.send(partner, own);
            self.reduce(partner, own, into);
            own = into;
        }
        self.copy(own, output);
    }

    /// Gives the bytes of any consecutive pieces, of which there is one for each corner.
    fn even_cuts(&self, cube: Cube<'_>, len: usize) -> impl Cut + use<> {
        let (item, corners) = (self.item, cube.corners);
        let at = move |piece: usize| len / item * piece / corners * item;
        move |pieces: Range<usize>| at(pieces.start)..at(pieces.end)
    }

    /// Recursive halving. Returns this corner's piece of the result, which is in `sums`, or else in
    /// `last`.
    fn halve(
        &mut self,
        cube: Cube<'_>,
        mut own: Span,
        sums: Span,
        cut: &impl Cut,
        last: Option<Span>,
    ) -> Span {
        let mut held = own;
        for distance in doublings(cube.corners) {
            let (kept, given) = halves(cube, distance);
            let partner = cube.holder(cube.corner ^ distance);
            held = last.filter(|_| kept.len() == 1).unwrap_or(sums.part(cut(kept.clone())));
            self.send(partner, own.part(cut(given)));
            self.reduce(partner, own.part(cut(kept)), held);
            own = sums;
        }
        held
    }

    /// Undoes the halving: at every corner, or only at the root's.
    fn regather(&mut self, cube: Cube<'_>, sums: Span, cut: &impl Cut, everywhere: bool) {
        for distance in doublings(cube.corners).rev() {
            let (kept, given) = halves(cube, distance);
            let (partner, stays) =
                (cube.holder(cube.corner ^ distance), cube.is_with_root(distance));
            if everywhere || !stays {
                self.send(partner, sums.part(cut(kept)));
            }
            if !(everywhere || stays) {
                return self.wait();
            }
            self.recv(partner, sums.part(cut(given)));
            self.wait();
        }
    }
}

trait Cut: Fn(Range<usize>) -> Range<usize> {}

impl<F: Fn(Range<usize>) -> Range<usize>> Cut for F {}

/// The pieces that this rank keeps in the join at `distance`, and those that its partner does.
fn halves(cube: Cube<'_>, distance: usize) -> (Range<usize>, Range<usize>) {
    let count = cube.corners / distance / 2;
    let first = mirror_of(cube, cube.corner) & !(count - 1);
    (first..first + count, first ^ count..(first ^ count) + count)
}

/// The corner whose number has the same bits, in reverse.
fn mirror_of(cube: Cube<'_>, corner: usize) -> usize {
    corner.reverse_bits().unbounded_shr(usize::BITS - cube.corners.ilog2())
}
