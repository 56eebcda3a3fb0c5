//! Making groups. A new group takes a context that its first member has made, so there is nothing to
//! negotiate, and nothing to give back.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Call, Extra, Kind, Turn, run, start};
use crate::buffer::Region;
use crate::engine::schedule::Itemwise;
use crate::engine::{Engine, Handle, OpId, epoch_of};
use crate::envelope::Context;
use crate::{Group, Result};

pub(crate) fn duplicate(handle: &mut Handle, group: &Group) -> Result<Group> {
    found(handle, group, Recipe::Duplicate)
}

pub(crate) fn split(handle: &mut Handle, group: &Group, colour: u64, key: u64) -> Result<Group> {
    found(handle, group, Recipe::Split { colour, key })
}

/// A group whose members and context the caller has agreed on with the other members.
#[cfg(feature = "capi")]
pub(crate) fn of_members(
    handle: &mut Handle,
    context: Context,
    members: Vec<crate::Rank>,
) -> Result<Group> {
    use crate::Error;

    let (me, size, mut sorted) = (handle.rank(), handle.size(), members.clone());
    sorted.sort_unstable();
    if let Some(&rank) = sorted.last().filter(|highest| highest.0 >= size) {
        return Err(Error::RankOutOfRange { rank, size });
    } else if !sorted.is_sorted_by(|a, b| a < b) || !sorted.contains(&me) {
        return Err(Error::invalid("a group's ranks must all differ, and include this one"));
    }
    // A schedule is known by its context, which may have had other members if the caller has erred.
    let group = Group::new(context, members, me);
    handle.with(|engine| {
        engine.schedules().forget_plans();
        engine.remember(&group, None);
    })?;
    Ok(group)
}

fn found(handle: &mut Handle, parent: &Group, recipe: Recipe) -> Result<Group> {
    let mut founding = handle.with(|engine| Founding::new(engine, parent, recipe))??;
    // SAFETY: the call ends before `founding` is used again.
    let (call, extra) = unsafe { founding.words.call() };
    run(handle, parent, &call, extra)?;
    handle.with(|engine| founding.finish(engine))?
}

/// How a group is made from its parent.
pub(crate) enum Recipe {
    Duplicate,
    Split { colour: u64, key: u64 },
}

/// A group that is being made, by one collective of its parent.
pub(crate) struct Founding {
    parent: Group,
    /// The parent's, as the making began.
    epoch: u64,
    words: Words,
    _making: Arc<()>,
}

/// What the members tell each other. It is on the heap, so it does not move with its founding.
enum Words {
    Context(Vec<u64>),
    /// This member's colour, key and context, and then those of all.
    Parts(Vec<[u64; 3]>, Vec<[u64; 3]>),
}

impl Founding {
    pub fn new(engine: &mut Engine, parent: &Group, recipe: Recipe) -> Result<Self> {
        let (_making, context) = (engine.begin_group(), engine.found_context());
        let context =
            context.inspect_err(|_| Turn::next_in(parent).forfeit(engine, parent, None))?;
        let size = parent.members().len();
        let words = match recipe {
            Recipe::Duplicate => Words::Context(vec![context.0]),
            Recipe::Split { colour, key } => {
                Words::Parts(vec![[colour, key, context.0]], vec![[0; 3]; size])
            }
        };
        Ok(Self { parent: parent.clone(), epoch: epoch_in(parent), words, _making })
    }

    /// Starts the collective.
    ///
    /// # Safety
    /// `self` lasts, and is only moved, until the operation has ended.
    pub unsafe fn start(&mut self, engine: &mut Engine) -> Result<OpId> {
        // SAFETY: the caller's promise.
        let (call, extra) = unsafe { self.words.call() };
        // SAFETY: `extra` is of an owned kind, and borrows nothing.
        unsafe { start(engine, &self.parent, &call, extra) }
    }

    /// Makes the group that the collective has agreed on, and tells the engine of it.
    pub fn finish(self, engine: &mut Engine) -> Result<Group> {
        let (parent, me) = (&self.parent, engine.rank);
        let group = match &self.words {
            Words::Context(context) => parent.in_context(Context(context[0])),
            Words::Parts(own, all) => {
                let mut part: Vec<_> =
                    all.iter().zip(parent.members()).filter(|(it, _)| it[0] == own[0][0]).collect();
                part.sort_by_key(|(it, _)| it[1]);
                let members = part.iter().map(|&(_, &member)| member).collect();
                Group::new(Context(part[0].0[2]), members, me)
            }
        };
        engine.remember(&group, Some(parent));
        if epoch_in(parent) != self.epoch {
            engine.drop_leftovers_of_late(&group, parent);
        }
        Ok(group)
    }
}

fn epoch_in(group: &Group) -> u64 {
    // Relaxed: the caller has the engine.
    epoch_of(group.calls().load(Relaxed))
}

impl Words {
    /// # Safety
    /// `self` lasts, and is only moved, until the call has ended.
    unsafe fn call(&mut self) -> (Call<'static>, Extra<'static>) {
        let (kind, input, output, item, extra): (_, &[u8], &mut [u8], _, _) = match self {
            Self::Context(context) => {
                let first = Extra::OwnedOperation(Box::new(Itemwise::new(|first: u64, _| first)));
                (Kind::AllreduceInPlace, &[], cast_slice_mut(context), size_of::<u64>(), first)
            }
            Self::Parts(own, all) => {
                let item = size_of_val(&own[0]);
                (Kind::Allgather, cast_slice(own), cast_slice_mut(all), item, Extra::Nothing)
            }
        };
        // SAFETY: the caller's promise. One is exclusive, so they do not overlap.
        (unsafe { Call::new(kind, Region::of(input), Region::of_mut(output), item) }, extra)
    }
}
