//! A circle as a hypercube, which gives the exchanges and the trees of the logarithmic algorithms.
//!
//! The first ranks pair up until a power of two *corners* are left, and one rank of each pair holds
//! their corner. Corners are then joined at distances of 1, 2, 4 and so on. So every join is of two
//! neighbouring ranges of ranks, and all the reductions compute the same expression.

use std::ops::Range;

use super::plan::{Circle, doublings};

#[derive(Clone, Copy)]
pub(super) struct Cube<'a> {
    pub circle: Circle<'a>,
    pub corners: usize,
    pairs: usize,
    /// This rank's.
    pub corner: usize,
    root_corner: usize,
}

impl<'a> Cube<'a> {
    pub fn new(circle: Circle<'a>) -> Self {
        let corners = 1 << circle.size().ilog2();
        let pairs = circle.size() - corners;
        let corner_of = |index: usize| if index < 2 * pairs { index / 2 } else { index - pairs };
        let (corner, root_corner) = (corner_of(circle.me), corner_of(circle.root));
        Self { circle, corners, pairs, corner, root_corner }
    }

    /// The indices of some consecutive corners.
    pub fn indices(&self, corners: Range<usize>) -> Range<usize> {
        corners.start + corners.start.min(self.pairs)..corners.end + corners.end.min(self.pairs)
    }

    /// The indices of the `count` corners that have been joined with `corner`.
    pub fn around(&self, corner: usize, count: usize) -> Range<usize> {
        let first = corner & !(count - 1);
        self.indices(first..first + count)
    }

    /// Every join in turn, as the first indices of its two sides.
    pub fn joins(self) -> impl Iterator<Item = (usize, usize)> {
        let first = move |corner: usize| self.around(corner, 1).start;
        let of_corners = doublings(self.corners).flat_map(move |distance| {
            let lower = (0..self.corners).step_by(2 * distance);
            lower.map(move |corner| (first(corner), first(corner + distance)))
        });
        (0..self.pairs).map(|pair| (2 * pair, 2 * pair + 1)).chain(of_corners)
    }

    /// The rank that holds `corner`.
    pub fn holder(&self, corner: usize) -> usize {
        let first = self.around(corner, 1).start;
        self.circle.rank(if corner == self.root_corner { self.circle.root } else { first })
    }

    pub fn is_holder(&self) -> bool {
        self.holder(self.corner) == self.circle.rank(self.circle.me)
    }

    /// The other rank of this one's pair.
    pub fn twin(&self) -> Option<usize> {
        (self.corner < self.pairs).then(|| self.circle.rank(self.circle.me ^ 1))
    }

    /// Whether this rank's corner is on the root's side of the join at `distance`.
    pub fn is_with_root(&self, distance: usize) -> bool {
        (self.corner ^ self.root_corner) & distance == 0
    }

    /// The rank above this one in the tree that leads to the root.
    pub fn parent(&self) -> Option<usize> {
        if !self.is_holder() {
            return self.twin();
        }
        let distance = doublings(self.corners).find(|&distance| !self.is_with_root(distance))?;
        Some(self.holder(self.corner ^ distance))
    }

    /// The ranks below this one, the nearest first, each with the indices of its subtree.
    pub fn children(self) -> impl Iterator<Item = (usize, Range<usize>)> + Clone {
        let twin = self.circle.me ^ 1;
        let joins = doublings(self.corners).take_while(move |&it| self.is_with_root(it));
        let corners = joins.map(move |distance| {
            let other = self.corner ^ distance;
            (self.holder(other), self.around(other, distance))
        });
        let twin = self.twin().map(|rank| (rank, twin..twin + 1));
        twin.into_iter().chain(corners).filter(move |_| self.is_holder())
    }
}
