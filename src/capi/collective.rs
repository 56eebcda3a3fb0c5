//! The collectives. Each blocks, unless it is given an `nw_start`.

use std::ffi::c_void;

use super::envelope::{array, region};
use super::group::nw_group;
use super::handle::nw_endpoint;
use super::reduction::{nw_reduction, operation};
use super::request::{Report, nw_request};
use super::result::nw_result::{self, NW_OK};
use crate::buffer::Region;
use crate::collective::{self, Call, Extra, Kind};
use crate::engine::Handle;
use crate::{Error, Group, Rank, Result};

/// The last argument of a collective. If it is null, the call blocks. Otherwise the collective is only
/// started, and its end is reported as that of `nw_start_send` is. It cannot be cancelled.
///
/// Every member of a group starts the same collectives in the same order. Ranks are the group's. An input
/// and an output must not overlap, and blocks lie end to end in rank order. Members that disagree get
/// `NW_ERR_INVALID`. If one has failed or closed, those whose result depends on it get its error.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_start {
    /// If not null, `nw_poll` reports the end under this pointer.
    pub user: *mut c_void,
    /// If not null, it gets the request to wait for.
    pub request: *mut nw_request,
}

/// Ends once every member has begun it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_barrier(
    endpoint: nw_endpoint,
    group: nw_group,
    start: Option<&nw_start>,
) -> nw_result {
    group.enter_collective(endpoint, |handle, group| {
        make(handle, group, &Call::empty(Kind::Barrier, 1), Extra::Nothing, start)
    })
}

/// Copies `len` bytes from `root` to every other member.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_broadcast(
    endpoint: nw_endpoint,
    group: nw_group,
    root: u32,
    data: *mut c_void,
    len: usize,
    start: Option<&nw_start>,
) -> nw_result {
    let extents = [Extent::Block(len); 2];
    Arguments::new(Kind::Broadcast, std::ptr::null(), data)
        .rooted(root)
        .move_blocks(endpoint, group, extents, start)
}

/// Combines the members' `count` items, item by item, into the `output` of `root`. The others' may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_reduce(
    endpoint: nw_endpoint,
    group: nw_group,
    root: u32,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    reduction: Option<&nw_reduction>,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Reduce, input, output).rooted(root).reduce(
        endpoint,
        group,
        (count, reduction),
        start,
    )
}

/// As `nw_reduce`, and every member gets the same bits. Here `input` may be `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_allreduce(
    endpoint: nw_endpoint,
    group: nw_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    reduction: Option<&nw_reduction>,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Allreduce, input, output).reduce(
        endpoint,
        group,
        (count, reduction),
        start,
    )
}

/// Combines inputs of `count` items for each member, and gives each member its own `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_reduce_scatter(
    endpoint: nw_endpoint,
    group: nw_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    reduction: Option<&nw_reduction>,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::ReduceScatter, input, output).reduce(
        endpoint,
        group,
        (count, reduction),
        start,
    )
}

/// Combines the inputs of the members up to this one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_scan(
    endpoint: nw_endpoint,
    group: nw_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    reduction: Option<&nw_reduction>,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Scan, input, output).reduce(endpoint, group, (count, reduction), start)
}

/// Combines the inputs of the members before this one. The first one's `output` is left as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_exclusive_scan(
    endpoint: nw_endpoint,
    group: nw_group,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    reduction: Option<&nw_reduction>,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::ExclusiveScan, input, output).reduce(
        endpoint,
        group,
        (count, reduction),
        start,
    )
}

/// Puts `len` bytes from each member in the `output` of `root`. The others' may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_gather(
    endpoint: nw_endpoint,
    group: nw_group,
    root: u32,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Gather, input, output).rooted(root).move_blocks(
        endpoint,
        group,
        [Extent::Block(len); 2],
        start,
    )
}

/// Gives each member its `len` bytes of the `input` of `root`. The others' may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_scatter(
    endpoint: nw_endpoint,
    group: nw_group,
    root: u32,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Scatter, input, output).rooted(root).move_blocks(
        endpoint,
        group,
        [Extent::Block(len); 2],
        start,
    )
}

/// Puts `len` bytes from each member in every member's `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_allgather_into(
    endpoint: nw_endpoint,
    group: nw_group,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Allgather, input, output).move_blocks(
        endpoint,
        group,
        [Extent::Block(len); 2],
        start,
    )
}

/// Sends each member its `len` bytes of `input`, and puts those from each in `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_alltoall(
    endpoint: nw_endpoint,
    group: nw_group,
    input: *const c_void,
    output: *mut c_void,
    len: usize,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Alltoall, input, output).move_blocks(
        endpoint,
        group,
        [Extent::Block(len); 2],
        start,
    )
}

/// As `nw_gather`, with `lens[n]` bytes from member `n`. Only `root` needs `lens`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_gatherv(
    endpoint: nw_endpoint,
    group: nw_group,
    root: u32,
    input: *const c_void,
    len: usize,
    output: *mut c_void,
    lens: *const usize,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Gatherv, input, output).rooted(root).move_blocks(
        endpoint,
        group,
        [Extent::Block(len), Extent::Each(lens)],
        start,
    )
}

/// As `nw_scatter`, with `lens[n]` bytes for member `n`. Only `root` needs `lens`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_scatterv(
    endpoint: nw_endpoint,
    group: nw_group,
    root: u32,
    input: *const c_void,
    lens: *const usize,
    output: *mut c_void,
    len: usize,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Scatterv, input, output).rooted(root).move_blocks(
        endpoint,
        group,
        [Extent::Each(lens), Extent::Block(len)],
        start,
    )
}

