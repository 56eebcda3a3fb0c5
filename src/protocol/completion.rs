//! How an operation ends, and who hears of it.
//!
//! Completion is a state in the operation, which stays until its outcome is collected. Whoever must
//! hear of it is told through one queue. The engine reads the entries at its front, for schedules
//! and for sleeping threads and tasks. The rest are the program's, which reads them as callbacks or in C.

use std::collections::VecDeque;
use std::task::Waker;

use super::Protocol;
use super::cancel::Orphaned;
use super::frame::{Header, Notice};
use super::operation::{Held, Kind, Listener, OpId, Operation, State};
use crate::buffer::Region;
use crate::envelope::Pattern;
use crate::{Error, Group, Rank, Result, Status};

/// An entry of the completion queue.
pub(crate) enum Event {
    /// The operation in this slot has a waker, and something to report.
    Wake(u32),
    /// An operation of the schedule with this key has finished.
    Resume(usize),
    /// A peer has asked about a schedule, or answered.
    Notice(Box<(Rank, Notice)>),
    /// A peer has departed, a revocation has come, or an operation of an agreement has finished.
    Recover,
    /// The operation that kept this owner has ended.
    Release(Box<Waker>),
    /// This operation may have a [`Completion`] for the program.
    Report(OpId),
}

/// What an operation has to tell its listener.
pub(crate) struct Completion {
    /// What the program knows the operation by, if it reads the queue.
    pub word: u64,
    pub outcome: Result<(Held, Status)>,
    /// Whether the operation goes on: it is a subscription, or is only reporting a peer's failure.
    pub pending: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    /// How many operations have finished.
    pub finished: u64,
    /// How many times one that a caller has waited for has finished, or got a failure to report.
    pub served: u64,
}

impl Counts {
    /// Finishes `op`, and returns whether anybody must be [notified](Protocol::notify).
    #[inline(always)]
    pub fn finish(&mut self, op: &mut Operation) -> bool {
        op.state = State::Done;
        self.finished = self.finished.wrapping_add(1);
        op.flags.must_notify
    }

    /// Queues what those who wait or listen for `op` must hear, and returns whether a caller waits.
    #[inline(always)]
    pub fn tell(&mut self, op: &mut Operation, queue: &mut VecDeque<Event>) -> bool {
        if std::mem::take(&mut op.flags.has_waker) {
            queue.push_front(Event::Wake(op.id.slot()));
        }
        match op.listener {
            Listener::Queue(_) | Listener::Subscription(_) => queue.push_back(Event::Report(op.id)),
            Listener::Schedule(key) => queue.push_front(Event::Resume(key)),
            Listener::Recovery => queue.push_front(Event::Recover),
            _ => {}
        }
        self.served = self.served.wrapping_add(op.flags.watched.into());
        op.flags.watched
    }
}

impl Protocol {
    #[inline(always)]
    pub fn finish(&mut self, id: OpId) {
        if self.counts.finish(&mut self.ops[id]) {
            self.notify(id);
        }
    }

    #[cold]
    pub fn fail(&mut self, id: OpId, error: Error) {
        if self.ops[id].state == State::Posted {
            self.posted.remove(&mut self.ops.all, id.slot());
        }
        self.detector.fruitless += u64::from(matches!(error, Error::Cancelled));
        self.ops.extra_mut(id).error = Some(self.explain(self.ops[id].pattern.context, error));
        self.finish(id);
    }

    /// Fails a receive that has taken its message.
    #[cold]
    pub(super) fn lose(&mut self, id: OpId, error: Error) {
        self.ops.extra_mut(id).is_lost = error != Error::Cancelled;
        self.fail(id, error);
    }

    /// Finishes a receive that has all the bytes it has room for.
    #[inline(always)]
    pub(super) fn finish_receive(&mut self, id: OpId) {
        let op = &self.ops[id];
        if op.is_truncated() {
            self.lose(
                id,
                Error::Truncated { status: self.ops.status(id), capacity: op.region.len() },
            );
        } else {
            self.finish(id);
        }
    }

