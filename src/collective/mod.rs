//! The collectives, each in a logarithmic number of steps, in a context of the group's own.

mod steps;

use bytemuck::Pod;

use crate::engine::Handle;
use crate::{Group, Rank, Result};
use steps::{Kind, Steps};

/// Vectors of up to this many bytes are reduced with no allocation.
const ON_STACK: usize = 256;

pub(crate) fn barrier(handle: &mut Handle, group: &Group) -> Result<()> {
    let mut steps = Steps::new(handle, group, Kind::Barrier)?;
    let (rank, size) = (group.rank().0, group.size());
    for distance in doublings(size) {
        steps.exchange::<u8>(
            (wrap(rank + distance, size), &[]),
            (wrap(rank + size - distance, size), &mut []),
        );
    }
    steps.outcome()
}

pub(crate) fn broadcast(
    handle: &mut Handle,
    group: &Group,
    root: Rank,
    data: &mut [u8],
) -> Result<()> {
    group.at(root).resolve(handle.size())?;
    let mut steps = Steps::new(handle, group, Kind::Broadcast)?;
    let size = group.size();
    let place = wrap(group.rank().0 + size - root.0, size);
    for distance in doublings(size) {
        if place < distance && place + distance < size {
            steps.send(wrap(place + distance + root.0, size), data);
        } else if (distance..2 * distance).contains(&place) {
            steps.recv(wrap(place - distance + root.0, size), data);
        }
    }
    steps.outcome()
}

pub(crate) fn allreduce<T: Pod>(
    handle: &mut Handle,
    group: &Group,
    data: &mut [T],
    combine: impl Fn(T, T) -> T,
) -> Result<()> {
    let mut steps = Steps::new(handle, group, Kind::Allreduce)?;
    let (rank, size) = (group.rank().0, group.size());
    // The first ranks pair up, until a power of two are left.
    let core = 1 << size.ilog2();
    let pairs = size - core;
    let paired = rank < 2 * pairs;
    if paired && rank % 2 == 0 {
        steps.send(rank + 1, data);
        steps.recv(rank + 1, data);
        return steps.outcome();
    }
    let (mut stack, mut heap) = ([0u128; ON_STACK / 16], Vec::new());
    let theirs = bytemuck::cast_slice_mut::<_, u8>(&mut stack).get_mut(..size_of_val(data));
    let theirs =
        theirs.and_then(|bytes| bytemuck::try_cast_slice_mut(bytes).ok()).unwrap_or_else(|| {
            heap = bytemuck::zeroed_vec(data.len());
            &mut heap[..]
        });
    let absorb = |steps: &Steps<'_>, data: &mut [T], theirs: &[T], partner: u32| match data
        .iter_mut()
        .zip(theirs)
    {
        _ if steps.has_failed() => {}
        pairs if partner < rank => pairs.for_each(|(own, &other)| *own = combine(other, *own)),
        pairs => pairs.for_each(|(own, &other)| *own = combine(*own, other)),
    };
    if paired {
        steps.recv(rank - 1, theirs);
        absorb(&steps, data, theirs, rank - 1);
    }
    let place = if paired { rank / 2 } else { rank - pairs };
    for partner in doublings(core).map(|distance| place ^ distance) {
        let partner = if partner < pairs { 2 * partner + 1 } else { partner + pairs };
        steps.exchange((partner, data), (partner, theirs));
        absorb(&steps, data, theirs, partner);
    }
    if paired {
        steps.send(rank - 1, data);
    }
    steps.outcome()
}

pub(crate) fn allgather<T: Pod>(handle: &mut Handle, group: &Group, data: &[T]) -> Result<Vec<T>> {
    let mut steps = Steps::new(handle, group, Kind::Allgather)?;
    let (rank, size) = (group.rank().0, group.size());
    let items = |ranks: u32| ranks as usize * data.len();
    // Until the end, this rank's part comes first and those of the following ranks after it.
    let mut all = data.repeat(size as usize);
    for distance in doublings(size) {
        let count = items(distance.min(size - distance));
        let (known, unknown) = all.split_at_mut(items(distance));
        let (to, from) = (wrap(rank + size - distance, size), wrap(rank + distance, size));
        steps.exchange((to, &known[..count]), (from, &mut unknown[..count]));
    }
    all.rotate_right(items(rank));
    steps.outcome().map(|()| all)
}

/// 1, 2, 4 and so on, below `size`.
fn doublings(size: u32) -> impl Iterator<Item = u32> {
    (0..u32::BITS).map(|step| 1 << step).take_while(move |&distance| distance < size)
}

/// `rank % size` for a rank below twice the size, without the division.
fn wrap(rank: u32, size: u32) -> u32 {
    rank.checked_sub(size).unwrap_or(rank)
}
