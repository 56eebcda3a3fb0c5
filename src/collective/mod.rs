//! The collectives. Each call becomes a schedule of sends, receives and reductions, which the engine
//! advances. The algorithms only write schedules, and every member chooses the same one.

mod alltoall;
mod broadcast;
mod call;
mod cube;
mod gather;
mod group;
mod plan;
mod reduce;
mod scan;
mod shrink;
mod sparse;
#[cfg(test)]
mod tests;

use std::mem::transmute;
use std::ptr::NonNull;

pub(crate) use call::{Call, Kind};
pub(crate) use group::{duplicate, shrink, split};
pub(crate) use sparse::offers;

use crate::engine::schedule::{Combine, Face, Offers, Run};
use crate::engine::{Engine, Handle, OpId};
use crate::envelope::Context;
use crate::{Error, Group, Result};

/// What a call needs besides its buffers.
pub(crate) enum Extra<'a> {
    Nothing,
    /// An operation that only the calling thread uses.
    Operation(&'a dyn Combine),
    /// An operation for a call that is only started.
    OwnedOperation(Box<dyn Combine + Send + 'a>),
    /// The messages of a sparse exchange, and whether all had a receiver.
    Offers(Offers<'a>, Result<()>),
    /// The messages of a halo exchange, the outgoing ones first, and whether the array fits.
    #[cfg_attr(not(feature = "ndarray"), expect(dead_code))]
    Faces(&'a [Face], Result<()>),
}

/// Makes `call`, and returns once this rank's part in it is over.
#[inline(always)]
pub(crate) fn run(
    handle: &mut Handle,
    group: &Group,
    call: &Call<'_>,
    extra: Extra<'_>,
) -> Result<()> {
    check(handle, group, call)?;
    // SAFETY: the run ends before this returns or unwinds, and only this thread advances it.
    handle.run_schedule(|engine| unsafe { begin(engine, group, call, extra) })
}

/// Starts `call`, and gives its operation to `report` before any other thread can finish it.
///
/// # Safety
/// `extra` holds no [`Extra::Operation`], and what it borrows lasts as long as the operation.
pub(crate) unsafe fn start<R>(
    handle: &mut Handle,
    group: &Group,
    call: &Call<'_>,
    extra: Extra<'_>,
    report: impl FnOnce(&mut Engine, OpId) -> R,
) -> Result<R> {
    check(handle, group, call)?;
    handle.with(|engine| {
        // SAFETY: the caller's promise.
        let run = unsafe { begin(engine, group, call, extra) };
        let id = engine.start_schedule(run, group);
        report(engine, id)
    })
}

/// Refuses a call in which this rank cannot even take part.
#[inline(always)]
fn check(handle: &Handle, group: &Group, call: &Call<'_>) -> Result<()> {
    if !group.is_of(handle.rank(), handle.size()) {
        return Err(Error::invalid("this group belongs to another endpoint"));
    } else if call.root.0 >= group.size() {
        return Err(Error::RankOutOfRange { rank: call.root, size: group.size() });
    }
    Ok(())
}

/// # Safety
/// What `extra` borrows lasts until the run ends, and may be used by each thread that advances it.
#[inline(always)]
unsafe fn begin(engine: &mut Engine, group: &Group, call: &Call<'_>, extra: Extra<'_>) -> Box<Run> {
    let number = engine.next_call_in(group, call.kind == Kind::Shrink);
    let mut run = engine.schedules().spare();
    let mut checked = Ok(());
    // A solver makes the same call again and again.
    if !call.is_planned_in(&run.schedule, group.context()) {
        let topology = group.topology(&engine.schedules().nodes);
        checked = call.plan(
            &mut run.schedule,
            group.context(),
            (group.members(), group.rank()),
            topology,
        );
    }
    // SAFETY: the caller's promise.
    unsafe { load(&mut run, number, (call, checked), extra) };
    run
}

/// Gives a run whose schedule is written all else that it needs.
///
/// # Safety
/// As for [`begin`].
#[inline(always)]
unsafe fn load(
    run: &mut Run,
    number: (Context, u64),
    (call, mut checked): (&Call<'_>, Result<()>),
    extra: Extra<'_>,
) {
    let operation = match extra {
        Extra::Nothing => None,
        Extra::Operation(it) => {
            // SAFETY: only the lifetime changes, for which the caller has vouched.
            Some(unsafe { transmute::<&dyn Combine, NonNull<dyn Combine>>(it) })
        }
        Extra::OwnedOperation(it) => {
            // SAFETY: as above.
            let it =
                unsafe { transmute::<Box<dyn Combine + Send + '_>, Box<dyn Combine + Send>>(it) };
            Some(NonNull::from(&**run.kept.insert(it) as &dyn Combine))
        }
        Extra::Faces(faces, fits) => {
            checked = checked.and(fits);
            faces.clone_into(&mut run.faces);
            None
        }
        Extra::Offers(offers, addressed) => {
            checked = checked.and(addressed);
            // SAFETY: as above.
            run.offers = Some(unsafe { transmute::<Offers<'_>, Offers<'static>>(offers) });
            None
        }
    };
    // SAFETY: a call's regions are as this needs them, and the caller has vouched for the operation.
    unsafe { run.begin(number, call.buffers(), operation) };
    checked.unwrap_or_else(|error| run.fail(error));
}
