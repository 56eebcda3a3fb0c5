//! How an operation ends, and who hears of it.
//!
//! Completion is a state in the operation, which its caller collects. Operations that have a
//! listener are also put on one queue, which callbacks and C programs both read.

use std::task::Waker;

use super::operation::{Held, Kind, Listener, OpId, Operation, State};
use super::{Chore, Protocol};
use crate::{Error, Rank, Result, Status};

/// What an operation has to tell its listener.
pub(crate) struct Completion {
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
        if op.watched {
            self.served = self.served.wrapping_add(1);
        }
        op.has_extra || op.listener != Listener::Nobody
    }
}

impl Protocol {
    #[inline(always)]
    pub(super) fn finish(&mut self, id: OpId) {
        if self.counts.finish(&mut self.ops[id]) {
            self.notify(id);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, id: OpId, error: Error) {
        self.unpost(id);
        self.detector.fruitless += u64::from(matches!(error, Error::Cancelled));
        self.ops.extra_mut(id).error = Some(error);
        self.finish(id);
    }

    /// Finishes a receive that has all the bytes it has room for.
    #[inline(always)]
    pub(super) fn finish_receive(&mut self, id: OpId) {
        let op = &self.ops[id];
        if op.len > op.region.len() && op.kind == Kind::Receive {
            self.fail(id, Error::Truncated { status: op.status(), capacity: op.region.len() });
        } else {
            self.finish(id);
        }
    }

    /// Tells those who wait or listen that `id` has finished, or has a failure to report.
    #[inline(never)]
    pub(super) fn notify(&mut self, id: OpId) {
        match self.ops[id] {
            Operation { listener: Listener::Queue, has_extra: false, .. } => {
                self.completed.push_back(id)
            }
            _ => self.notify_any(id),
        }
    }

    /// Apart from the usual case, so that that saves no registers.
    #[inline(never)]
    fn notify_any(&mut self, id: OpId) {
        if self.ops[id].has_extra {
            let extra = self.ops.extra_mut(id);
            extra.exposure = None;
            extra.wakers.drain(..).for_each(Waker::wake);
        }
        match self.ops[id].listener {
            Listener::Nobody => {}
            Listener::Queue | Listener::Callback | Listener::Subscription => {
                self.completed.push_back(id)
            }
            Listener::Budget => self.chores.push_back(Chore::Fetched(id)),
            Listener::Schedule => self.make_due(self.ops[id].word),
            Listener::Task => self.notify_task(id),
            Listener::Detached => {
                self.note_if_undelivered(id);
                self.ops.remove(id);
            }
        }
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
        !(self.is_finished(id) || self.any_departure)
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
        op.watched = true;
        let peer = op.peer();
        (peer.is_some() || !self.has_failure_for(id)).then_some(peer)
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

    /// Has `waker` woken when [`watch`](Self::watch) changes its answer for `id`.
    pub fn wake_on(&mut self, id: OpId, waker: &Waker) {
        if !self.is_finished(id) {
            let wakers = &mut self.ops.extra_mut(id).wakers;
            if !wakers.iter().any(|other| other.will_wake(waker)) {
                wakers.push(waker.clone());
            }
        }
    }

    /// Undoes [`wake_on`](Self::wake_on).
    pub fn forget_waker(&mut self, id: OpId, waker: &Waker) {
        if self.ops.extra(id).is_some() {
            self.ops.extra_mut(id).wakers.retain(|other| !other.will_wake(waker));
        }
    }

    /// Collects `id` if it has succeeded, and has nothing to give but its status.
    #[inline(always)]
    pub fn collect_plain(&mut self, id: OpId) -> Option<Status> {
        let status =
            self.ops.get(id).filter(|op| op.state == State::Done && !op.has_extra)?.status();
        self.ops.remove(id);
        Some(status)
    }

    /// The outcome of a finished operation, which is then forgotten.
    pub fn collect(&mut self, id: OpId) -> Result<(Held, Status)> {
        let op = self.ops.get(id).filter(|op| op.state == State::Done);
        let taken = || Error::invalid("this operation's outcome has already been taken");
        let status = op.ok_or_else(taken)?.status();
        match self.ops.remove(id) {
            None => Ok((Held::Nothing, status)),
            Some(extra) => extra.error.map_or(Ok((extra.held, status)), Err),
        }
    }

    /// The outcome of `id`, or else a failure that it has to report. With `last`, reporting that
    /// failure ends the operation.
    pub fn take_news(&mut self, id: OpId, last: bool) -> Option<Completion> {
        let word = self.ops.get(id).map_or(0, |op| op.word);
        if !self.is_finished(id) {
            let failure = self.take_failure_for(id)?;
            if !last {
                return Some(Completion { word, outcome: Err(failure), pending: true });
            }
            self.fail(id, failure);
        }
        Some(Completion { word, outcome: self.collect(id), pending: false })
    }

    /// Hands an operation's outcome to `listener`, who knows the operation as `word`.
    #[inline(always)]
    pub fn listen(&mut self, id: OpId, listener: Listener, word: u64) {
        let op = &mut self.ops[id];
        (op.listener, op.word) = (listener, word);
        if op.state == State::Done || self.has_failure_for(id) {
            self.notify(id);
        }
    }

    /// Keeps `memory` for as long as `id` exists.
    pub fn keep_with(&mut self, id: OpId, memory: Box<dyn Send>) {
        self.ops.extra_mut(id).kept = Some(memory);
    }

    /// Lets an operation that nobody will collect run its course. A receive is cancelled if it can be.
    pub fn detach(&mut self, id: OpId, buffer: Box<dyn Send>) {
        if self.exists(id) {
            self.cancel_receive(id);
            self.keep_with(id, buffer);
            self.listen(id, Listener::Detached, 0);
        }
    }

    /// Whether there is output or a completion.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.backlog.len() | self.chores.len() | self.completed.len() != 0
    }

    #[inline(always)]
    pub fn has_completions(&self) -> bool {
        !self.completed.is_empty()
    }

    /// At least as many completions as there are without another poll or post.
    pub fn completions_due(&self) -> usize {
        let set_aside = if self.subscriptions.is_empty() { 0 } else { self.unexpected.len() };
        self.completed.len() + set_aside + self.subscriptions.len() * (self.failures.len() + 2)
    }

    /// Takes the word and the status of the next completion, if that is a plain success.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub fn next_plain_completion(&mut self) -> Option<(u64, Status)> {
        let &id = self.completed.front()?;
        let word = self.ops.get(id).filter(|op| op.listener == Listener::Queue)?.word;
        let status = self.collect_plain(id)?;
        self.completed.pop_front();
        Some((word, status))
    }

    /// `ends` says whether a receive from any source, given its word, ends with a rank's failure.
    #[inline]
    pub fn next_completion(&mut self, ends: impl Fn(u64, Rank) -> bool) -> Option<Completion> {
        loop {
            let id = self.completed.pop_front()?;
            let Some(op) = self.ops.get(id) else { continue };
            let news = match (op.listener, op.kind, op.state) {
                (Listener::Subscription, ..) => self.next_message_of_subscription(id),
                (_, Kind::Subscribe, State::Done) => self.end_of_subscription(id),
                (Listener::Callback, ..) => self.take_news(id, true),
                (_, kind, _) => {
                    let failed = self.unreported_by(id).map(|nth| self.failures[nth].rank);
                    let last =
                        kind != Kind::Subscribe && failed.is_some_and(|it| ends(op.word, it));
                    self.take_news(id, last)
                }
            };
            if let Some(news) = news {
                if self.exists(id) {
                    self.completed.push_back(id);
                }
                return Some(news);
            }
        }
    }
}
