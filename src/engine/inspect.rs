//! What the engine can say about itself and its job.

use std::sync::Arc;

use super::{Engine, Handle, Hooks};
use crate::envelope::Context;
use crate::log::print;
use crate::transport::Transport;
use crate::{Error, Failure, Group, Rank, Result, Snapshot, TransportKind};

impl Engine {
    pub fn snapshot(&self) -> Snapshot {
        self.protocol.snapshot(|rank| self.route(rank))
    }

    /// The transport that reaches `peer`, or `None` for this rank itself.
    pub fn route(&self, peer: Rank) -> Option<TransportKind> {
        let kind =
            if self.wire.is_local(peer) { TransportKind::Shm } else { TransportKind::Fabric };
        (peer != self.rank).then_some(kind)
    }

    pub fn host(&mut self, peer: Rank) -> Arc<str> {
        self.wire.host(peer)
    }

    pub fn provider(&self) -> Option<String> {
        self.wire.network().map(|network| network.provider.clone())
    }

    pub fn device(&self) -> Option<crate::Device> {
        self.wire.network().map(|network| network.device.clone())
    }

    pub fn notices(&self) -> Vec<String> {
        self.wire.network().map(|network| network.notices()).unwrap_or_default()
    }

    /// Polls, and gives the peers known to have failed. All peers are then watched for a while.
    pub fn failures(&mut self) -> Vec<Failure> {
        self.clock.note_probe(None);
        self.progress();
        self.protocol.failures().iter().map(|it| Failure::clone(it)).collect()
    }

    /// Whether no other member of `group` is left.
    pub fn is_alone_in(&self, group: &Group) -> bool {
        self.protocol.is_alone(None, Some(group))
    }

    /// A context that no rank has made or will make.
    pub fn found_context(&mut self) -> Result<Context> {
        self.contexts_founded += 1;
        Context::founded(self.rank, self.contexts_founded)
            .ok_or_else(|| Error::system("this rank has made all the groups that it can"))
    }

    /// Says on stderr, in one write, what a wait that has stalled is waiting for.
    pub(super) fn report_stall(&self, what: &str, hooks: Option<&dyn Hooks>) {
        let (rank, after) = (self.rank, self.settings.stall_report);
        let mut text =
            format!("nearwire: rank {rank} has waited {after:?} {what} with no progress\n");
        let describe = |peer, tags, context| hooks?.describe(peer, tags, context);
        let _ = self.snapshot().write(&mut text, &describe);
        print(&(text + "\n"));
    }
}

impl Handle {
    /// As [`Engine::failures`], and runs the callbacks that are due.
    pub fn failures(&mut self) -> Result<Vec<Failure>> {
        self.progress()?;
        self.with(Engine::failures)
    }
}
