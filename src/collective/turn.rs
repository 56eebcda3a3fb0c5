//! Counting a call that this rank does not make, or does not finish.
//!
//! Members know a call by its number in the group. If one of them refused a call without counting
//! it, its next call would meet the others' last. So a front end takes a [`Turn`] before it looks at
//! any argument, and forfeits that on every way out but success. Nothing else skips a call.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use crate::engine::schedule::NUMBERS;
use crate::engine::{Engine, Handle};
use crate::{Error, Group, Result};

/// This rank's place in the order of a group's collectives. A binding takes it before it looks at a
/// call's arguments, and [forfeits](crate::Endpoint::forfeit) it if the call fails.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// The number of the call after this one.
    end: u64,
}

impl Turn {
    /// The turn of the next collective in `group`.
    #[inline(always)]
    pub fn next_in(group: &Group) -> Self {
        // Relaxed, here and below: one thread at a time makes a group's collectives.
        Self { end: group.calls().load(Relaxed) + u64::from(NUMBERS) }
    }

    /// Counts the second half of a call that has turned out to need none.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub(super) fn end_early(self, engine: &mut Engine, group: &Group) {
        // A shrink may have moved the count further on.
        if group.calls().load(Relaxed) < self.end {
            engine.next_call_in(group, 1);
        }
    }

    /// Counts whatever part of the call has not been made. The members that wait for this rank in
    /// that part are told `why`, if that is the loss of a rank, and otherwise get `Invalid`.
    #[cold]
    pub(crate) fn forfeit(self, engine: &mut Engine, group: &Group, why: Option<&Error>) {
        if group.is_of(engine.rank, engine.protocol.size()) {
            (group.calls().load(Relaxed)..self.end).for_each(|_| engine.skip_call_in(group, why));
        }
    }
}

/// Runs `body`, which makes the next call in `group` or prepares it. If `body` fails or panics, the
/// call counts as made.
#[inline(always)]
pub(crate) fn attempt<R>(
    handle: &mut Handle,
    group: &Group,
    body: impl FnOnce(&mut Handle) -> Result<R>,
) -> Result<R> {
    let mut unwinding = Attempt { turn: Turn::next_in(group), handle, group };
    let outcome = body(unwinding.handle);
    if let Err(error) = &outcome {
        unwinding.forfeit(Some(error));
    }
    std::mem::forget(unwinding);
    outcome
}

struct Attempt<'a> {
    turn: Turn,
    handle: &'a mut Handle,
    group: &'a Group,
}

impl Attempt<'_> {
    #[inline(always)]
    fn forfeit(&mut self, why: Option<&Error>) {
        let (turn, group) = (self.turn, self.group);
        // Only a forked child cannot reach the engine, and its calls count for nothing.
        let _ = self.handle.with(|engine| turn.forfeit(engine, group, why));
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.forfeit(None);
    }
}
