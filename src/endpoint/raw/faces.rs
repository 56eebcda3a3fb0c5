//! A collective in which each rank trades boxes of an array with a few others.

use std::array;
use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use ndarray::{ArrayViewMut, Dim, Dimension};

use crate::buffer::{Layout, Region};
use crate::collective::{self, Call, Extra, Kind};
use crate::engine::schedule::Face;
use crate::{Endpoint, Error, Group, Rank, Result, Scope, Ticket};

/// The boxes of an array that this rank sends to members of a group, and those that it receives.
/// A [`Halo`](crate::Halo) is made of this.
///
/// ```
/// use nearwire::{Endpoint, raw::Faces};
///
/// let mut ep = Endpoint::from_env()?;
/// let (me, mut cells) = (ep.rank(), ndarray::array![1, 2, 0, 0]);
/// // SAFETY: both boxes lie within the shape, and apart.
/// let mut faces = unsafe { Faces::new(&ep.world(), [4], [(me, [0..2])], [(me, [2..4])]) };
/// ep.exchange_faces(&mut faces, cells.view_mut())?;
/// assert_eq!(cells, ndarray::array![1, 2, 1, 2]);
/// # Ok::<(), nearwire::Error>(())
/// ```
pub struct Faces<const N: usize> {
    group: Group,
    shape: [usize; N],
    /// The outgoing parts come first.
    parts: Vec<Part<N>>,
    /// The strides and the item size for which the parts are laid out.
    laid_out_for: Option<([isize; N], usize)>,
    /// The parts of the array in hand.
    faces: Vec<Face>,
}

struct Part<const N: usize> {
    /// Its rank in the job.
    peer: Rank,
    is_outgoing: bool,
    cells: [Range<usize>; N],
    /// How many items its first cell lies from the array's.
    offset: isize,
    layout: Layout,
}

impl<const N: usize> Faces<N> {
    /// Each box comes with a rank in `group`. Where two ranks trade several boxes, both list those
    /// in the same order.
    ///
    /// # Safety
    /// Every box lies within `shape`, and no incoming one overlaps another of either kind.
    ///
    /// # Panics
    /// If a rank is not in the group.
    pub unsafe fn new(
        group: &Group,
        shape: [usize; N],
        outgoing: impl IntoIterator<Item = (Rank, [Range<usize>; N])>,
        incoming: impl IntoIterator<Item = (Rank, [Range<usize>; N])>,
    ) -> Self {
        let part = |is_outgoing| {
            move |(member, cells): (Rank, _)| {
                let peer = group.members()[member.index()];
                Part { peer, is_outgoing, cells, offset: 0, layout: Layout::default() }
            }
        };
        let parts =
            outgoing.into_iter().map(part(true)).chain(incoming.into_iter().map(part(false)));
        let (group, parts) = (group.clone(), parts.collect());
        Self { group, shape, parts, laid_out_for: None, faces: Vec::new() }
    }

    /// The shape of the arrays that it exchanges.
    pub fn shape(&self) -> [usize; N] {
        self.shape
    }

    /// Gives the error with which an exchange would refuse an array of this shape.
    pub fn check(&self, shape: &[usize]) -> Result<()> {
        let wanted = self.shape;
        if shape == wanted {
            Ok(())
        } else {
            Err(Error::invalid(format_args!(
                "the array's shape is {shape:?}, and its halo's {wanted:?}"
            )))
        }
    }

    /// What the engine needs to exchange the faces of `array`.
    ///
    /// # Safety
    /// This and `array` stay borrowed until the call has ended. Until then, the program may only read
    /// the cells outside the incoming boxes.
    unsafe fn describe<T: Pod>(
        &mut self,
        array: &mut ArrayViewMut<'_, T, Dim<[usize; N]>>,
    ) -> (&Group, Extra<'_>)
    where
        Dim<[usize; N]>: Dimension,
    {
        self.faces.clear();
        let checked = self.check(array.shape()).and_then(|()| self.lay_out::<T>(array.strides()));
        let first = array.as_mut_ptr();
        for part in &mut self.parts {
            let mut region = Region::EMPTY;
            if checked.is_ok() {
                // SAFETY: the part is within the array, no incoming one overlaps another of either
                // kind, and the rest is the caller's promise.
                region =
                    unsafe { part.layout.region_at(first.wrapping_offset(part.offset).cast()) };
            }
            self.faces.push(Face { peer: part.peer, region, is_outgoing: part.is_outgoing });
        }
        (&self.group, Extra::Faces(&self.faces, checked.err().map(Box::new)))
    }

    fn lay_out<T>(&mut self, strides: &[isize]) -> Result<()> {
        let wanted = Some((array::from_fn(|axis| strides[axis]), size_of::<T>()));
        if self.laid_out_for != wanted {
            self.laid_out_for = None;
            for Part { cells, offset, layout, .. } in &mut self.parts {
                *offset = cells
                    .iter()
                    .zip(strides)
                    .map(|(cells, stride)| cells.start as isize * stride)
                    .sum();
                let axes = cells.iter().map(Range::len).zip(strides.iter().copied());
                *layout = Layout::of_array(std::ptr::dangling_mut::<T>(), axes)?;
            }
            self.laid_out_for = wanted;
        }
        Ok(())
    }
}

impl<const N: usize> fmt::Debug for Faces<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faces").field("shape", &self.shape).finish()
    }
}

impl Endpoint {
    /// Sends the outgoing boxes of `array`, and fills the incoming ones. It is a collective of their
    /// group, in which a rank waits only for those that it trades with. An array of the wrong shape
    /// fails it on those ranks too.
    pub fn exchange_faces<T: Pod, const N: usize>(
        &mut self,
        faces: &mut Faces<N>,
        mut array: ArrayViewMut<'_, T, Dim<[usize; N]>>,
    ) -> Result<()>
    where
        Dim<[usize; N]>: Dimension,
    {
        // SAFETY: both are borrowed until this returns, and the call ends before that.
        let (group, faces) = unsafe { faces.describe(&mut array) };
        collective::run(&mut self.handle, group, &Call::of_items::<T>(Kind::Halo), faces)
    }
}

impl<'buffers> Scope<'_, 'buffers> {
    /// Starts an [`Endpoint::exchange_faces`]. It writes to no cell outside the incoming boxes, so
    /// unsafe code may read those meanwhile.
    pub fn exchange_faces<T: Pod, const N: usize>(
        &mut self,
        faces: &'buffers mut Faces<N>,
        mut array: ArrayViewMut<'buffers, T, Dim<[usize; N]>>,
    ) -> Result<Ticket>
    where
        Dim<[usize; N]>: Dimension,
    {
        // SAFETY: both outlive the scope, which ends the call.
        let (group, faces) = unsafe { faces.describe(&mut array) };
        self.start_collective(group, &Call::of_items::<T>(Kind::Halo), faces)
    }
}
