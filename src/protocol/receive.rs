//! Where receives meet messages, whichever comes first; and probes, which only look.

use super::frame::{Header, Label};
use super::operation::{Held, Listener, Notice, OpId, Selector, State, Target};
use super::queue::Slot;
use super::unexpected::{Body, Unexpected};
use super::{Chore, Peer, Posted, Protocol};
use crate::buffer::Region;
use crate::envelope::{Context, Envelope, Pattern};
use crate::{Claim, Error, Rank, Result, Status, Tag, Tags};

impl Protocol {
    /// Whether the next frame from `from` may go to [`receive_express`](Self::receive_express):
    /// nothing older can claim it, and nothing else needs the engine.
    #[inline(always)]
    pub fn is_idle_for(&self, from: Rank) -> bool {
        self.is_idle() && self.peers.get(from.index()).is_some_and(Peer::is_between_messages)
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.ops.is_empty() && self.unexpected.is_empty() && !self.has_output()
    }

    /// Receives `frame` with no operation behind it, if it is a whole message that matches and fits.
    /// Gives its tag and length.
    #[inline(always)]
    pub fn receive_express(
        &mut self,
        from: Rank,
        frame: &[u8],
        selector: &Selector<'_>,
        buffer: &Region,
    ) -> Option<(Tag, usize)> {
        let (label, payload) = Header::read_whole(frame)?;
        let Pattern { context, tags, .. } = selector.pattern;
        if label.context != context || !tags.contains(label.tag) {
            return None;
        }
        if label.len == buffer.len() {
            // A length that the caller's code knows lets the copy compile to a few moves.
            buffer.write(0, &payload[..buffer.len()]);
        } else if buffer.can_hold(label.len) {
            buffer.write(0, payload);
        } else {
            return None;
        }
        self.peers[from.index()].messages_received += 1;
        self.return_credit(from, label.len);
        Some((label.tag, label.len))
    }

    /// As [`receive_express`](Self::receive_express), for a loan of whole items to read in place.
    #[inline(always)]
    pub fn view_express(
        &mut self,
        from: Rank,
        frame: &[u8],
        selector: &Selector<'_>,
        item: usize,
    ) -> Option<(Held, Status)> {
        let (Header::Loan { label: Label { context, tag, len }, offset }, _) = Header::read(frame)?
        else {
            return None;
        };
        if !(selector.pattern.matches(&Envelope { context, tag, source: from })
            && len.is_multiple_of(item))
        {
            return None;
        }
        let block = self.pools.open_mapped(from, offset, len)?;
        // A loan is often answered by a loan, and the lines of the two then travel together.
        self.pools.prefetch();
        self.peers[from.index()].messages_received += 1;
        Some((Held::Block(block), Status { source: selector.shown, tag, len }))
    }

    /// Receives the oldest unexpected message that matches with no operation behind it, if its
    /// payload is here and fits.
    #[inline(always)]
    pub fn receive_waiting(&mut self, selector: &Selector<'_>, buffer: &Region) -> Option<Status> {
        let slot = self.find_unexpected(&selector.pattern)?;
        let message = self.unexpected.get(slot);
        let (from, status) =
            (message.envelope.source, selector.status(&message.envelope, message.len));
        buffer.write(0, message.copied().filter(|bytes| buffer.can_hold(bytes.len()))?);
        if let Body::Copied(bytes) = self.unexpected.remove(slot).body {
            self.spares.give_back(bytes);
        }
        if from != self.me {
            self.let_go(from, status.len);
        }
        Some(status)
    }

    /// Starts a receive. For a target that allocates, `buffer` is empty and gives the item size.
    #[inline(always)]
    pub fn receive(&mut self, selector: &Selector<'_>, buffer: Region, target: Target) -> OpId {
        let pattern = selector.pattern;
        let told = self.told_in(pattern.context);
        let (id, op) = self.ops.start(false, buffer);
        (op.peer, op.context, op.target, op.told) = (pattern.source, pattern.context, target, told);
        op.status.source = selector.shown;
        if let Some(group) = selector.group {
            op.group = Some(group.clone());
        }
        if !self.unexpected.is_empty()
            && self.take_unexpected(id, pattern.context, pattern.tags, pattern.source)
        {
            return id;
        }
        match self.never_coming(&pattern) {
            Some(error) => self.ops.fail(id, error),
            None => {
                self.ops[id].state = State::Posted(self.posted.push(Posted { pattern, op: id }))
            }
        }
        id
    }

