//! Taking a schedule's steps, as far as they go without waiting.
//!
//! A rank that meets a fault still takes every step, but sends word of the fault in place of data.
//! So that reaches everyone who depends on the rank, nobody is left waiting, and no message is left
//! over.

mod any_length;
mod joined;
mod local;
mod offers;

use std::any::Any;
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;

pub(crate) use any_length::Message;
pub(crate) use offers::Offers;

use super::reducer::{Combine, Operands, PinnedReducer};
use super::step::{OnLoss, Reduction, Schedule, Space, Span, Step};
use super::tag::{self, Fault, OFFER};
use crate::buffer::Region;
use crate::envelope::{Context, Pattern};
use crate::group::Address;
use crate::log::contain;
use crate::protocol::{Completion, Mode, OpId, Target};
use crate::{Error, Rank, Result, Status, Tag};

/// From this many bytes on, a message from the same node is combined straight out of its ring.
const IN_RING: usize = 256;

/// What a run needs of an engine. The tests of the algorithms supply their own.
pub(crate) trait Port {
    /// Returns `OpId::NONE` if the send is complete already.
    fn send(&mut self, to: &Address, payload: &Region, mode: Mode) -> OpId;
    /// With `is_last`, nothing else is left to do in the round, so it may spin for the message.
    fn recv(&mut self, from: Pattern, buffer: &Region, is_last: bool) -> Result<Status, OpId>;
    fn recv_offer(&mut self, from: Pattern, target: Target) -> OpId;
    /// The status of `id` if it has simply succeeded, for which it may spin.
    fn take_success(&mut self, id: OpId) -> Option<Status>;
    /// The outcome of `id`, or a failure that it outlives.
    fn collect(&mut self, id: OpId) -> Option<Completion>;
    /// Ends `id` and forgets it, unless it has matched. Returns whether it did.
    fn withdraw_unmatched(&mut self, id: OpId) -> bool;
    /// Whether messages from `peer` come through a ring, and the operation may run as they do.
    fn may_reduce_in_ring(&self, peer: Rank) -> bool;
    /// Whether a long message that `peer` is likely to be waiting for should skip its rendezvous.
    fn gains_by_sending_early(&mut self, peer: Rank, len: usize, is_one_round: bool) -> bool;
    /// Why the collectives of `context` have been ended, if they have.
    fn revocation(&mut self, context: Context) -> Option<Error>;
    fn job_size(&self) -> u32;
    fn host(&mut self, peer: Rank) -> Arc<str>;
}

/// A message of a halo exchange, which need not be contiguous.
#[derive(Clone, Copy)]
pub(crate) struct Face {
    pub peer: Rank,
    pub region: Region,
    pub is_outgoing: bool,
}

#[derive(Clone, Copy)]
struct Pending {
    id: OpId,
    peer: Rank,
    /// The length that a receive expects.
    expected: Option<usize>,
}

/// A schedule, its memory, and how far it has got. It is used for one call after another, so that
/// calls allocate nothing.
pub(crate) struct Run {
    pub schedule: Schedule,
    pub(super) context: Context,
    pub(super) call: u64,
    /// By [`Space`].
    spaces: [Region; 3],
    scratch: Vec<u8>,
    /// Where a message waits to be combined, if it has no other place.
    inbox: Vec<u8>,
    reducer: PinnedReducer,
    /// The operation, if the run owns it.
    pub kept: Option<Box<dyn Combine + Send>>,
    pub offers: Option<Box<Offers<'static>>>,
    pub faces: Vec<Face>,
    any_length: Option<NonNull<Cell<Message>>>,
    /// The receive for the next offer.
    listener: OpId,
    next: usize,
    pending: Vec<Pending>,
    /// What to combine at the end of the round.
    deferred: Option<Operands>,
    /// The tag of this rank's messages.
    tag: u64,
    error: Option<Error>,
    /// Whether a revocation has ended it, which is an error whatever its part.
    pub(super) is_halted: bool,
    /// The peers that are known to take no more steps, and why.
    pub(super) absent: Vec<(Rank, Fault)>,
}

// SAFETY: the pointers stand for plain bytes, and for an operation that `begin`'s caller vouches for.
unsafe impl Send for Run {}

