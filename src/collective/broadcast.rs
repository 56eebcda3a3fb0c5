//! Barrier and broadcast. Between nodes, only the leaders talk.

use super::plan::{Circle, Levels, Plan, doublings};
use crate::engine::schedule::{Span, Step};
use crate::topology::Topology;

/// Up to this many bytes, a hop costs more than several sends, so trees are wide.
const SHORT: usize = 8 << 10;
/// How many ranks each passes a short message to: within a node, and between nodes.
const LOCAL_FAN_OUT: usize = 16;
const REMOTE_FAN_OUT: usize = 4;
/// A relay passes on a segment of this many bytes while it receives the next.
const SEGMENT: usize = 256 << 10;

/// The most bytes that a broadcast among `size` ranks sends without first announcing their number, if
/// only its root knows that. Its tree must then suit every length up to this one. With four children a
/// rank it does: that is half as deep as a binary tree, and so no slower until messages are cut into
/// segments. One node's tree is wider, but there an announcement costs little.
#[inline(always)]
pub(super) fn longest_unannounced(topology: &Topology, size: usize) -> usize {
    match size {
        ..=2 => usize::MAX,
        _ if topology.is_one_node && size > REMOTE_FAN_OUT => SHORT,
        _ => SEGMENT,
    }
}

impl<'a> Plan<'a> {
    pub fn barrier(&mut self) {
        let teams = self.topology.crowd.as_ref().unwrap_or(&self.topology.nodes);
        let Levels { team, leaders } = self.levels(teams, 0);
        let Some(leaders) = leaders else {
            self.send(team.rank(team.root), Span::EMPTY);
            return self.recv(team.rank(team.root), Span::EMPTY);
        };
        team.others().for_each(|index| self.recv(team.rank(index), Span::EMPTY));
        self.wait();
        // Dissemination: after each round, a rank has heard of twice as many.
        let (me, size) = (leaders.me, leaders.size());
        for distance in doublings(size) {
            self.send(leaders.rank((me + distance) % size), Span::EMPTY);
            self.recv(leaders.rank((me + size - distance) % size), Span::EMPTY);
            self.wait();
        }
        team.others().for_each(|index| self.send(team.rank(index), Span::EMPTY));
    }

    pub fn broadcast(&mut self, root: usize, data: Span) {
        let (parent, children) = self.place_in_tree(root, data, LOCAL_FAN_OUT);
        self.relay(parent, children, data, self.size() > 3);
    }

    /// The first message of a broadcast whose length only the root knows.
    pub fn broadcast_up_to(&mut self, root: usize, data: Span) {
        let (parent, children) = self.place_in_tree(root, Span::EMPTY, REMOTE_FAN_OUT);
        let Some(parent) = parent else { return children.for_each(|child| self.send(child, data)) };
        if children.clone().next().is_none() {
            return self.recv(parent, data);
        }
        // The children may have more room than this rank.
        let whole = self.scratch(longest_unannounced(self.topology, self.size()));
        self.recv(parent, whole);
        self.wait();
        children.for_each(|child| self.push(Step::Forward(self.members[child], whole)));
        self.push(Step::Keep { from: whole, into: data });
    }

    /// This rank's parent and children, for a broadcast of `data`. `in_teams` is the widest that it is
    /// below the leader of a node.
    fn place_in_tree(
        &self,
        root: usize,
        data: Span,
        in_teams: usize,
    ) -> (Option<usize>, impl Iterator<Item = usize> + Clone + use<'a>) {
        let Levels { team, leaders } = self.levels(&self.topology.nodes, root);
        let between = if self.topology.is_one_node { LOCAL_FAN_OUT } else { REMOTE_FAN_OUT };
        let local = Tree::new(team, data, in_teams);
        let upper = leaders.map(|leaders| Tree::new(leaders, data, between));
        let parent = local.parent().or_else(|| upper?.parent());
        (parent, upper.into_iter().flat_map(Tree::children).chain(local.children()))
    }

    /// Copies `data` from the leader of a team to the rest of it.
    pub fn broadcast_in(&mut self, team: Circle<'_>, data: Span) {
        let tree = Tree::new(team, data, LOCAL_FAN_OUT);
        self.relay(tree.parent(), tree.children(), data, team.size() > 3);
    }

    fn relay(
        &mut self,
        parent: Option<usize>,
        children: impl Iterator<Item = usize> + Clone,
        data: Span,
        is_pipelined: bool,
    ) {
        for segment in self.segments(data.len, if is_pipelined { SEGMENT } else { usize::MAX }) {
            let segment = data.part(segment);
            parent.inspect(|&parent| self.recv(parent, segment));
            self.wait();
            children.clone().for_each(|child| self.send(child, segment));
        }
        self.wait();
    }
}

/// A circle laid out as a heap, from its root on. For a long message it is binary, so that no rank
/// sends it more than twice.
#[derive(Clone, Copy)]
struct Tree<'a> {
    circle: Circle<'a>,
    fan_out: usize,
    place: usize,
}

impl<'a> Tree<'a> {
    fn new(circle: Circle<'a>, data: Span, widest: usize) -> Self {
        let place = (circle.me + circle.size() - circle.root) % circle.size();
        Self { circle, fan_out: if data.len <= SHORT { widest } else { 2 }, place }
    }

    fn rank(self, place: usize) -> usize {
        self.circle.rank((place + self.circle.root) % self.circle.size())
    }

    fn parent(self) -> Option<usize> {
        Some(self.rank(self.place.checked_sub(1)? / self.fan_out))
    }

    fn children(self) -> impl Iterator<Item = usize> + Clone {
        let first = self.place * self.fan_out + 1;
        (first..self.circle.size().min(first + self.fan_out)).map(move |place| self.rank(place))
    }
}
