//! Halo exchange: the edges of an array go to the neighbours, and theirs come into its frame.
//!
//! The engine reads and writes the array itself. Meanwhile the program gets a shared view of the part
//! that no receive touches, and nothing else.

use std::array;
use std::ops::Range;

use bytemuck::Pod;
use ndarray::{ArrayView, ArrayViewMut, Dim, Dimension, RawArrayViewMut, Slice};

use super::{Grid, invalid};
use crate::raw::Faces;
use crate::{Endpoint, Result, Scope};

type Cells<const N: usize> = [Range<usize>; N];
type View<'a, T, const N: usize> = ArrayView<'a, T, Dim<[usize; N]>>;
type ViewMut<'a, T, const N: usize> = ArrayViewMut<'a, T, Dim<[usize; N]>>;

/// Which of its neighbouring cells a cell's update reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stencil {
    /// Those up to this many away along one axis. Only faces are exchanged.
    Star(usize),
    /// Those up to this many away along every axis. Edges and corners are exchanged too.
    Box(usize),
}

/// An exchange of ghost cells that is set up once, for any array of the right [`shape`](Self::shape):
/// this rank's cells of a [`Grid`], inside a frame as wide as the stencil reaches.
///
/// Where the grid ends, the frame is left alone, and so can hold a boundary condition. An exchange is
/// a collective of the grid's group, in which a rank waits only for its neighbours.
///
/// ```
/// use ndarray::{Array2, Zip};
/// use nearwire::{Endpoint, Grid, Halo, Stencil};
///
/// let mut ep = Endpoint::from_env()?;
/// let grid = Grid::new(&ep.world(), [64, 64])?.periodic([true, true]);
/// let mut halo = Halo::new(&grid, Stencil::Star(1))?;
/// let (mut cells, mut next) = (Array2::<f64>::ones(halo.shape()), Array2::zeros(halo.shape()));
/// ep.apply_stencil(&mut halo, &mut cells, &mut next, |from, into| {
///     Zip::from(into).and(from.windows([3, 3])).for_each(|cell: &mut f64, near| {
///         *cell = near[[0, 1]] + near[[1, 0]] + near[[1, 2]] + near[[2, 1]];
///     });
/// })?;
/// assert_eq!(next[[1, 1]], 4.0);
/// # Ok::<(), nearwire::Error>(())
/// ```
pub struct Halo<const N: usize> {
    faces: Faces<N>,
    width: usize,
    /// The cells that no receive touches.
    settled: Cells<N>,
    /// The owned cells whose stencils reach beyond those.
    rim: Vec<Cells<N>>,
}

impl<const N: usize> Halo<N> {
    /// Needs no communication. Every rank must own at least as many cells along each axis as the
    /// stencil reaches.
    pub fn new(grid: &Grid<N>, stencil: Stencil) -> Result<Self> {
        let (Stencil::Star(width) | Stencil::Box(width)) = stencil;
        let fewest: [_; N] = array::from_fn(|axis| grid.cells[axis] / grid.ranks[axis]);
        if fewest.iter().any(|&cells| cells < width || cells > usize::MAX / 4) {
            return Err(invalid(format_args!(
                "a halo of {width} does not fit ranks with {fewest:?} cells"
            )));
        }
        let shape = grid.owned().map(|cells| cells.len() + 2 * width);
        let part = |direction: [isize; N], is_ghost: bool| {
            let depth = if is_ghost { 0 } else { width };
            let cells = array::from_fn(|axis| match direction[axis] {
                0 => width..shape[axis] - width,
                ..0 => depth..depth + width,
                1.. => shape[axis] - depth - width..shape[axis] - depth,
            });
            Some((grid.neighbour(direction)?, cells))
        };
        let most_axes = if matches!(stencil, Stencil::Star(_)) { 1 } else { N };
        let directions = (0..3isize.pow(N as u32))
            .map(|nth| array::from_fn::<_, N, _>(|axis| nth / 3isize.pow(axis as u32) % 3 - 1))
            .filter(|direction| {
                (1..=most_axes).contains(&direction.iter().filter(|&&it| it != 0).count())
            });
        let settled = array::from_fn(|axis| {
            let side = |step| {
                grid.neighbour(array::from_fn(|it| if it == axis { step } else { 0 }))
                    .map_or(0, |_| width)
            };
            side(-1)..shape[axis] - side(1)
        });
        // Two ranks may be neighbours in several directions, so both list those in the sender's order.
        let outgoing = directions.clone().filter_map(|it| part(it, false));
        let incoming = directions.filter_map(|it| part(it.map(|step| -step), true));
        // SAFETY: the outgoing boxes are owned cells, and each incoming one is its own part of the frame.
        let faces = unsafe { Faces::new(&grid.group, shape, outgoing, incoming) };
        let rim = rim(shape.map(|len| width..len - width), &settled, width);
        Ok(Self { faces, width, settled, rim })
    }