    /// Tells those who wait or listen that `id` has finished, or has a failure to report.
    #[inline(never)]
    pub(super) fn notify(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        self.counts.tell(op, &mut self.completions);
        if let Some(extra) = &mut op.extra {
            extra.exposure = None;
        }
        if op.kind == Kind::Transfer {
            self.end_transfer(id);
        } else if op.listener == Listener::Detached {
            self.forget(id);
        }
    }

    /// An operation that stands for others of `group`, and that its caller finishes.
    pub fn start_compound(&mut self, group: &Group) -> OpId {
        let op = self.ops.start(Kind::Compound, Pattern::default(), Region::EMPTY);
        op.message = Status { source: group.members()[group.rank().index()], ..Status::default() };
        let id = op.id;
        self.ops.extra_mut(id).group = Some(group.clone());
        id
    }

    pub fn send_notice(&mut self, to: Rank, notice: Notice) {
        self.answer(to, Header::Notice(notice));
    }

    /// Whether `id` has yet to be collected.
    #[inline(always)]
    pub fn exists(&self, id: OpId) -> bool {
        self.ops.get(id).is_some()
    }

    /// Whether `id` is finished, or already collected.
    #[inline(always)]
    pub fn is_finished(&self, id: OpId) -> bool {
        self.ops.get(id).is_none_or(|op| op.state == State::Done)
    }

    /// Whether `id` is unfinished, with no failure anywhere that it might have to report.
    #[inline(always)]
    pub fn is_surely_pending(&self, id: OpId) -> bool {
        !(self.is_finished(id) || self.obstacles > 0)
    }

    /// Whether `id` is a receive, a probe or a claim.
    pub fn is_receive(&self, id: OpId) -> bool {
        self.ops.get(id).is_some_and(|op| op.kind.is_receive())
    }

    /// Whether `id` stands for other operations, and is unfinished.
    pub fn is_compound(&self, id: OpId) -> bool {
        self.ops.get(id).is_some_and(|op| op.kind == Kind::Compound && op.state != State::Done)
    }

    /// Whether a wait for `id` would now give an error.
    #[inline]
    pub fn has_failed(&self, id: OpId) -> bool {
        self.ops.extra(id).is_some_and(|it| it.error.is_some()) || self.has_failure_for(id)
    }

    /// Whether a wait for `id` would return now. If not, a poll will stop once it finishes.
    #[inline(always)]
    pub fn watch(&mut self, id: OpId) -> bool {
        self.watch_peer(id).is_none()
    }

    /// As [`watch`](Self::watch), but gives the rank to wait for, or else `None`. That rank is
    /// itself `None` if it may be any.
    #[inline(always)]
    pub fn watch_peer(&mut self, id: OpId) -> Option<Option<Rank>> {
        let op = self.ops.get_mut(id).filter(|op| op.state != State::Done)?;
        (op.flags.watched, op.flags.must_notify) = (true, true);
        let peer = op.pattern.source;
        (peer.is_some() || !self.has_failure_for(id)).then_some(peer)
    }

    /// Whether a wait for `id` would return now. If not, an [`Event::Wake`] will say when.
    #[inline(always)]
    pub fn wake_when_ready(&mut self, id: OpId) -> bool {
        self.is_finished(id) || self.has_failure_for(id) || {
            let flags = &mut self.ops[id].flags;
            (flags.has_waker, flags.must_notify) = (true, true);
            false
        }
    }

    /// Changes whenever [`watch`](Self::watch) may have changed its answer.
    #[inline(always)]
    pub fn served(&self) -> u64 {
        self.counts.served
    }

    /// Changes whenever an operation finishes.
    pub fn finished(&self) -> u64 {
        self.counts.finished
    }

    /// Has the next poll take only one unexpected message from a ring.
    #[inline(always)]
    pub fn want_one_message(&mut self) {
        self.finished_at_stop = self.counts.finished.wrapping_sub(1);
    }

    /// Collects `id` if it has succeeded, and has nothing to give but its status.
    #[inline(always)]
    pub fn collect_plain(&mut self, id: OpId) -> Option<Status> {
        self.ops.remove_plain(id)
    }

    /// The same for as many of `ids` in turn as allow it, or have been collected. Returns how many.
    pub fn collect_all_plain(&mut self, ids: &[OpId]) -> usize {
        self.ops.remove_all_plain(ids)
    }

