//! A blocking receive, before it needs an operation.
//!
//! A send tries the transport before it becomes an operation, and so does a receive whose caller
//! stays for it. Until its first frame comes, it is the youngest posted receive in all but storage:
//! an older one that matches goes first. If that frame is not simply its message, it is posted as
//! usual, and the frame takes its ordinary course.

use std::sync::Arc;

use super::Protocol;
use super::frame::Header;
use super::operation::{Landing, OpId};
use crate::buffer::Region;
use crate::group::Selector;
use crate::transport::{Departure, Events, Pools};
use crate::{Rank, Result, Status};

pub(crate) struct InlineReceive<'a> {
    protocol: &'a mut Protocol,
    selector: &'a Selector<'a>,
    buffer: &'a Region,
    /// Its status once it has its message, or else its operation once it has been posted.
    outcome: Result<Status, OpId>,
}

impl<'a> InlineReceive<'a> {
    /// The protocol must have no [answer](Protocol::has_answer_for) for `selector`.
    #[inline(always)]
    pub fn new(protocol: &'a mut Protocol, selector: &'a Selector<'a>, buffer: &'a Region) -> Self {
        Self { protocol, selector, buffer, outcome: Err(OpId::NONE) }
    }

    /// The status if it has its message, and otherwise its operation, or `OpId::NONE` if it has none.
    #[inline(always)]
    pub fn outcome(self) -> Result<Status, OpId> {
        self.outcome
    }

    #[inline(always)]
    fn take(&mut self, from: Rank, frame: &[u8]) -> Option<Status> {
        let (protocol, (label, payload)) = (&mut *self.protocol, Header::read_eager(frame)?);
        let envelope = label.sent_by(from);
        let is_ours = self.selector.pattern.matches(&envelope)
            && protocol.posted.find(&protocol.ops.all, &envelope).is_none();
        let peer = &mut protocol.peers[from.index()];
        if !(is_ours && peer.is_between_messages() && self.buffer.can_hold(label.len)) {
            return None;
        }
        peer.messages_received += 1;
        let must_settle = peer.owe(label.len);
        self.buffer.write(0, payload);
        protocol.counts.finished = protocol.counts.finished.wrapping_add(1);
        if must_settle {
            protocol.settle(from);
        }
        Some(Status { source: self.selector.show(from), tag: label.tag, len: label.len })
    }
}

impl Protocol {
    #[inline(never)]
    fn post_before(
        &mut self,
        selector: &Selector<'_>,
        buffer: &Region,
        (from, frame): (Rank, &[u8]),
        pools: Option<&mut Pools>,
    ) -> OpId {
        let id = self.post_recv(selector, Landing::buffer(*buffer));
        self.frame(from, frame, pools);
        id
    }
}

impl Events for InlineReceive<'_> {
    #[inline(always)]
    fn frame(&mut self, from: Rank, frame: &[u8], pools: Option<&mut Pools>) -> bool {
        self.outcome = match self.take(from, frame) {
            Some(status) => Ok(status),
            None => {
                Err(self.protocol.post_before(self.selector, self.buffer, (from, frame), pools))
            }
        };
        false
    }

    fn placed(&mut self, token: u64, is_whole: bool) {
        self.protocol.placed(token, is_whole);
    }

    #[inline(always)]
    fn departed(&mut self, peer: Rank, host: Arc<str>, how: Departure) {
        self.protocol.departed(peer, host, how);
    }
}

/// An [`InlineReceive`] that is never posted, for a task. A frame that is not simply its message
/// takes its ordinary course.
pub(crate) struct Glance<'a>(InlineReceive<'a>);

impl<'a> Glance<'a> {
    #[inline(always)]
    pub fn new(protocol: &'a mut Protocol, selector: &'a Selector<'a>, buffer: &'a Region) -> Self {
        Self(InlineReceive::new(protocol, selector, buffer))
    }

    /// Present if it has its message.
    #[inline(always)]
    pub fn status(self) -> Option<Status> {
        self.0.outcome.ok()
    }
}

impl Events for Glance<'_> {
    #[inline(always)]
    fn frame(&mut self, from: Rank, frame: &[u8], pools: Option<&mut Pools>) -> bool {
        match self.0.take(from, frame) {
            Some(status) => self.0.outcome = Ok(status),
            None => _ = self.0.protocol.frame(from, frame, pools),
        }
        false
    }

    fn placed(&mut self, token: u64, is_whole: bool) {
        self.0.placed(token, is_whole);
    }

    fn departed(&mut self, peer: Rank, host: Arc<str>, how: Departure) {
        self.0.departed(peer, host, how);
    }
}
