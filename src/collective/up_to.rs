//! A broadcast whose length only its root knows, as programs expect of `MPI_Bcast`.
//!
//! The first half of the call takes the tree of a short broadcast. Its message is the data, where that
//! tree suits its length. Otherwise it announces the length, and the second half is an ordinary
//! broadcast.

use std::cell::Cell;

use super::broadcast::longest_unannounced;
use super::{Call, Extra, Kind, Turn, begin, is_possible, refuse, run};
use crate::buffer::Region;
use crate::engine::Handle;
use crate::engine::schedule::Message;
use crate::{Error, Group, Rank, Result};

/// The length of an announcement.
const WORD: usize = size_of::<u64>();

/// Copies the `data` of `root` to the start of every other member's, as far as it fits. Returns the
/// root's length. After an error, the caller forfeits what is left of the [`Turn`].
///
/// # Safety
/// `data` is contiguous, and may be written on every member but the root.
#[inline(always)]
pub(crate) unsafe fn broadcast_up_to(
    handle: &mut Handle,
    group: &Group,
    root: Rank,
    data: Region,
) -> Result<usize> {
    let (turn, is_root) = (Turn::next_in(group), group.rank() == root);
    let longest = handle.with(|engine| {
        longest_unannounced(group.topology(&engine.schedules().nodes), group.members().len())
    })?;
    let is_announcement = is_root && data.len() > longest;
    // An announcement may arrive in the buffer, since the data then overwrites it.
    let uses_word = is_announcement || !is_root && data.len() < WORD && longest < usize::MAX;
    let mut word = (data.len() as u64).to_le_bytes();
    // SAFETY: from here on, the array is used only through the region.
    let word = unsafe { Region::of_mut(&raw mut word[..]) };
    let first = if uses_word { word } else { data.bytes(0, data.len().min(longest)) };

    let message = Cell::new(Message { len: first.len(), is_announcement });
    // SAFETY: the caller's promise, or else the region is the array.
    send_first(handle, group, &unsafe { half(Kind::BroadcastUpTo, root, first) }, &message)?;
    let Message { len, is_announcement } = message.get();
    if is_announcement {
        // SAFETY: the region has a word's bytes, and the run that filled it has ended.
        let len =
            u64::from_le_bytes(unsafe { first.bytes(0, WORD).start().cast::<[u8; WORD]>().read() });
        // SAFETY: the caller's promise.
        return unsafe { send_announced(handle, group, root, data, len as usize) };
    }
    if uses_word {
        // SAFETY: the array is apart from the data, and longer.
        unsafe { word.start().copy_to_nonoverlapping(data.start(), len.min(data.len())) };
    }
    handle.with(|engine| turn.end_early(engine, group)).map(|()| len)
}

/// # Safety
/// As for [`broadcast_up_to`].
#[inline(always)]
unsafe fn half<'a>(kind: Kind, root: Rank, data: Region) -> Call<'a> {
    // SAFETY: the caller's promise. A root only reads its output.
    unsafe { Call::new(kind, Region::EMPTY, data, 1) }.rooted(root).half()
}

/// Runs the first half.
#[inline(always)]
fn send_first(
    handle: &mut Handle,
    group: &Group,
    call: &Call<'_>,
    message: &Cell<Message>,
) -> Result<()> {
    if !is_possible(group, call, (handle.rank(), handle.size())) {
        return Err(handle.with(|engine| refuse(engine, group, call))?);
    }
    let waiting = handle.with(|engine| {
        // SAFETY: nothing is borrowed.
        let mut run = unsafe { begin(engine, group, call, &mut Extra::Nothing) };
        // SAFETY: the run ends before this function returns or unwinds, and only this thread advances it.
        unsafe { run.allow_any_length(message) };
        engine.drive(run)
    })?;
    waiting.map_or(Ok(()), |key| handle.finish_schedule(key, None))
}

/// Runs the second half. A member whose buffer is too short takes all `len` bytes even so, since it
/// may have to relay them.
///
/// # Safety
/// As for [`broadcast_up_to`].
#[inline(never)]
unsafe fn send_announced(
    handle: &mut Handle,
    group: &Group,
    root: Rank,
    data: Region,
    len: usize,
) -> Result<usize> {
    if len <= data.len() {
        // SAFETY: the caller's promise.
        let into_data = unsafe { half(Kind::Broadcast, root, data.bytes(0, len)) };
        return run(handle, group, &into_data, Extra::Nothing).map(|()| len);
    }
    let refused = |()| Error::system(format_args!("cannot allocate {len} bytes for a broadcast"));
    let mut whole: Vec<u8> = bytemuck::try_zeroed_vec(len).map_err(refused)?;
    // SAFETY: the vector is left alone until the call has ended.
    let into_whole = unsafe { half(Kind::Broadcast, root, Region::of_mut(whole.as_mut_slice())) };
    run(handle, group, &into_whole, Extra::Nothing)?;
    // SAFETY: the vector is apart from the data, and longer.
    unsafe { whole.as_ptr().copy_to_nonoverlapping(data.start(), data.len()) };
    Ok(len)
}