    /// The oldest message that a receive would match now.
    pub fn probe(&mut self, selector: &Selector<'_>) -> Result<Option<Status>> {
        let found = self.look_for(selector)?.map(|slot| self.unexpected.get(slot));
        Ok(found.map(|message| selector.status(&message.envelope, message.len)))
    }

    /// Moves the oldest matching message into a context of its own, where no other receive sees it.
    pub fn claim(&mut self, selector: &Selector<'_>) -> Result<Option<Claim>> {
        let Some(slot) = self.look_for(selector)? else { return Ok(None) };
        let mut message = self.unexpected.remove(slot);
        self.claims = self.claims.wrapping_add(1);
        message.envelope.context = Context::claimed(self.claims);
        let status = selector.status(&message.envelope, message.len);
        let claim = Claim { envelope: message.envelope, status };
        self.unexpected.push(message);
        Ok(Some(claim))
    }

    /// Starts to copy the first bytes of the oldest matching message, which stays queued.
    pub fn peek(&mut self, selector: &Selector<'_>, buffer: Region) -> Result<Option<OpId>> {
        let Some(slot) = self.look_for(selector)? else { return Ok(None) };
        let message = self.unexpected.get(slot);
        let (id, op) = self.ops.start(false, buffer);
        (op.peer, op.context) = (Some(message.envelope.source), message.envelope.context);
        (op.status, op.target) = (selector.status(&message.envelope, message.len), Target::Peek);
        match &message.body {
            &Body::Announced { send, contiguous } => self.fetch(id, send, contiguous),
            Body::Lost(error) => self.ops.fail(id, error.clone()),
            Body::Lent(block) => match block.read(buffer.len(), |at, it| buffer.write(at, it)) {
                Ok(()) => self.ops.succeed(id),
                Err(error) => self.ops.fail(id, error),
            },
            _ => {
                buffer.write(0, message.copied().unwrap_or_default());
                self.ops.succeed(id);
            }
        }
        Ok(Some(id))
    }

    fn look_for(&mut self, selector: &Selector<'_>) -> Result<Option<Slot>> {
        let found = self.find_unexpected(&selector.pattern);
        if found.is_some() {
            return Ok(found);
        }
        let error =
            self.never_coming(&selector.pattern).or_else(|| self.failure_for_probe(selector));
        error.map_or(Ok(None), Err)
    }

    #[inline(always)]
    pub(super) fn find_unexpected(&mut self, pattern: &Pattern) -> Option<Slot> {
        self.unexpected.find(pattern.exact(), |message| pattern.matches(&message.envelope))
    }

    /// Why no message that is not already here can match.
    #[inline(always)]
    fn never_coming(&self, pattern: &Pattern) -> Option<Error> {
        if pattern.context.is_claimed() {
            return Some(Error::invalid(
                "the claimed message was already received, or has another tag",
            ));
        }
        self.peers[pattern.source?.index()].error().cloned()
    }

    /// Gives a new receive what is waiting for it. Returns whether it wants nothing more.
    #[inline(never)]
    fn take_unexpected(
        &mut self,
        id: OpId,
        context: Context,
        tags: Tags,
        source: Option<Rank>,
    ) -> bool {
        let pattern = &Pattern { context, tags, source };
        while let Some(slot) = self.find_unexpected(pattern) {
            let message = self.unexpected.get_mut(slot);
            let (envelope, len) = (message.envelope, message.len);
            let lent = message.is_viewed_by(self.ops[id].target);
            let Some(receiver) = self.accept(id, &envelope, len, lent) else { return true };
            let message = self.unexpected.remove(slot);
            self.deliver(receiver, message);
            if receiver == id {
                return true;
            }
        }
        false
    }

    /// Delivers a message that has just arrived, or queues it.
    pub(super) fn arrive(&mut self, message: Unexpected) {
        if let Some(unmatched) = self.offer(message) {
            self.unexpected.push(unmatched);
        }
    }

    /// Delivers a message to the oldest receive that matches, or hands it back.
    pub(super) fn offer(&mut self, mut message: Unexpected) -> Option<Unexpected> {
        let (envelope, len) = (message.envelope, message.len);
        let Some(id) = self.match_posted(&envelope, len, |target| message.is_viewed_by(target))
        else {
            return Some(message);
        };
        self.deliver(id, message);
        None
    }

