//! `ndarray`'s views as layouts. A message has a view's items in row-major order, whatever its strides.

use bytemuck::Pod;
use ndarray::{ArrayView, ArrayViewMut, Dimension};

use super::Region;
use super::layout::{Layout, Strided};
use crate::{Error, Result};

impl Layout {
    /// Moves a layout of an array to `first`, and gives its bytes as a region.
    ///
    /// # Safety
    /// As for [`Region::laid_out`].
    pub(crate) unsafe fn region_at(&mut self, first: *mut u8) -> Region {
        let Self::Strided { base, block, dimensions } = self else { return Region::EMPTY };
        *base = first;
        // SAFETY: the caller's promise.
        unsafe {
            match dimensions[0] {
                (1, _) => Region::of_mut(std::ptr::slice_from_raw_parts_mut(first, *block)),
                _ => Region::laid_out(self, 1),
            }
        }
    }
}

fn layout_of<T>(first: *mut T, shape: &[usize], strides: &[isize]) -> Result<Layout> {
    Layout::of_array(first, shape.iter().copied().zip(strides.iter().copied()))
}

/// Makes a view into something to send. Parts of one array can be sent and received at once:
///
/// ```
/// # use nearwire::{Endpoint, Rank, Strided, Tag};
/// use ndarray::{array, s};
///
/// # let mut ep = Endpoint::from_env()?;
/// let mut grid = array![[0, 1, 2], [0, 3, 4]];
/// let (ghosts, edge) = grid.multi_slice_mut((s![.., 0], s![.., 2]));
/// let (mut ghosts, edge) = (Strided::try_from(ghosts)?, Strided::try_from(edge.view())?);
/// ep.send_recv(Rank(0), Tag(0), &edge, Rank(0), Tag(0), &mut ghosts)?;
/// assert_eq!(grid, array![[2, 1, 2], [4, 3, 4]]);
/// # Ok::<(), nearwire::Error>(())
/// ```
impl<'a, T: Pod, D: Dimension> TryFrom<ArrayView<'a, T, D>> for Strided<&'a [T]> {
    type Error = Error;

    fn try_from(view: ArrayView<'a, T, D>) -> Result<Self> {
        let layout = layout_of(view.as_ptr().cast_mut(), view.shape(), view.strides())?;
        // SAFETY: the layout has just the view's items, which are borrowed for `'a`.
        Ok(unsafe { Self::from_layout(layout, size_of::<T>()) })
    }
}

/// Makes a view into something to receive into.
impl<'a, T: Pod, D: Dimension> TryFrom<ArrayViewMut<'a, T, D>> for Strided<&'a mut [T]> {
    type Error = Error;

    fn try_from(mut view: ArrayViewMut<'a, T, D>) -> Result<Self> {
        let layout = layout_of(view.as_mut_ptr(), view.shape(), view.strides())?;
        // SAFETY: the layout has just the view's items, which are exclusively borrowed for `'a`.
        Ok(unsafe { Self::from_layout(layout, size_of::<T>()) })
    }
}