/// As `nw_allgather_into`, with `lens[n]` bytes from member `n`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_allgatherv(
    endpoint: nw_endpoint,
    group: nw_group,
    input: *const c_void,
    len: usize,
    output: *mut c_void,
    lens: *const usize,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Allgatherv, input, output).move_blocks(
        endpoint,
        group,
        [Extent::Block(len), Extent::Each(lens)],
        start,
    )
}

/// As `nw_alltoall`, with `send_lens[n]` bytes for member `n`, and `recv_lens[n]` from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_alltoallv(
    endpoint: nw_endpoint,
    group: nw_group,
    input: *const c_void,
    send_lens: *const usize,
    output: *mut c_void,
    recv_lens: *const usize,
    start: Option<&nw_start>,
) -> nw_result {
    Arguments::new(Kind::Alltoallv, input, output).move_blocks(
        endpoint,
        group,
        [Extent::Each(send_lens), Extent::Each(recv_lens)],
        start,
    )
}

/// How long a buffer's blocks are, in bytes.
#[derive(Clone, Copy)]
enum Extent {
    Block(usize),
    Each(*const usize),
}

impl Extent {
    /// The region of a C caller's buffer of so many `blocks`, and their lengths if those differ.
    #[inline(always)]
    fn of<'a>(self, buffer: *const c_void, blocks: usize) -> Result<(Region, &'a [usize])> {
        let (len, lens) = match self {
            Self::Block(len) => (len.saturating_mul(blocks), &[][..]),
            Self::Each(lens) => {
                // SAFETY: the caller has a length there for each block.
                let lens = unsafe { &*array(lens, blocks, "lens")? };
                (lens.iter().copied().fold(0, usize::saturating_add), lens)
            }
        };
        // SAFETY: the caller leaves the bytes alone until the collective has ended.
        Ok((unsafe { region(buffer, len) }?, lens))
    }
}

/// What a C caller has passed. It vouches for the pointers, until the collective has ended.
#[derive(Clone, Copy)]
struct Arguments {
    kind: Kind,
    root: u32,
    buffers: [*const c_void; 2],
}

impl Arguments {
    fn new(kind: Kind, input: *const c_void, output: *mut c_void) -> Self {
        Self { kind, root: 0, buffers: [input, output] }
    }

    fn rooted(self, root: u32) -> Self {
        Self { root, ..self }
    }

    #[inline(always)]
    fn move_blocks(
        self,
        endpoint: nw_endpoint,
        group: nw_group,
        extents: [Extent; 2],
        start: Option<&nw_start>,
    ) -> nw_result {
        group.enter_collective(endpoint, |handle, group| {
            make(handle, group, &self.call(group, extents, 1)?, Extra::Nothing, start)
        })
    }

    #[inline(always)]
    fn reduce(
        mut self,
        endpoint: nw_endpoint,
        group: nw_group,
        (count, reduction): (usize, Option<&nw_reduction>),
        start: Option<&nw_start>,
    ) -> nw_result {
        group.enter_collective(endpoint, |handle, group| {
            let (operation, item, (items, operator)) = operation(reduction)?;
            let extents = [Extent::Block(count.saturating_mul(item)); 2];
            if self.kind == Kind::Allreduce && self.buffers[0] == self.buffers[1] {
                self.kind = Kind::AllreduceInPlace;
            }
            let call = self.call(group, extents, item)?.of(items, operator);
            make(handle, group, &call, operation, start)
        })
    }

    #[inline(always)]
    fn call<'a>(self, group: &Group, extents: [Extent; 2], item: usize) -> Result<Call<'a>> {
        let blocks = self.kind.blocks(group.members().len(), group.rank().0 == self.root);
        let (input, sent) = extents[0].of(self.buffers[0], blocks[0])?;
        let (output, got) = extents[1].of(self.buffers[1], blocks[1])?;
        let [from, into] =
            [input, output].map(|it| it.start().addr()..it.start().addr() + it.len());
        if from.start.max(into.start) < from.end.min(into.end) {
            return Err(Error::invalid("the input and the output overlap"));
        }
        // SAFETY: the regions are contiguous, and apart.
        Ok(unsafe { Call::new(self.kind, input, output, item) }
            .rooted(Rank(self.root))
            .counted(sent, got))
    }
}

/// Runs a call, or starts it. What `extra` borrows is the C caller's, who keeps it until the end.
#[inline(always)]
pub(super) fn make(
    handle: &mut Handle,
    group: &Group,
    call: &Call<'_>,
    extra: Extra<'_>,
    start: Option<&nw_start>,
) -> Result<nw_result> {
    match start {
        None => collective::run(handle, group, call, extra).map(|()| NW_OK),
        Some(start) => only_start(handle, group, call, extra, start),
    }
}

#[inline(never)]
fn only_start(
    handle: &mut Handle,
    group: &Group,
    call: &Call<'_>,
    extra: Extra<'_>,
    start: &nw_start,
) -> Result<nw_result> {
    // SAFETY: the caller has a request there, unless it is null.
    let report = Report::new(start.user, unsafe { start.request.as_mut() }, None)?;
    let blank = nw_request::new(handle, Default::default());
    handle.with(|engine| {
        // SAFETY: any thread may use C's operations, and its memory stays until the collective has ended.
        let id = unsafe { collective::start(engine, group, call, extra) }?;
        Ok(report.attach(engine, blank.naming(id)))
    })?
}
