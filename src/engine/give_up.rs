//! Ending operations whose callers will not collect them.
//!
//! A receive that is given up frees its buffer and queues its message at once. Finding that message
//! another receive waits until the engine is next used, so that the receives of a whole list which
//! is dropped do not hand their messages down the list one by one.

use std::collections::BTreeSet;

use super::{Engine, OpId, Orphaned};

impl Engine {
    /// The engine, with no trace of what has been given up. Every call starts here.
    #[inline(always)]
    pub fn settled(&mut self) -> &mut Self {
        if self.signals.is_unsettled() {
            self.settle();
        }
        self
    }

    #[cold]
    fn settle(&mut self) {
        for (id, memory) in self.signals.take_orphans() {
            self.go_on_watching(id);
            self.protocol.detach(&mut self.wire, id, memory);
        }
        self.protocol.rematch(&mut self.wire);
        self.flush();
    }

    /// Ends a receive so that it takes no message, if that is possible.
    pub(super) fn put_back(&mut self, id: OpId) -> bool {
        self.go_on_watching(id);
        self.signals.unsettle();
        self.protocol.put_back(&mut self.wire, id)
    }

    /// As if the request for `id` had been dropped, with this `memory`.
    pub fn detach(&mut self, id: OpId, memory: Orphaned) {
        self.go_on_watching(id);
        self.signals.unsettle();
        self.protocol.detach(&mut self.wire, id, memory);
    }

    /// Frees the buffer of `id` now. Whatever cannot be put back is withdrawn.
    #[cold]
    pub fn give_up(&mut self, id: OpId) {
        self.put_back(id);
        self.abandon(&[id], false);
    }

    /// Frees the buffers of a scope's operations now. Receives that have finished keep their messages.
    /// With `spare_matched`, all that will finish anyway go on. A schedule is never one of those.
    #[cold]
    pub fn abandon(&mut self, ids: &[OpId], spare_matched: bool) {
        let schedules: BTreeSet<_> =
            ids.iter().filter(|&&id| self.protocol.is_compound(id)).collect();
        if !schedules.is_empty() {
            self.abandon_schedules(|id| schedules.contains(&id));
            schedules.into_iter().for_each(|&id| self.withdraw(id));
        }
        // There is no flush between them, which could start a send that is about to be withdrawn.
        for &id in ids {
            let is_spared = spare_matched && self.protocol.is_matched(id);
            if !is_spared && (self.protocol.is_finished(id) || !self.put_back(id)) {
                self.withdraw(id);
            }
        }
        self.settle();
    }

    /// Finishes `id` now, whatever its peer does, and forgets it.
    pub(super) fn withdraw(&mut self, id: OpId) {
        if self.protocol.exists(id) {
            self.protocol.withdraw(&mut self.wire, id);
            self.protocol.collect(id, true);
        }
    }

    /// A program that keeps giving up on a remote peer, as with short timeouts, may have nothing
    /// pending at any tick. It must still hear of that peer's death.
    fn go_on_watching(&mut self, id: OpId) {
        if let Some(peer) = self.protocol.awaited_by(id) {
            self.clock.note_probe(peer);
        }
    }
}
