//! What the engine does for a runtime that is built on it: calling its hooks, and waiting for the
//! completion queue that it reads.
#![cfg_attr(not(feature = "capi"), allow(dead_code))]

use super::poll::SPINS;
use super::{Engine, Handle, OpId, Wait};
use crate::envelope::Context;
use crate::{Rank, Result, Tags};

pub(crate) trait Hooks: Send + Sync {
    /// Does the runtime's other work, between the polls of a wait. Returns whether that work needs
    /// polling, so that the wait must not sleep.
    fn progress(&self, handle: &mut Handle) -> bool;

    /// The runtime's words for an envelope in a stall report, if it has any.
    fn describe(&self, peer: Option<Rank>, tags: Tags, context: Context) -> Option<String>;

    /// Whether the receive from any source that has this `word` ends because `rank` has failed.
    fn ends(&self, word: u64, rank: Rank) -> bool;
}

impl Engine {
    /// Spins for a moment, for the end of `id` if that is pending, and else for any completion.
    #[inline(always)]
    pub fn spin_for_completion(&mut self, id: OpId) {
        if self.protocol.has_completions() {
            return;
        }
        if let Some(peer) = self.protocol.watch_peer(id) {
            self.spin(peer, SPINS);
        } else {
            self.spin_for_any_completion();
        }
    }

    #[inline(never)]
    fn spin_for_any_completion(&mut self) {
        for _ in 0..SPINS {
            self.spin(None, 1);
            if self.protocol.has_completions() || self.is_interrupted() {
                return;
            }
        }
    }
}

impl Handle {
    /// Waits until there is a completion, or `is_over`, or `id` has ended if it is still pending.
    #[inline(never)]
    pub fn wait_for_completion(&mut self, id: OpId, is_over: &dyn Fn() -> bool) -> Result<()> {
        let ops = &[id][..usize::from(self.with(|engine| engine.protocol.exists(id))?)];
        let mut ready = |engine: &mut Engine| {
            let has_ended = ops.iter().any(|&id| engine.protocol.watch(id));
            has_ended || engine.protocol.has_completions() || is_over()
        };
        self.wait(Wait::new("for a request", None), ops, &mut ready, &|_| false)
    }
}