impl Default for Run {
    fn default() -> Self {
        Self {
            schedule: Schedule::default(),
            context: Context::WORLD,
            call: 0,
            spaces: [Region::EMPTY; 3],
            scratch: Vec::new(),
            inbox: Vec::new(),
            reducer: PinnedReducer::default(),
            kept: None,
            offers: None,
            faces: Vec::new(),
            any_length: None,
            listener: OpId::NONE,
            next: 0,
            pending: Vec::new(),
            deferred: None,
            tag: 0,
            error: None,
            is_halted: false,
            absent: Vec::new(),
        }
    }
}

impl Run {
    /// Starts the schedule afresh, as the collective that is number `call` in `context`.
    ///
    /// # Safety
    /// The regions do not overlap, and `output` may be written. `operation` lasts
    /// until the run ends, and may be called by each thread that advances it.
    #[inline(always)]
    pub unsafe fn begin(
        &mut self,
        (context, call): (Context, u64),
        (input, output): (Region, Region),
        (operation, meaning): (Option<NonNull<dyn Combine>>, u16),
    ) {
        (self.context, self.call, self.next) = (context, call, 0);
        self.tag = tag::prefix(call)
            | u64::from(tag::healthy(self.schedule.signature) | u32::from(meaning));
        self.reducer.get().operation = operation;
        if self.scratch.len() < self.schedule.scratch {
            let grown = grow(&mut self.scratch, self.schedule.scratch);
            grown.unwrap_or_else(|error| self.fail(error));
        }
        // SAFETY: the vector is left alone until the run ends.
        self.spaces = [input, output, unsafe { Region::of_mut(self.scratch.as_mut_slice()) }];
    }

    /// Takes steps until one must wait. Returns whether the schedule has ended.
    #[inline]
    pub fn advance(&mut self, port: &mut impl Port) -> bool {
        loop {
            let step = self.schedule.steps.get(self.next);
            match step {
                Some(&Step::Send(to, span)) => {
                    let payload = if self.has_failed() { Region::EMPTY } else { self.read(span) };
                    let is_early =
                        port.gains_by_sending_early(to, span.len, self.schedule.is_one_round);
                    let mode = if is_early { Mode::Buffered } else { Mode::Standard };
                    self.send(port, to, (self.tag, &payload), mode);
                }
                Some(&Step::Recv(from, span)) => {
                    let buffer = if self.has_failed() { Region::EMPTY } else { self.write(span) };
                    self.recv(port, from, &buffer, self.ends_round());
                }
                Some(&Step::Reduce(from, reduction)) => {
                    let buffer = self.prepare(reduction, port.may_reduce_in_ring(from));
                    self.recv(port, from, &buffer, self.ends_round());
                }
                Some(&step @ (Step::Forward(..) | Step::Keep { .. })) => self.pass_on(port, step),
                Some(&Step::Joined(transfer)) => self.transfer(port, transfer),
                Some(Step::Faces) => self.exchange_faces(port),
                Some(&Step::Offer(mode)) => {
                    if !self.offer(port, mode) {
                        return false;
                    }
                }
                Some(Step::Wait) | None => {
                    let is_last = step.is_none();
                    if !(self.pending.is_empty() || self.finish_messages(port)) {
                        return false;
                    }
                    self.finish_reduction();
                    if self.has_postponed() {
                        return false;
                    } else if is_last {
                        return self.listener == OpId::NONE || self.stop_listening(port);
                    }
                }
                Some(&local) => {
                    self.compute(local);
                    if self.has_postponed() {
                        self.next += 1;
                        return false;
                    }
                }
            }
            self.next += 1;
        }
    }

    /// The operations of which one must finish before the run can go on.
    pub fn awaited(&self) -> impl Iterator<Item = OpId> + Clone + use<> {
        let ids = [self.pending.last().map_or(OpId::NONE, |it| it.id), self.listener];
        ids.into_iter().filter(|&id| id != OpId::NONE)
    }

    /// The round's operations that have not been collected, with their peers.
    pub(super) fn messages(&self) -> impl Iterator<Item = (OpId, Rank)> {
        self.pending.iter().map(|it| (it.id, it.peer))
    }

    /// Gives up the unfinished operations, which the caller must end.
    pub(super) fn take_operations(&mut self) -> Vec<OpId> {
        self.deferred = None;
        self.pending.drain(..).map(|it| it.id).chain([std::mem::take(&mut self.listener)]).collect()
    }

    /// Whether it has yet to take a step.
    pub(super) fn is_new(&self) -> bool {
        self.next == 0 && self.listener == OpId::NONE
    }

