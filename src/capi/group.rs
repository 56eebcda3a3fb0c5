//! Groups. The engine keeps each under a name that is not used again, until it is freed or closed.

use super::envelope::array;
use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_ERR_HANDLE, NW_OK};
use super::result::{explain, required};
use crate::engine::Handle;
use crate::envelope::Context;
use crate::{Group, Rank, Result, collective};

/// A handle to some of the job's ranks, numbered from zero, among which collectives run. Every handle
/// to its endpoint may use it. All zeros is the null handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_group {
    endpoint: u64,
    id: u64,
}

/// Gives the group of all ranks. Like every group, it lasts until `nw_free_group` or the last close.
#[unsafe(no_mangle)]
pub extern "C" fn nw_world(endpoint: nw_endpoint, group: Option<&mut nw_group>) -> nw_result {
    endpoint.enter(|handle| give(handle, group, |handle| handle.with(|engine| engine.world())))
}

/// Gives the group of the ranks that share memory with this one, in the job's order.
#[unsafe(no_mangle)]
pub extern "C" fn nw_node(endpoint: nw_endpoint, group: Option<&mut nw_group>) -> nw_result {
    endpoint.enter(|handle| give(handle, group, |handle| handle.with(|engine| engine.node())))
}

/// Gives a group of the same ranks, whose collectives are apart from those of `of`. It is a collective.
#[unsafe(no_mangle)]
pub extern "C" fn nw_duplicate(
    endpoint: nw_endpoint,
    of: nw_group,
    group: Option<&mut nw_group>,
) -> nw_result {
    of.enter_collective(endpoint, |handle, of| {
        give(handle, group, |handle| collective::duplicate(handle, of))
    })
}

/// Gives the members of `of` with the same `colour`, in the order of their keys. It is a collective.
#[unsafe(no_mangle)]
pub extern "C" fn nw_split(
    endpoint: nw_endpoint,
    of: nw_group,
    colour: u64,
    key: u64,
    group: Option<&mut nw_group>,
) -> nw_result {
    of.enter_collective(endpoint, |handle, of| {
        give(handle, group, |handle| collective::split(handle, of, colour, key))
    })
}

/// Gives the members of `of` that have neither failed nor closed. Every survivor must call it, and all
/// get the same group. A rank that dies meanwhile may still be in that.
#[unsafe(no_mangle)]
pub extern "C" fn nw_shrink(
    endpoint: nw_endpoint,
    of: nw_group,
    group: Option<&mut nw_group>,
) -> nw_result {
    of.enter(endpoint, |handle, of| give(handle, group, |handle| handle.shrink(of)))
}

/// Ends the collectives of `group` and of the groups made from it, on every member, until `nw_shrink` of
/// `group` returns. For the world's group that includes the sends and receives of context 0. They get the
/// error of a member that has failed or closed, or else `NW_ERR_REVOKED`. It is no collective, and does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn nw_revoke(endpoint: nw_endpoint, group: nw_group) -> nw_result {
    group.enter(endpoint, |handle, group| {
        handle.with(|engine| engine.revoke(group))?.map(|()| NW_OK)
    })
}

/// For a runtime that has groups of its own: gives the group of the job's `count` `ranks`, in that
/// order, with no communication. Each member makes it in its own time, with the same arguments.
/// `context` and the low 22 bits of `generation` name it, and a rank must not use a name twice.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_make_group(
    endpoint: nw_endpoint,
    context: u32,
    generation: u32,
    ranks: *const u32,
    count: usize,
    group: Option<&mut nw_group>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller has `count` ranks there.
        let members = unsafe { &*array(ranks, count, "ranks")? }.iter().copied().map(Rank);
        let context = Context::of_named_group(context, generation);
        give(handle, group, |handle| collective::of_members(handle, context, members.collect()))
    })
}

/// Gives this process's rank in `group`, and the group's size. Either pointer may be null.
#[unsafe(no_mangle)]
pub extern "C" fn nw_group_place(
    endpoint: nw_endpoint,
    group: nw_group,
    rank: Option<&mut u32>,
    size: Option<&mut u32>,
) -> nw_result {
    group.enter(endpoint, |_, group| {
        rank.into_iter().for_each(|rank| *rank = group.rank().0);
        size.into_iter().for_each(|size| *size = group.size());
        Ok(NW_OK)
    })
}

/// Gives the job's ranks of up to `capacity` members, in the group's order. Sends and receives use those.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_members(
    endpoint: nw_endpoint,
    group: nw_group,
    ranks: *mut u32,
    capacity: usize,
) -> nw_result {
    group.enter(endpoint, |_, group| {
        let ranks = array(ranks, capacity, "ranks")?.cast::<u32>();
        for (nth, member) in group.members().iter().take(capacity).enumerate() {
            // SAFETY: the caller has room for `capacity` there.
            unsafe { ranks.add(nth).write(member.0) };
        }
        Ok(NW_OK)
    })
}

/// Makes the handle stale. No call may be using it, but collectives that were started go on.
#[unsafe(no_mangle)]
pub extern "C" fn nw_free_group(endpoint: nw_endpoint, group: nw_group) -> nw_result {
    endpoint.enter(|handle| {
        let is_ours = group.endpoint == handle.number();
        let freed = is_ours && handle.with(|engine| engine.schedules().named.remove(group.id))?;
        Ok(if freed { NW_OK } else { refuse() })
    })
}

impl nw_group {
    /// Runs the body of a call on this group.
    #[inline(always)]
    pub(super) fn enter(
        self,
        endpoint: nw_endpoint,
        body: impl FnOnce(&mut Handle, &Group) -> Result<nw_result>,
    ) -> nw_result {
        endpoint.enter(|handle| {
            let group = handle.with(|engine| engine.schedules().named.get(self.id))?;
            match group.filter(|_| self.endpoint == handle.number()) {
                // SAFETY: the group stays where it is until it is freed, which C does not do meanwhile.
                Some(group) => body(handle, unsafe { &*group }),
                None => Ok(refuse()),
            }
        })
    }

    /// As [`enter`](Self::enter), for a collective, which counts even if its arguments are refused.
    #[inline(always)]
    pub(super) fn enter_collective(
        self,
        endpoint: nw_endpoint,
        body: impl FnOnce(&mut Handle, &Group) -> Result<nw_result>,
    ) -> nw_result {
        self.enter(endpoint, |handle, group| {
            collective::attempt(handle, group, |handle| body(handle, group))
        })
    }
}

fn give(
    handle: &mut Handle,
    out: Option<&mut nw_group>,
    make: impl FnOnce(&mut Handle) -> Result<Group>,
) -> Result<nw_result> {
    let (out, group) = (required(out, "group")?, make(handle)?);
    let id = handle.with(|engine| engine.schedules().named.insert(group))?;
    *out = nw_group { endpoint: handle.number(), id };
    Ok(NW_OK)
}

#[cold]
fn refuse() -> nw_result {
    explain(NW_ERR_HANDLE, "the group is null, has been freed, or is another endpoint's")
}
