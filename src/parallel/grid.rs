//! Dividing a box of cells among the members of a group.
#![forbid(unsafe_code)]

use std::array;
use std::ops::Range;

use super::invalid;
use crate::{Group, Rank, Result};

/// An `N`-dimensional box of cells, of which each member of a group owns a smaller box. Ranks are laid
/// out in row-major order, and their shares of an axis differ by at most one cell.
#[derive(Clone, Debug)]
pub struct Grid<const N: usize> {
    pub(super) group: Group,
    pub(super) cells: [usize; N],
    pub(super) ranks: [usize; N],
    periodic: [bool; N],
}

impl<const N: usize> Grid<N> {
    /// Divides `cells` into boxes that are as near to cubes as the size of `group` allows.
    pub fn new(group: &Group, cells: [usize; N]) -> Result<Self> {
        let (mut ranks, mut left) = ([1; N], group.members().len());
        while let Some(factor) = largest_prime_factor(left) {
            // Of equal axes the first is cut, since the faces across it are contiguous.
            let longest = (0..N).rev().max_by_key(|&axis| cells[axis] / ranks[axis]);
            longest.into_iter().for_each(|axis| ranks[axis] *= factor);
            left /= factor;
        }
        Self::with_ranks(group, cells, ranks)
    }

    /// Divides `cells` among the given numbers of ranks along each axis.
    pub fn with_ranks(group: &Group, cells: [usize; N], ranks: [usize; N]) -> Result<Self> {
        let size = group.members().len();
        if ranks.iter().try_fold(1usize, |all, &along| all.checked_mul(along)) != Some(size) {
            return Err(invalid(format_args!(
                "a grid of {ranks:?} ranks needs a group of that many, not {size}"
            )));
        } else if (0..N).any(|axis| cells[axis] < ranks[axis]) {
            return Err(invalid(format_args!("{cells:?} cells are too few for {ranks:?} ranks")));
        }
        Ok(Self { group: group.clone(), cells, ranks, periodic: [false; N] })
    }

    /// Joins the two ends of each chosen axis.
    #[must_use]
    pub fn periodic(self, axes: [bool; N]) -> Self {
        Self { periodic: axes, ..self }
    }

    /// How many ranks lie along each axis.
    pub fn ranks(&self) -> [usize; N] {
        self.ranks
    }

    /// The cells of this rank.
    pub fn owned(&self) -> [Range<usize>; N] {
        let place = self.place();
        array::from_fn(|axis| {
            let (cells, ranks) = (self.cells[axis], self.ranks[axis]);
            let start = |nth: usize| cells / ranks * nth + nth.min(cells % ranks);
            start(place[axis])..start(place[axis] + 1)
        })
    }

    /// The member that lies `offset` ranks from this one along each axis, if there is one.
    pub fn neighbour(&self, offset: [isize; N]) -> Option<Rank> {
        let place = self.place();
        let rank = (0..N).try_fold(0, |rank, axis| {
            let (ranks, at) =
                (self.ranks[axis] as i128, place[axis] as i128 + offset[axis] as i128);
            let at = if self.periodic[axis] { at.rem_euclid(ranks) } else { at };
            (0..ranks).contains(&at).then_some(rank * ranks + at)
        });
        rank.map(|rank| Rank(rank as u32))
    }

    fn place(&self) -> [usize; N] {
        let stride = |axis: usize| self.ranks[axis + 1..].iter().product::<usize>();
        array::from_fn(|axis| self.group.rank().index() / stride(axis) % self.ranks[axis])
    }
}

fn largest_prime_factor(number: usize) -> Option<usize> {
    let least = (2..=number).find(|&factor| number.is_multiple_of(factor))?;
    largest_prime_factor(number / least).or(Some(least))
}