    /// The shape of the arrays that it exchanges.
    pub fn shape(&self) -> [usize; N] {
        self.faces.shape()
    }
}

impl<const N: usize> Halo<N>
where
    Dim<[usize; N]>: Dimension,
{
    /// The cells of an array that this rank owns, which leaves out the frame.
    pub fn owned<'a, T>(&self, array: impl Into<View<'a, T, N>>) -> View<'a, T, N> {
        let mut view = array.into();
        view.slice_each_axis_inplace(|it| Slice::from(self.width..it.len - self.width));
        view
    }

    /// As [`owned`](Self::owned).
    pub fn owned_mut<'a, T>(&self, array: impl Into<ViewMut<'a, T, N>>) -> ViewMut<'a, T, N> {
        let mut view = array.into();
        view.slice_each_axis_inplace(|it| Slice::from(self.width..it.len - self.width));
        view
    }
}

impl<const N: usize> std::fmt::Debug for Halo<N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Halo").field("shape", &self.shape()).field("width", &self.width).finish()
    }
}

/// The cells whose stencils lie within `cells`. There may be none.
fn inside<const N: usize>(cells: &Cells<N>, width: usize) -> Cells<N> {
    cells.clone().map(|it| it.start + width..(it.end - width).max(it.start + width))
}

/// Peels slabs off `owned`, until the rest is [`inside`] the `settled` cells.
fn rim<const N: usize>(mut owned: Cells<N>, settled: &Cells<N>, width: usize) -> Vec<Cells<N>> {
    let mut slabs = Vec::new();
    for (axis, inner) in inside(settled, width).into_iter().enumerate() {
        for side in [owned[axis].start..inner.start, inner.end..owned[axis].end] {
            slabs.push(array::from_fn(
                |it| if it == axis { side.clone() } else { owned[it].clone() },
            ));
        }
        owned[axis] = inner;
    }
    slabs.retain(|slab: &Cells<N>| !slab.iter().any(Range::is_empty));
    slabs
}

/// The `cells` of an array, and `margin` more on every side.
fn select<T, const N: usize>(
    mut array: RawArrayViewMut<T, Dim<[usize; N]>>,
    cells: &Cells<N>,
    margin: usize,
) -> RawArrayViewMut<T, Dim<[usize; N]>>
where
    Dim<[usize; N]>: Dimension,
{
    array.slice_each_axis_inplace(|it| {
        let Range { start, end } = cells[it.axis.index()];
        Slice::from(start - margin..end + margin)
    });
    array
}

