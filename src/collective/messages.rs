//! Collectives on messages whose lengths only their senders know.
//!
//! The first half of a call moves the lengths, and the second the bytes. Those go from the sender's
//! pieces straight into a new vector for each message, by the usual algorithms.

use std::ptr;

use rustix::mm::{Advice, madvise};

use super::{Call, Extra, Kind, attempt, run};
use crate::buffer::{Layout, Region};
use crate::engine::Handle;
use crate::{Error, Group, Rank, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Makes the call `kind`, with one of `messages` for each block of its input, and returns one for each
/// block of its output. A broadcast's root has the input, and the other members the output.
pub(crate) fn exchange_messages<'a>(
    handle: &mut Handle,
    group: &Group,
    (kind, root): (Kind, Rank),
    messages: &[impl AsRef<[&'a [u8]]>],
) -> Result<Vec<Vec<u8>>> {
    attempt(handle, group, |handle| {
        let uneven = match kind {
            Kind::Broadcast => Kind::Broadcast,
            Kind::Gather => Kind::Gatherv,
            Kind::Scatter => Kind::Scatterv,
            Kind::Allgather => Kind::Allgatherv,
            Kind::Alltoall => Kind::Alltoallv,
            _ => return Err(Error::invalid(format_args!("{kind:?} does not move messages"))),
        };
        let is_root = group.rank() == root;
        let blocks = match kind {
            Kind::Broadcast => [is_root.into(), (!is_root).into()],
            _ => kind.blocks(group.members().len(), is_root),
        };
        let mut extra = Extra::Nothing;
        if messages.len() != blocks[0] {
            let (has, needs) = (messages.len(), blocks[0]);
            extra = Extra::Refusal(Box::new(Error::invalid(format_args!(
                "this rank gives {has} blocks, where the call needs {needs}"
            ))));
        }
        let mut half = |kind, [input, output]: [Region; 2], counts: [&[usize]; 2]| {
            // A broadcast has only an output, which its root only reads.
            let (input, output) =
                if kind == Kind::Broadcast && is_root { (output, input) } else { (input, output) };
            // SAFETY: both callers' regions are apart and outlast the call, which combines nothing.
            let call = unsafe { Call::new(kind, input, output, 1) };
            let call = call.rooted(root).counted(counts[0], counts[1]).half();
            run(handle, group, &call, std::mem::take(&mut extra))
        };

        let len = |pieces: &[&[u8]]| pieces.iter().map(|piece| piece.len()).sum();
        let mut sent: Vec<usize> = messages.iter().map(|it| len(it.as_ref())).collect();
        sent.resize(blocks[0], 0);
        let mut got = vec![0usize; blocks[1]];
        // SAFETY: neither vector is used until the call has ended.
        half(kind, unsafe { [Region::of(&sent), Region::of_mut(&mut got[..])] }, [&[]; 2])?;

        let mut received = got
            .iter()
            .map(|&len| room(len).inspect(|it| ask_for_huge_pages(it)))
            .collect::<Result<Vec<_>>>()?;
        let pieces = messages.iter().flat_map(AsRef::as_ref);
        let [mut input, mut output] = [None, None];
        // SAFETY: the layouts and their memory are left alone until the call has ended, and the
        // messages are only read.
        let regions = unsafe {
            [
                join(pieces.map(|&piece| ptr::from_ref(piece).cast_mut()), &mut input),
                join(received.iter_mut().map(|it| ptr::from_mut(&mut it[..])), &mut output),
            ]
        };
        half(uneven, regions, [&sent, &got])?;
        Ok(received)
    })
}

/// One region of all the pieces. If there are several, it needs a `layout`.
///
/// # Safety
/// As for [`Region::laid_out`].
unsafe fn join(mut pieces: impl Iterator<Item = *mut [u8]>, layout: &mut Option<Layout>) -> Region {
    match [pieces.next(), pieces.next()] {
        [None, _] => Region::EMPTY,
        // SAFETY: the caller's promise.
        [Some(only), None] => unsafe { Region::of_mut(only) },
        [Some(first), Some(second)] => {
            let layout = layout.insert(Layout::joined([first, second].into_iter().chain(pieces)));
            // SAFETY: the caller's promise.
            unsafe { Region::laid_out(layout, 1) }
        }
    }
}

/// Faults on new 4 KiB pages take longer than the message that fills them. NumPy asks from the same
/// length on.
fn ask_for_huge_pages(fresh: &[u8]) {
    if fresh.len() >= 2 * HUGE_PAGE {
        let aligned = &fresh[fresh.as_ptr().addr().wrapping_neg() % HUGE_PAGE..];
        let (first, len) =
            (aligned.as_ptr().cast_mut().cast(), aligned.len() / HUGE_PAGE * HUGE_PAGE);
        // SAFETY: the range is within the slice, and this advice changes no byte. A kernel may refuse it.
        let _ = unsafe { madvise(first, len, Advice::LinuxHugepage) };
    }
}

/// Memory for the result of a collective.
pub(crate) fn room<T: bytemuck::Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        let bytes = len.saturating_mul(size_of::<T>());
        Error::system(format_args!("cannot allocate {bytes} bytes for a collective"))
    })
}