    /// Collects the outcome of `id`, or else gives a failure that it has to report. With `last`,
    /// reporting that failure ends the operation.
    pub fn collect(&mut self, id: OpId, last: bool) -> Option<Completion> {
        let Some(op) = self.ops.get(id) else {
            let taken = Error::invalid("this operation's outcome has already been taken");
            return Some(Completion { word: 0, outcome: Err(taken), pending: false });
        };
        let word = if let Listener::Queue(word) = op.listener { word } else { 0 };
        if op.state != State::Done {
            let failure = self.take_failure_for(id)?;
            if !last {
                return Some(Completion { word, outcome: Err(failure), pending: true });
            }
            self.fail(id, failure);
        }
        let (status, (error, held)) = (self.ops.status(id), self.ops.remove(id));
        let outcome = error.map_or(Ok((held, status)), Err);
        Some(Completion { word, outcome, pending: false })
    }

    /// Hands an operation's outcome to `listener`.
    #[inline(always)]
    pub fn listen(&mut self, id: OpId, listener: Listener) {
        let op = &mut self.ops[id];
        (op.listener, op.flags.must_notify) = (listener, true);
        if op.state == State::Done || self.has_failure_for(id) {
            self.notify(id);
        }
    }

    /// Keeps `memory` for as long as `id` exists.
    pub fn keep_with(&mut self, id: OpId, memory: Box<dyn Send>) {
        if self.exists(id) {
            self.ops.extra_mut(id).kept = Some(Orphaned::Other(memory));
        }
    }

    /// Whether there is output or a completion.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.backlog.len() | self.deferred.len() | self.completions.len() != 0
    }

    /// The next entry that is the engine's own.
    #[inline(always)]
    pub fn peek_event(&self) -> Option<&Event> {
        self.completions.front().filter(|event| !matches!(event, Event::Report(_)))
    }

    #[inline(always)]
    pub fn take_event_if(&mut self, chosen: impl FnOnce(&Event) -> bool) -> Option<Event> {
        self.completions.front().is_some_and(chosen).then(|| self.completions.pop_front())?
    }

    /// Whether there are entries for the program.
    #[inline(always)]
    pub fn has_completions(&self) -> bool {
        matches!(self.completions.back(), Some(Event::Report(_)))
    }

    /// At least as many completions as there are without another poll or post.
    pub fn completions_due(&self) -> usize {
        let set_aside = if self.subscriptions.is_empty() { 0 } else { self.unexpected.len() };
        self.completions.len() + set_aside + self.subscriptions.len() * (self.failures.len() + 2)
    }

    /// Takes the word and the status of the next completion, if that is a plain success.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub fn next_plain_completion(&mut self) -> Option<(u64, Status)> {
        let &Event::Report(id) = self.completions.front()? else { return None };
        let Listener::Queue(word) = self.ops.get(id)?.listener else { return None };
        let status = self.collect_plain(id)?;
        // It owns nothing, and a drop would look at its kind again.
        std::mem::forget(self.completions.pop_front());
        Some((word, status))
    }

    /// The program's next completion, once the engine has taken its own. `ends` says whether a
    /// receive from any source, given its word, ends with a rank's failure.
    #[inline]
    pub fn next_completion(&mut self, ends: impl Fn(u64, Rank) -> bool) -> Option<Completion> {
        while let Some(&Event::Report(id)) = self.completions.front() {
            self.completions.pop_front();
            let Some(op) = self.ops.get(id) else { continue };
            let completion = match (op.listener, op.kind) {
                (Listener::Subscription(of), _) => self.next_message_of(of, id),
                (_, Kind::Subscribe) if op.state == State::Done => self.end_of_subscription(id),
                (Listener::Queue(word), kind) => {
                    let failed = self.unreported_by(id).map(|nth| self.failures[nth].rank);
                    self.collect(
                        id,
                        kind != Kind::Subscribe && failed.is_some_and(|it| ends(word, it)),
                    )
                }
                _ => None,
            };
            if completion.is_some() {
                if self.exists(id) {
                    self.completions.push_back(Event::Report(id));
                }
                return completion;
            }
        }
        None
    }
}
