//! The collectives. Each call becomes a schedule of sends, receives and reductions, which the engine
//! advances. The algorithms only write schedules, and every member chooses the same one.

mod alltoall;
mod broadcast;
mod call;
mod cube;
mod gather;
mod group;
mod items;
mod kinds;
mod messages;
mod operation;
mod plan;
mod reduce;
mod scan;
mod sparse;
#[cfg(test)]
mod tests;
mod turn;
#[cfg(feature = "capi")]
mod up_to;

use std::mem::{ManuallyDrop, transmute};
use std::ptr::NonNull;

pub(crate) use call::Call;
#[cfg(feature = "capi")]
pub(crate) use group::of_members;
pub(crate) use group::{Founding, Recipe, duplicate, split};
pub use items::{ItemType, Operator};
pub(crate) use kinds::{Kind, with_kinds};
pub(crate) use messages::{exchange_messages, room};
pub use operation::Operation;
pub(crate) use operation::mean;
pub(crate) use sparse::offers;
pub use turn::Turn;
pub(crate) use turn::attempt;
#[cfg(feature = "capi")]
pub(crate) use up_to::broadcast_up_to;

use crate::engine::schedule::{Combine, Face, Offers, Outside, Run, Schedule};
use crate::engine::{Engine, Handle, OpId};
use crate::envelope::Context;
use crate::{Error, Group, Rank, Result};

/// Why a rank's arguments do not fit. It takes part all the same, to tell the others.
pub(crate) type Refusal = Option<Box<Error>>;