    /// The receive that takes this message, ready for its bytes.
    #[inline(always)]
    pub(super) fn match_posted(
        &mut self,
        envelope: &Envelope,
        len: usize,
        mut lent: impl FnMut(Target) -> bool,
    ) -> Option<OpId> {
        loop {
            let slot =
                self.posted.find(Some(*envelope), |posted| posted.pattern.matches(envelope))?;
            let id = self.posted.get(slot).op;
            let receiver = self.accept(id, envelope, len, lent(self.ops[id].target));
            if receiver.is_none_or(|receiver| receiver == id) {
                self.posted.remove(slot);
            }
            if receiver.is_some() {
                return receiver;
            }
        }
    }

    /// Binds a receive, or the child of a persistent one, to a message. A receive that cannot take
    /// the message fails and leaves it for another.
    #[inline(always)]
    fn accept(&mut self, id: OpId, envelope: &Envelope, len: usize, lent: bool) -> Option<OpId> {
        let op = &mut self.ops[id];
        let whole_items = len == op.region.len() || len.is_multiple_of(op.region.item());
        if whole_items && matches!(op.target, Target::Buffer) {
            op.record_match(envelope, len);
            return Some(id);
        }
        self.accept_allocating(id, envelope, len, lent)
            .map_err(|error| self.ops.fail(id, error))
            .ok()
    }

    #[inline(never)]
    fn accept_allocating(
        &mut self,
        id: OpId,
        envelope: &Envelope,
        len: usize,
        lent: bool,
    ) -> Result<OpId> {
        let op = &mut self.ops[id];
        let item = op.region.item();
        if !len.is_multiple_of(item) {
            op.record_match(envelope, len);
            return Err(Error::ItemSize { status: op.status, item });
        }
        let vector = match op.target {
            Target::View(_) | Target::Each(_) if lent => None,
            Target::Buffer | Target::Peek => None,
            Target::Fresh(allocate) | Target::View(allocate) | Target::Each(allocate) => {
                let refusal =
                    || Error::system(format!("cannot allocate {len} bytes for a message"));
                Some(allocate(len).ok_or_else(refusal)?)
            }
        };
        let receiver = self.spawn_if_persistent(id, envelope.source);
        let op = &mut self.ops[receiver];
        op.record_match(envelope, len);
        if let Some((vector, region)) = vector {
            (op.held, op.region) = (Held::Vector(vector), region);
        }
        Ok(receiver)
    }

    fn spawn_if_persistent(&mut self, parent: OpId, source: Rank) -> OpId {
        let from = &self.ops[parent];
        let Target::Each(allocate) = from.target else { return parent };
        let inherited = (from.peer, from.context, from.status, from.group.clone());
        let (child, op) = self.ops.start(false, Region::EMPTY);
        (op.peer, op.context, op.status, op.group) = inherited;
        (op.target, op.listener) = (Target::View(allocate), Listener::Callbacks);
        self.ops.notices.push_back(Notice::Spawned { parent, child, source });
        child
    }

    #[inline(always)]
    fn deliver(&mut self, id: OpId, message: Unexpected) {
        let op = &mut self.ops[id];
        let from = message.envelope.source;
        match message.body {
            Body::Inline(bytes) => op.region.write(0, &bytes[..message.len]),
            Body::Copied(bytes) => {
                op.region.write(0, &bytes);
                self.spares.give_back(bytes);
            }
            Body::Lent(block) => {
                if matches!(op.target, Target::View(_)) && block.is_mapped() {
                    op.held = Held::Block(block);
                } else if let Err(error) =
                    block.read(op.region.len(), |at, it| op.region.write(at, it))
                {
                    return self.ops.fail(id, error);
                }
                return self.ops.filled(id);
            }
            Body::Announced { send, contiguous } => return self.fetch(id, send, contiguous),
            Body::Lost(error) => return self.ops.fail(id, error),
        }
        self.ops.filled(id);
        if from != self.me {
            self.let_go(from, message.len);
        }
    }

    /// Gets an announced payload from its sender.
    fn fetch(&mut self, receive: OpId, send: OpId, contiguous: bool) {
        let op = &mut self.ops[receive];
        let from = op.peer.expect("a matched receive has a peer");
        let (buffer, peek) = (op.region, matches!(op.target, Target::Peek));
        if let Some(error) = self.peers[from.index()].error() {
            self.ops.fail(receive, error.clone());
        } else if from != self.me {
            (op.state, op.remote, op.arrived) = (State::Pulling, send, 0);
            self.chores.push_back(Chore::Pull { receive, contiguous });
        } else if let Some(own) = self.ops.expecting(send, from, State::Announced) {
            own.region.copy_to(&buffer);
            if !peek {
                self.ops.succeed(send);
            }
            self.ops.filled(receive);
        } else {
            self.ops.fail(receive, Error::Withdrawn { rank: from });
        }
    }
}
