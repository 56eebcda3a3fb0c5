//! Zero-copy transfers: payloads that the transport moves straight between the two users' buffers.
//!
//! The receiver posts its buffer first, and its CTS names the tag. So a provider never meets a
//! payload that has no receive, or one that is too long for it. The receiver ends the transfer: with
//! an `Ack` if the payload has arrived, and otherwise with a second CTS, which asks for it in frames.
//!
//! The transport has an operation's buffer only while its state is [`State::ZeroCopy`].

use std::ops::Range;

use super::operation::{Kind, OpId, State};
use super::{Deferred, Protocol};
use crate::transport::{Wire, ZeroCopy};

impl Protocol {
    fn zero_copy_side(&self, id: OpId, part: Range<usize>) -> Option<ZeroCopy> {
        let op = self.ops.get(id)?;
        ZeroCopy::of(op.peer()?, id.0, &op.region, part)
    }

    /// Returns the tag for the CTS, if the transport has taken this `part` of the transfer's buffer.
    pub(super) fn post_zero_copy_receive(
        &mut self,
        wire: &mut impl Wire,
        transfer: OpId,
        part: Range<usize>,
    ) -> Option<u64> {
        let tag = self.zero_copy_side(transfer, part)?.receive(wire)?;
        self.ops[transfer].state = State::ZeroCopy;
        Some(tag)
    }

    pub(super) fn post_zero_copy_send(
        &mut self,
        wire: &mut impl Wire,
        send: OpId,
        part: Range<usize>,
        tag: u64,
    ) {
        if self.ops.get(send).is_some_and(|op| op.state == State::ZeroCopy)
            && !self.zero_copy_side(send, part).is_some_and(|it| it.send(wire, tag))
        {
            self.ops[send].state = State::Served;
        }
    }

    /// The transport has given the buffer of `id` back.
    pub(super) fn on_zero_copy_end(&mut self, id: OpId, is_whole: bool) {
        let Some(op) = self.ops.get_mut(id).filter(|op| op.state == State::ZeroCopy) else {
            return;
        };
        if op.kind == Kind::Send {
            op.state = State::Served;
        } else if is_whole {
            self.finish_unseen(id);
        } else {
            op.state = State::Fetching;
            self.deferred.push_back(Deferred::Request { transfer: id, may_skip_frames: false });
        }
    }

    /// Takes the buffer of `id` back, if the transport has it. The operation must leave that state next.
    pub(super) fn cancel_zero_copy(&mut self, wire: &mut impl Wire, id: OpId, is_under_way: bool) {
        if self.ops.get(id).is_some_and(|op| op.state == State::ZeroCopy) {
            wire.cancel_zero_copy(id.0, is_under_way);
        }
    }
}