/// What a call needs besides its buffers.
#[derive(Default)]
pub(crate) enum Extra<'a> {
    #[default]
    Nothing,
    /// The call has no data, and tells the others so.
    Refusal(Box<Error>),
    /// An operation that only the calling thread uses, unless the caller of [`start`] vouches for more.
    Operation(&'a dyn Combine),
    /// An operation that any thread may use, as a call that is only started needs it.
    OwnedOperation(Box<dyn Combine + Send + 'a>),
    /// The messages of a sparse exchange.
    Offers(Box<Offers<'a>>, Refusal),
    /// The messages of a halo exchange, the outgoing ones first.
    #[cfg_attr(not(feature = "ndarray"), expect(dead_code))]
    Faces(&'a [Face], Refusal),
}

/// Makes `call`, and returns once this rank's part in it is over.
#[inline(always)]
pub(crate) fn run(
    handle: &mut Handle,
    group: &Group,
    call: &Call<'_>,
    extra: Extra<'_>,
) -> Result<()> {
    run_combining(handle, group, call, extra, None)
}

/// As [`run`]. A reduction whose `extra` is nothing needs `outside`, which is then its operation.
#[inline(always)]
pub(crate) fn run_combining(
    handle: &mut Handle,
    group: &Group,
    call: &Call<'_>,
    extra: Extra<'_>,
    outside: Option<&mut Outside<'_>>,
) -> Result<()> {
    if !is_possible(group, call, (handle.rank(), handle.size())) {
        return Err(handle.with(|engine| refuse(engine, group, call))?);
    }
    let mut extra = ManuallyDrop::new(extra);
    // SAFETY: the run ends before this returns or unwinds, and only this thread advances it.
    match handle.with(|engine| unsafe { begin_and_drive(engine, group, call, &mut extra) }) {
        Ok(None) => Ok(()),
        Ok(Some(key)) => handle.finish_schedule(key, outside),
        Err(error) => {
            drop(ManuallyDrop::into_inner(extra));
            Err(error)
        }
    }
}

/// # Safety
/// As for [`begin`].
#[inline(never)]
unsafe fn begin_and_drive(
    engine: &mut Engine,
    group: &Group,
    call: &Call<'_>,
    extra: &mut Extra<'_>,
) -> Option<usize> {
    // SAFETY: the caller's promise.
    let run = unsafe { begin(engine, group, call, extra) };
    engine.drive(run)
}

/// Starts `call`, and gives its operation.
///
/// # Safety
/// Any thread may use what `extra` holds, and what it borrows lasts as long as the operation.
pub(crate) unsafe fn start(
    engine: &mut Engine,
    group: &Group,
    call: &Call<'_>,
    mut extra: Extra<'_>,
) -> Result<OpId> {
    if !is_possible(group, call, (engine.rank, engine.protocol.size())) {
        return Err(refuse(engine, group, call));
    }
    // SAFETY: the caller's promise.
    let run = unsafe { begin(engine, group, call, &mut extra) };
    Ok(engine.start_schedule(run, group))
}

/// Whether this rank of a job of this size can even take part.
#[inline(always)]
fn is_possible(group: &Group, call: &Call<'_>, (rank, size): (Rank, u32)) -> bool {
    group.is_of(rank, size) && call.root.0 < group.size()
}

#[cold]
fn refuse(engine: &mut Engine, group: &Group, call: &Call<'_>) -> Error {
    if !group.is_of(engine.rank, engine.protocol.size()) {
        return Error::foreign_group();
    }
    Turn::next_in(group).forfeit(engine, group, None);
    Error::RankOutOfRange { rank: call.root, size: group.size() }
}

/// # Safety
/// What `extra` borrows lasts until the run ends, and may be used by each thread that advances it.
#[inline(always)]
unsafe fn begin(
    engine: &mut Engine,
    group: &Group,
    call: &Call<'_>,
    extra: &mut Extra<'_>,
) -> Box<Run> {
    let number = engine.next_call_in(group, call.numbers());
    let (mut run, mut refusal) = (engine.schedules().spare(), None);
    let fits = |schedule: &Schedule| call.is_planned_in(schedule, group.context());
    if !fits(&run.schedule) && !engine.schedules().plans.exchange(&mut run.schedule, fits) {
        let (place, topology) =
            ((group.members(), group.rank()), group.topology(&engine.schedules().nodes));
        refusal = call.plan(&mut run.schedule, group.context(), place, topology);
    }
    // SAFETY: the caller's promise.
    unsafe { load(&mut run, number, (call, refusal), extra) };
    run
}

/// Gives a run whose schedule is written all else that it needs, and leaves nothing in `extra` to drop.
///
/// # Safety
/// As for [`begin`].
#[inline(always)]
unsafe fn load(
    run: &mut Run,
    number: (Context, u64),
    (call, mut refusal): (&Call<'_>, Refusal),
    extra: &mut Extra<'_>,
) {
    let mut operation = None;
    match *extra {
        Extra::Nothing => {}
        Extra::Operation(it) => {
            // SAFETY: only the lifetime changes, for which the caller has vouched.
            operation = Some(unsafe { transmute::<&dyn Combine, NonNull<dyn Combine>>(it) });
        }
        _ => {
            // SAFETY: as above.
            let extra = unsafe { transmute::<Extra<'_>, Extra<'static>>(std::mem::take(extra)) };
            refusal = refusal.or(hand_over(run, extra));
            operation = run.kept.as_deref().map(|it| NonNull::from(it as &dyn Combine));
        }
    }
    // SAFETY: a call's regions are as this needs them, and the caller has vouched for the operation.
    unsafe { run.begin(number, call.buffers(), (operation, call.meaning)) };
    if let Some(error) = refusal {
        run.fail(*error);
    }
}

fn hand_over(run: &mut Run, extra: Extra<'static>) -> Refusal {
    match extra {
        Extra::Nothing | Extra::Operation(_) => None,
        Extra::Refusal(error) => Some(error),
        Extra::OwnedOperation(operation) => {
            run.kept = Some(operation);
            None
        }
        Extra::Offers(offers, refusal) => {
            run.offers = Some(offers);
            refusal
        }
        Extra::Faces(faces, refusal) => {
            faces.clone_into(&mut run.faces);
            refusal
        }
    }
}
