//! The first short receives of a scope, which are only noted, not posted.
//!
//! Nothing can tell the difference until the engine next runs, and in a typical exchange that is at
//! the end of the scope. By then their messages are usually next in their rings, and are taken
//! straight from there. Anything else that the scope does posts them first, in order.
#![forbid(unsafe_code)]

use super::Endpoint;
use crate::buffer::Region;
use crate::envelope::Pattern;
use crate::protocol::{ONE_FRAME, OpId, Selector, Target};
use crate::{Error, Rank, Result, Ticket};

const MOST: usize = 256;

#[derive(Default)]
pub(super) struct Deferred {
    receives: Vec<Receive>,
    /// The operation that each has become.
    posted: Vec<OpId>,
    /// Set once the scope has used the engine.
    closed: bool,
}

struct Receive {
    pattern: Pattern,
    shown: Rank,
    buffer: Region,
}

impl Receive {
    #[inline(always)]
    fn selector(&self) -> Selector<'static> {
        Selector { pattern: self.pattern, shown: self.shown, group: None }
    }
}

impl Deferred {
    /// Forgets the scope's receives, which cancels any that were never posted.
    #[inline]
    pub fn reset(&mut self) {
        self.receives.clear();
        self.posted.clear();
        self.closed = false;
    }
}

impl Endpoint {
    /// Notes a receive if it qualifies, and returns a name that [`undefer`](Self::undefer) knows.
    #[inline(always)]
    pub(super) fn defer(&mut self, selector: &Selector<'_>, buffer: Region) -> Option<OpId> {
        // Only a message in one frame can be taken straight from a ring.
        let from = selector.pattern.source.filter(|_| buffer.len() <= ONE_FRAME)?;
        let (engine, deferred) = (self.handle.sole(self.origin)?, &mut self.deferred);
        let nth = deferred.receives.len();
        let expectable = engine.wire.shm.reaches(from) && engine.protocol.is_idle();
        if deferred.closed || nth == MOST || !expectable {
            return None;
        }
        deferred.receives.push(Receive {
            pattern: selector.pattern,
            shown: selector.shown,
            buffer,
        });
        Some(OpId::placeholder(nth))
    }

    /// Posts the noted receives, and notes no more in this scope.
    #[inline]
    pub(super) fn post_deferred(&mut self) -> Result<()> {
        self.deferred.closed = true;
        if self.deferred.receives.is_empty() { Ok(()) } else { self.post_deferred_from(0) }
    }

    /// Posts the noted receives, and gives the ticket by which the engine knows `ticket`.
    pub(super) fn undefer(&mut self, mut ticket: Ticket) -> Result<Ticket> {
        if !ticket.scoped {
            return Err(Error::invalid("this operation was not started by a scope"));
        }
        self.post_deferred()?;
        if let Some(&id) = ticket.id.place_held().and_then(|nth| self.deferred.posted.get(nth)) {
            ticket.id = id;
        }
        Ok(ticket)
    }

    /// Receives those whose messages come next, and posts the rest.
    pub(super) fn complete_deferred(&mut self) -> Result<()> {
        let receives = &self.deferred.receives;
        let Some(engine) = self.handle.sole(self.origin).filter(|_| !receives.is_empty()) else {
            return self.post_deferred();
        };
        let done = engine.receive_run(receives.iter().map(|it| (it.selector(), &it.buffer)));
        self.post_deferred_from(done)
    }

    #[inline(never)]
    fn post_deferred_from(&mut self, first: usize) -> Result<()> {
        let Self { handle, origin, deferred, scoped, .. } = self;
        let engine = handle.sole(*origin).ok_or(Error::Forked)?;
        for receive in &deferred.receives[first..] {
            let id = engine.receive(&receive.selector(), receive.buffer, Target::Buffer);
            deferred.posted.push(id);
            scoped.push(id);
        }
        deferred.receives.clear();
        Ok(())
    }
}
