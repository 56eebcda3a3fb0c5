//! Writing down one rank's steps. Ranks here are those of the group.

use std::ops::Range;

use crate::Rank;
use crate::engine::schedule::{Reduction, Schedule, Space, Span, Step};
use crate::topology::{Teams, Topology};

/// Up to this many bytes, a leader moves them in less time than crowded ranks need for more steps.
const CROWD_BYTES: usize = 64 << 10;

pub(super) struct Plan<'a> {
    pub schedule: &'a mut Schedule,
    /// The job's rank of each member.
    pub members: &'a [Rank],
    pub topology: &'a Topology,
    pub me: usize,
    /// The size of the items that a reduction combines, which no cut may divide.
    pub item: usize,
}

impl<'a> Plan<'a> {
    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn push(&mut self, step: Step) {
        self.schedule.steps.push(step);
    }

    pub fn send(&mut self, to: usize, span: Span) {
        self.push(Step::Send(self.members[to], span));
    }

    pub fn recv(&mut self, from: usize, span: Span) {
        self.push(Step::Recv(self.members[from], span));
    }

    /// Combines `own` with a message, in the order of the two ranks, and ends the round.
    pub fn reduce(&mut self, from: usize, own: Span, into: Span) {
        let reduction = Reduction { own, into, theirs_first: from < self.me };
        self.push(Step::Reduce(self.members[from], reduction));
        self.wait();
    }

    pub fn copy(&mut self, from: Span, into: Span) {
        if from != into && into.len > 0 {
            self.push(Step::Copy { from, into });
        }
    }

    pub fn wait(&mut self) {
        if !matches!(self.schedule.steps.last(), None | Some(Step::Wait)) {
            self.push(Step::Wait);
        }
    }

    pub fn scratch(&mut self, len: usize) -> Span {
        let at = self.schedule.scratch.next_multiple_of(64);
        self.schedule.scratch = at + len;
        Span { space: Space::Scratch, at, len }
    }

    /// Cuts `len` bytes into equal segments of whole items, each of about `most` bytes or fewer.
    /// There is at least one.
    pub fn segments(&self, len: usize, most: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let each = len.div_ceil(len.div_ceil(most).max(1)).max(1);
        let each = each.next_multiple_of(64).next_multiple_of(self.item);
        (0..len.max(1)).step_by(each).map(move |at| at..len.min(at + each))
    }

    /// Whether a call that moves `len` bytes through a leader should take the fewest steps, however
    /// much of the work that leaves to the leader.
    pub fn is_crowded_for(&self, len: usize) -> bool {
        self.topology.is_crowded && len <= CROWD_BYTES
    }

    /// The teams for such a call, which keep the order of ranks.
    pub fn runs_for(&self, len: usize) -> &'a Teams {
        let crowd = self.topology.crowd.as_ref().filter(|_| self.is_crowded_for(len));
        crowd.unwrap_or(&self.topology.runs)
    }

    /// This rank's team and the teams' leaders. `root` leads its own team.
    pub fn levels(&self, teams: &'a Teams, root: usize) -> Levels<'a> {
        let (own, roots) = (teams.team_of(self.me), teams.team_of(root));
        let ranks = teams.team(own);
        let index_of = |rank: usize| ranks.partition_point(|&other| (other as usize) < rank);
        let leader = if own == roots { index_of(root) } else { 0 };
        let team = Circle {
            ranks,
            me: index_of(self.me),
            root: leader,
            root_rank: ranks[leader] as usize,
        };
        let leaders = Circle { ranks: teams.leaders(), me: own, root: roots, root_rank: root };
        Levels { team, leaders: (team.me == leader).then_some(leaders) }
    }
}

pub(super) struct Levels<'a> {
    pub team: Circle<'a>,
    /// Present if this rank is one of them.
    pub leaders: Option<Circle<'a>>,
}

/// The ranks that take part in one level of an algorithm, which knows them by their indices.
#[derive(Clone, Copy)]
pub(super) struct Circle<'a> {
    ranks: &'a [u32],
    pub me: usize,
    pub root: usize,
    root_rank: usize,
}

impl Circle<'_> {
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn rank(&self, index: usize) -> usize {
        if index == self.root { self.root_rank } else { self.ranks[index] as usize }
    }

    /// The other indices, from the next one on.
    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.me + 1..self.size()).chain(0..self.me)
    }
}

/// 1, 2, 4 and so on, below `size`.
pub(super) fn doublings(size: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..size.next_power_of_two().ilog2()).map(|step| 1 << step)
}

/// Where the ranks' blocks lie in a buffer.
#[derive(Clone, Copy)]
pub(super) enum Blocks<'a> {
    Even(usize),
    /// Where each starts, and then where the last ends.
    Uneven(&'a [usize]),
}

impl Blocks<'_> {
    /// The bytes of some consecutive ranks.
    pub fn of(self, ranks: Range<usize>) -> Range<usize> {
        match self {
            Self::Even(len) => ranks.start * len..ranks.end * len,
            Self::Uneven(starts) => starts[ranks.start]..starts[ranks.end],
        }
    }

    pub fn at(self, rank: usize) -> Range<usize> {
        self.of(rank..rank + 1)
    }
}
