//! Running callbacks from the completion queue: one at a time, and with the engine released, so
//! that they may use it.

use slab::Slab;

use super::{Completion, Engine, Handle, Listener, OpId, Target};
use crate::Result;
use crate::group::Selector;
use crate::protocol::is_oversized;

pub(crate) type Callback = Box<dyn FnMut(&mut Handle, Completion) + Send>;

#[derive(Default)]
pub(super) struct Callbacks {
    /// By the word of each one's operation. A callback is absent while it runs.
    table: Slab<Option<Callback>>,
    running: bool,
    /// Once the rank is closing, callbacks are only kept for the buffers that they own.
    pub disabled: bool,
}

impl Callbacks {
    pub fn is_running(&self) -> bool {
        self.running
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }
}

impl Engine {
    /// Has `callback` run once `id` has finished.
    pub fn call_when_finished(&mut self, id: OpId, callback: Callback) {
        let word = self.callbacks.table.insert(Some(callback));
        self.protocol.listen(id, Listener::Queue(word as u64));
    }

    /// Starts a persistent receive, whose completions go to `callback`.
    pub fn call_for_each(
        &mut self,
        selector: &Selector<'_>,
        target: Target,
        callback: Callback,
    ) -> OpId {
        let word = self.callbacks.table.insert(Some(callback));
        self.subscribe(selector, target, word as u64)
    }

    #[inline(always)]
    pub(super) fn has_callbacks_due(&self) -> bool {
        let Callbacks { table, running, disabled } = &self.callbacks;
        !table.is_empty() && self.protocol.has_completions() && !running && !disabled
    }

    fn next_call(&mut self) -> Option<(Callback, Completion)> {
        let completion = self.next_completion(|_, _| true)?;
        let (table, word) = (&mut self.callbacks.table, completion.word as usize);
        let callback = if completion.pending { table[word].take() } else { table.remove(word) };
        if table.is_empty() && is_oversized(0, table.capacity()) {
            table.shrink_to_fit();
        }
        callback.zip(Some(completion))
    }
}

impl Handle {
    /// Runs the callbacks that are due now, and returns whether there were any. What they make due
    /// may have to wait for the next round.
    #[inline]
    pub(super) fn run_callbacks(&mut self) -> Result<bool> {
        let begin = |engine: &mut Engine| {
            let is_due = engine.has_callbacks_due();
            engine.callbacks.running |= is_due;
            is_due.then(|| engine.protocol.completions_due())
        };
        let Some(due) = self.lock(false, begin)? else { return Ok(false) };
        self.run_round(due).map(|()| true)
    }

    #[cold]
    fn run_round(&mut self, due: usize) -> Result<()> {
        let mut round = Round { handle: self, current: None };
        for _ in 0..due {
            let previous = round.current.take();
            let next = round.handle.with(|engine| {
                engine.callbacks.give_back(previous);
                engine.next_call()
            });
            let Some((mut callback, completion)) = next? else { break };
            if completion.pending {
                round.current.insert((completion.word, callback)).1(round.handle, completion);
            } else {
                callback(round.handle, completion);
            }
        }
        Ok(())
    }
}

impl Callbacks {
    fn give_back(&mut self, callback: Option<(u64, Callback)>) {
        if let Some((word, callback)) = callback {
            self.table[word as usize] = Some(callback);
        }
    }
}

/// Ends a round of callbacks, even if one of them panics.
struct Round<'a> {
    handle: &'a mut Handle,
    /// The callback that is running, if it has more to hear.
    current: Option<(u64, Callback)>,
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        let _ = self.handle.with(|engine| {
            engine.callbacks.give_back(self.current.take());
            engine.callbacks.running = false;
        });
    }
}