impl Endpoint {
    /// Fills the frame of `array` from the neighbours' edges, and sends them its own.
    pub fn exchange_halo<'a, T: Pod, const N: usize>(
        &mut self,
        halo: &mut Halo<N>,
        array: impl Into<ViewMut<'a, T, N>>,
    ) -> Result<()>
    where
        Dim<[usize; N]>: Dimension,
    {
        self.exchange_faces(&mut halo.faces, array.into())
    }

    /// Exchanges the halo of `from`, and has `kernel` compute every owned cell of `into`, which has the
    /// same shape. The cells that need no ghost are done while the halo travels.
    ///
    /// `kernel` is called for several boxes. It gets a box of `into`, after the same box of `from` with
    /// the stencil's reach added on every side.
    pub fn apply_stencil<'a, T: Pod, U: 'a, const N: usize>(
        &mut self,
        halo: &mut Halo<N>,
        from: impl Into<ViewMut<'a, T, N>>,
        into: impl Into<ViewMut<'a, U, N>>,
        mut kernel: impl FnMut(View<'_, T, N>, ViewMut<'_, U, N>),
    ) -> Result<()>
    where
        Dim<[usize; N]>: Dimension,
    {
        let (mut from, mut into, width) = (from.into(), into.into(), halo.width);
        let inner = inside(&halo.settled, width);
        let fits = halo.faces.check(from.shape()).and(halo.faces.check(into.shape()));
        let mut apply = |from: View<'_, T, N>, cells: &Cells<N>| {
            // SAFETY: it is part of `into`, which nothing else uses meanwhile.
            kernel(from, unsafe { select(into.raw_view_mut(), cells, 0).deref_into_view_mut() })
        };
        self.scope(|s| {
            let settled = s.start_halo(halo, from.view_mut())?;
            if let Some(settled) =
                settled.filter(|_| fits.is_ok() && !inner.iter().any(Range::is_empty))
            {
                apply(settled, &inner);
            }
            Ok(())
        })?;
        fits?;
        for slab in &halo.rim {
            // SAFETY: it is part of `from`, whose exchange is over.
            apply(unsafe { select(from.raw_view_mut(), slab, width).deref_into_view() }, slab);
        }
        Ok(())
    }
}

impl<'buffers> Scope<'_, 'buffers> {
    /// Starts an [`Endpoint::exchange_halo`], and gives the owned cells to read meanwhile.
    ///
    /// The array itself stays borrowed:
    ///
    /// ```compile_fail,E0502
    /// # use nearwire::{Endpoint, Grid, Halo, Stencil};
    /// # let mut ep = Endpoint::from_env().unwrap();
    /// # let mut halo = Halo::new(&Grid::new(&ep.world(), [4, 4]).unwrap(), Stencil::Star(1)).unwrap();
    /// let mut cells = ndarray::Array2::<f64>::zeros(halo.shape());
    /// ep.scope(|s| {
    ///     s.exchange_halo(&mut halo, &mut cells)?;
    ///     Ok(cells[[0, 1]])
    /// });
    /// ```
    pub fn exchange_halo<T: Pod, const N: usize>(
        &mut self,
        halo: &'buffers mut Halo<N>,
        array: impl Into<ViewMut<'buffers, T, N>>,
    ) -> Result<View<'buffers, T, N>>
    where
        Dim<[usize; N]>: Dimension,
    {
        let (array, width) = (array.into(), halo.width);
        let (settled, shape) = (halo.settled.clone(), halo.shape());
        let fits = halo.faces.check(array.shape());
        let view = self.start_halo(halo, array)?;
        let mut view =
            fits.map(|()| view.expect("an array of the right shape has settled cells"))?;
        view.slice_each_axis_inplace(|it| {
            let (start, len) = (settled[it.axis.index()].start, shape[it.axis.index()]);
            Slice::from(width - start..len - width - start)
        });
        Ok(view)
    }

    /// Gives the settled cells, unless the array has the wrong shape, which fails the exchange.
    fn start_halo<T: Pod, const N: usize>(
        &mut self,
        halo: &'buffers mut Halo<N>,
        mut array: ViewMut<'buffers, T, N>,
    ) -> Result<Option<View<'buffers, T, N>>>
    where
        Dim<[usize; N]>: Dimension,
    {
        let settled =
            (array.shape() == halo.shape()).then(|| select(array.raw_view_mut(), &halo.settled, 0));
        self.exchange_faces(&mut halo.faces, array)?;
        // SAFETY: the array is borrowed for `'buffers`, and the exchange only reads these cells.
        Ok(settled.map(|cells| unsafe { cells.deref_into_view() }))
    }
}
