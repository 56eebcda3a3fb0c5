//! Making groups. A new group takes a context that its first member has made, so there is nothing to
//! negotiate, and nothing to give back.

use bytemuck::Pod;

use super::shrink::Proposal;
use super::{Call, Extra, Kind, run};
use crate::buffer::Region;
use crate::engine::Handle;
use crate::engine::schedule::Itemwise;
use crate::envelope::Context;
use crate::{Error, Group, Result};

pub(crate) fn duplicate(handle: &mut Handle, group: &Group) -> Result<Group> {
    found(handle, |handle, own| {
        let mut context = [own.0];
        let first = Itemwise::new(|first: u64, _| first);
        call(handle, group, Kind::AllreduceInPlace, (&[], &mut context), Extra::Operation(&first))?;
        Ok(group.in_context(Context(context[0])))
    })
}

pub(crate) fn split(handle: &mut Handle, group: &Group, colour: u64, key: u64) -> Result<Group> {
    found(handle, |handle, Context(context)| {
        let mut all = vec![[0; 3]; group.members().len()];
        call(
            handle,
            group,
            Kind::Allgather,
            (&[[colour, key, context]], &mut all),
            Extra::Nothing,
        )?;
        let mut part: Vec<_> =
            all.iter().zip(group.members()).filter(|(it, _)| it[0] == colour).collect();
        part.sort_by_key(|(it, _)| it[1]);
        let context = Context(part[0].0[2]);
        Ok(Group::new(
            context,
            part.into_iter().map(|(_, &member)| member).collect(),
            handle.rank(),
        ))
    })
}

pub(crate) fn shrink(handle: &mut Handle, group: &Group) -> Result<Group> {
    found(handle, |handle, context| {
        let mut proposal = Proposal::new(context, group.rank().index(), group.members().len());
        let adopt = Itemwise::new(Proposal::adopt);
        call(handle, group, Kind::Shrink, (&[], &mut proposal.0), Extra::Operation(&adopt))?;
        let members: Vec<_> = proposal.survivors().map(|rank| group.members()[rank]).collect();
        if !members.contains(&handle.rank()) {
            return Err(Error::system(
                "the other members have lost touch with this rank, and left it out",
            ));
        }
        Ok(Group::new(proposal.context(), members, handle.rank()))
    })
}

/// A group whose members and context the caller has agreed on with the other members.
#[cfg(feature = "capi")]
pub(crate) fn of_members(
    handle: &mut Handle,
    context: Context,
    members: Vec<crate::Rank>,
) -> Result<Group> {
    let (me, size, mut sorted) = (handle.rank(), handle.size(), members.clone());
    sorted.sort_unstable();
    if let Some(&rank) = sorted.last().filter(|highest| highest.0 >= size) {
        return Err(Error::RankOutOfRange { rank, size });
    } else if !sorted.is_sorted_by(|a, b| a < b) || !sorted.contains(&me) {
        return Err(Error::invalid("a group's ranks must all differ, and include this one"));
    }
    // A schedule is known by its context, which may have had other members if the caller has erred.
    handle.with(|engine| engine.schedules().forget_plans())?;
    Ok(Group::new(context, members, me))
}

/// Has `make` agree on a group, with a new context to propose, and tells the engine of it.
fn found(
    handle: &mut Handle,
    make: impl FnOnce(&mut Handle, Context) -> Result<Group>,
) -> Result<Group> {
    let (_making, context) =
        handle.with(|engine| (engine.begin_group(), engine.found_context()))?;
    let group = make(handle, context?)?;
    handle.with(|engine| engine.remember(&group))?;
    Ok(group)
}

fn call<T: Pod>(
    handle: &mut Handle,
    group: &Group,
    kind: Kind,
    (input, output): (&[T], &mut [T]),
    extra: Extra<'_>,
) -> Result<()> {
    // SAFETY: both are borrowed until this returns, and the call ends before that.
    let call =
        unsafe { Call::new(kind, Region::of(input), Region::of_mut(output), size_of::<T>()) };
    run(handle, group, &call, extra)
}
