//! Operations that report to a host written in C, through a queue that costs no hash and, once it
//! has grown, no allocation. The queue holds only hints: an entry with nothing to say is skipped.

use super::Protocol;
use super::operation::{Held, Listener, OpId, State};
use crate::{Result, Status};

/// What the operation known as `word` has to say.
pub(crate) struct News {
    pub word: usize,
    pub outcome: Result<Status>,
    /// Whether it goes on, being a wildcard that only reports a peer's failure.
    pub pending: bool,
}

impl Protocol {
    /// Has [`next_news`](Self::next_news) report on `id`, under `word`.
    #[inline(always)]
    pub fn report_to_host(&mut self, id: OpId, word: usize) {
        let op = &mut self.ops[id];
        (op.listener, op.word) = (Listener::Host, word);
        if op.state == State::Done || self.has_failure_for(id) {
            self.ops.news.push_back(id);
        }
    }

    /// The oldest news, if it is a plain success.
    #[inline(always)]
    pub fn next_success(&mut self) -> Option<(usize, Status)> {
        let id = *self.ops.news.front()?;
        let op = self.ops.get(id).filter(|op| op.state == State::Done && op.error.is_none())?;
        let success = (op.word, op.status);
        self.ops.news.pop_front();
        self.ops.release(id).ok().map(|_| success)
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        !self.ops.news.is_empty()
    }

    /// The oldest news. An operation that has finished is forgotten.
    pub fn next_news(&mut self) -> Option<News> {
        loop {
            let id = self.ops.news.pop_front()?;
            let Some(op) = self.ops.get(id) else { continue };
            let word = op.word;
            if op.state == State::Done {
                return Some(News { word, outcome: self.ops.release(id), pending: false });
            } else if let Some(failure) = self.take_failure_for(id) {
                self.ops.news.push_back(id);
                return Some(News { word, outcome: Err(failure), pending: true });
            }
        }
    }

    /// Keeps `held` until the operation `id` is collected.
    pub fn keep_with(&mut self, id: OpId, held: Held) {
        self.ops[id].held = held;
    }

    /// Gives each of the host's wildcards its chance to report a new failure.
    pub(super) fn alert_host(&mut self) {
        let wildcards: Vec<_> = (self.ops.unfinished())
            .filter(|(_, op)| op.listener == Listener::Host && op.peer.is_none())
            .map(|(id, _)| id)
            .collect();
        self.ops.news.extend(wildcards);
    }
}