    /// Has a run that has [given up its operations](Self::take_operations) end with `error`.
    pub(super) fn halt(&mut self, error: Error) {
        (self.next, self.error, self.is_halted) = (self.schedule.steps.len(), Some(error), true);
    }

    /// Lets go of what the call has lent it. That ends a call which has had no fault.
    #[inline(always)]
    pub(super) fn release(&mut self) {
        if let Some(operation) = self.kept.take() {
            contain(|| drop(operation));
        }
        (self.offers, self.any_length) = (None, None);
        self.absent.clear();
    }

    /// Ends the call. The outer error is what its operation has panicked with.
    pub fn end(&mut self) -> Result<Result<()>, Box<dyn Any + Send>> {
        self.release();
        self.take_postponed();
        let has_result =
            std::mem::take(&mut self.is_halted) || self.schedule.on_loss == OnLoss::Fail;
        let is_ours = |error: &Error| has_result || Fault::of(error) == Fault::Mismatch;
        let outcome = self.error.take().filter(is_ours).map_or(Ok(()), Err);
        self.reducer.get().panic.take().map_or(Ok(outcome), Err)
    }

    /// Has this rank send word of `error` from now on, unless it has had an earlier one.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        if self.error.is_none() {
            self.tag = tag::prefix(self.call) | u64::from(Fault::of(&error).word());
            self.error = Some(error);
        }
    }

    #[inline]
    pub(super) fn fault(&self) -> Option<Fault> {
        self.error.as_ref().map(Fault::of)
    }

    /// How many bytes of memory it keeps between calls.
    pub(super) fn footprint(&self) -> usize {
        self.scratch.len() + self.inbox.len() + self.schedule.steps.capacity() * size_of::<Step>()
    }

    #[inline(always)]
    fn ends_round(&self) -> bool {
        matches!(self.schedule.steps.get(self.next + 1), None | Some(Step::Wait))
    }

    #[inline(always)]
    fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    #[inline(always)]
    fn read(&self, span: Span) -> Region {
        self.spaces[span.space as usize].bytes(span.at, span.len)
    }

    #[inline(always)]
    fn write(&self, span: Span) -> Region {
        assert!(span.space != Space::Input);
        self.read(span)
    }

    #[inline(always)]
    fn send(&mut self, port: &mut impl Port, to: Rank, (tag, payload): (u64, &Region), mode: Mode) {
        if self.absent.is_empty() || self.fault_of(to).is_none() {
            let address = Address { to, context: self.context, tag: Tag(tag), shown: to };
            let id = port.send(&address, payload, mode);
            if id != OpId::NONE {
                self.pending.push(Pending { id, peer: to, expected: None });
            }
        }
    }

    #[inline(always)]
    fn recv(&mut self, port: &mut impl Port, from: Rank, buffer: &Region, is_last: bool) {
        let tags = tag::with_prefix(self.tag);
        let pattern = Pattern { context: self.context, tags, source: Some(from) };
        match port.recv(pattern, buffer, is_last) {
            Ok(status) => self.check(port, status, buffer.len()),
            Err(id) => self.pending.push(Pending { id, peer: from, expected: Some(buffer.len()) }),
        }
    }

    #[inline(always)]
    fn check(&mut self, port: &mut impl Port, status: Status, expected: usize) {
        if !self.accept_any_length(status)
            && (status.tag.0 & !OFFER != self.tag || status.len != expected)
        {
            self.reconcile(port, status.tag, status.len == expected);
        }
    }

    /// A reduction passes on what it learns, so that no rank with a closure hides a disagreement.
    #[cold]
    fn reconcile(&mut self, port: &mut impl Port, theirs: Tag, has_length: bool) {
        match tag::merge(self.tag, theirs.0 & !OFFER).filter(|_| has_length && !self.has_failed()) {
            Some(merged) if self.schedule.is_reduction => self.tag = merged,
            Some(_) => {}
            None => self.refuse(port, Fault::in_word(tag::word_of(theirs), port.job_size())),
        }
    }

    #[cold]
    fn refuse(&mut self, port: &mut impl Port, fault: Fault) {
        if !self.has_failed() {
            let error = fault.error(|rank| port.host(rank));
            self.lose(port, error);
        }
    }

    /// Notes that a message has not come. Its sender withdraws it on hearing of a revocation.
    #[cold]
    fn lose(&mut self, port: &mut impl Port, error: Error) {
        self.deferred = None;
        self.fail(port.revocation(self.context).unwrap_or(error));
    }

    /// Notes that a message with an absent peer has been withdrawn.
    #[cold]
    fn do_without(&mut self, port: &mut impl Port, peer: Rank, is_receive: bool) {
        let fault = self.fault_of(peer).unwrap_or(Fault::Left(peer));
        if is_receive || fault == Fault::Mismatch {
            self.refuse(port, fault);
        }
    }

    fn fault_of(&self, peer: Rank) -> Option<Fault> {
        self.absent.iter().find(|it| it.0 == peer).map(|it| it.1)
    }

    /// Collects the round's messages. Returns whether all have finished.
    #[inline(never)]
    fn finish_messages(&mut self, port: &mut impl Port) -> bool {
        while let Some(&Pending { id, peer, expected }) = self.pending.last() {
            while self.listener != OpId::NONE && self.take_offer(port) {}
            let outcome = match port.take_success(id) {
                Some(status) => Some(Ok(status)),
                None => {
                    port.collect(id).map(|completion| completion.outcome.map(|(_, status)| status))
                }
            };
            match (outcome, expected) {
                (Some(Ok(status) | Err(Error::Truncated { status, .. })), Some(len)) => {
                    self.check(port, status, len)
                }
                (Some(Err(Error::Cancelled)), _) => self.do_without(port, peer, expected.is_some()),
                (Some(Err(error)), Some(_)) => self.lose(port, error),
                // No result depends on whether a receiver is still there.
                (Some(Err(error)), None) if Fault::of(&error) == Fault::Mismatch => {
                    self.fail(error)
                }
                (Some(_), None) => {}
                _ if self.fault_of(peer).is_some() && port.withdraw_unmatched(id) => {
                    self.do_without(port, peer, expected.is_some())
                }
                _ if self.take_offer(port) => continue,
                _ => return false,
            }
            self.pending.pop();
        }
        true
    }

    /// Gives the region that a reduction's message should be received into.
    #[inline(always)]
    fn prepare(&mut self, reduction: Reduction, may_use_ring: bool) -> Region {
        let Reduction { own, into, theirs_first } = reduction;
        let (len, is_in_place) = (into.len, own == into);
        let in_ring = len >= IN_RING && may_use_ring && self.reducer.get().operation.is_some();
        if is_in_place && !in_ring && self.inbox.len() < len {
            grow(&mut self.inbox, len).unwrap_or_else(|error| self.fail(error));
        }
        if self.has_failed() {
            return Region::EMPTY;
        }
        let (own, into) = (self.read(Span { len, ..own }).start(), self.write(into));
        if in_ring {
            // SAFETY: the spans are within their spaces, and a round has only this reduction.
            return unsafe { self.reducer.region((own, into.start(), len), theirs_first) };
        }
        let mut buffer = into;
        if is_in_place {
            // SAFETY: the vector is left alone until the round ends.
            buffer = unsafe { Region::of_mut(&mut self.inbox[..len]) };
        }
        let (left, right) =
            if theirs_first { (buffer.start(), own) } else { (own, buffer.start()) };
        self.deferred = Some(Operands { left, right, into: into.start(), len });
        buffer
    }

    #[inline(always)]
    fn finish_reduction(&mut self) {
        if let Some(operands) = self.deferred.take() {
            // SAFETY: `prepare` has checked the spans, and no message uses them any more.
            unsafe { self.reducer.get().combine(operands) }
        }
        self.note_panic();
    }

    #[inline(always)]
    fn note_panic(&mut self) {
        if self.reducer.get().panic.is_some() {
            self.fail(panicked());
        }
    }

    #[inline(never)]
    fn exchange_faces(&mut self, port: &mut impl Port) {
        for nth in 0..self.faces.len() {
            let Face { peer, region, is_outgoing } = self.faces[nth];
            if is_outgoing {
                self.send(port, peer, (self.tag, &region), Mode::Standard);
            } else {
                self.recv(port, peer, &region, nth + 1 == self.faces.len());
            }
        }
    }
}

#[cold]
pub(super) fn panicked() -> Error {
    Error::invalid("a reduction's operation has panicked")
}

#[cold]
fn grow(memory: &mut Vec<u8>, len: usize) -> Result<()> {
    *memory = Vec::new();
    let refused = |()| Error::system(format_args!("cannot allocate {len} bytes for a collective"));
    *memory = bytemuck::try_zeroed_vec(len).map_err(refused)?;
    Ok(())
}
