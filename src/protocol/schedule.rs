//! What the protocol does for the engine's schedules. Each has an operation that stands for all of
//! it, and is put on an agenda when an operation that it waits for has finished.
//!
//! An agenda counts as output, so the tests that every poll makes anyway are enough to find it.

use super::frame::Header;
use super::operation::{Kind, OpId};
use super::{Chore, Protocol};
use crate::buffer::Region;
use crate::envelope::{Context, Envelope, Pattern};
use crate::{Group, Rank, Result};

/// A question or an answer about the collective that is number `call` in `context`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Notice {
    pub context: Context,
    pub call: u64,
    pub word: u32,
    pub is_answer: bool,
}

#[derive(Default)]
pub(super) struct Agenda {
    /// The schedules that can go on, by the words under which they listen.
    due: Vec<u64>,
    notices: Vec<(Rank, Notice)>,
}

impl Protocol {
    /// An operation that only [`finish_schedule`](Self::finish_schedule) finishes.
    pub fn start_schedule(&mut self, group: &Group) -> OpId {
        let pattern = Pattern { source: None, ..Envelope::default().into() };
        let op = self.ops.start(Kind::Schedule, pattern, group.rank(), Region::EMPTY);
        op.len = 0;
        let id = op.id;
        self.ops.extra_mut(id).group = Some(group.clone());
        id
    }

    pub fn finish_schedule(&mut self, id: OpId, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.finish(id),
            Err(error) => self.fail(id, error),
        }
    }

    #[inline]
    pub fn has_agenda(&self) -> bool {
        !(self.agenda.due.is_empty() && self.agenda.notices.is_empty())
    }

    pub fn next_due_schedule(&mut self) -> Option<u64> {
        self.agenda.due.pop()
    }

    pub fn next_notice(&mut self) -> Option<(Rank, Notice)> {
        self.agenda.notices.pop()
    }

    pub fn send_notice(&mut self, to: Rank, notice: Notice) {
        self.answer(to, Header::Notice(notice));
    }

    /// Drops the unexpected messages that match `pattern`, which nothing will ever receive.
    pub fn discard_all(&mut self, pattern: Pattern) {
        while self.unexpected.find(&pattern).is_some() {
            let id = self.post_recv(&pattern.into(), super::Landing::buffer(Region::EMPTY));
            self.listen(id, super::Listener::Detached, 0);
        }
    }

    pub(super) fn make_due(&mut self, word: u64) {
        self.remind_once();
        self.agenda.due.push(word);
    }

    /// Like a token, a notice is no sign of progress.
    pub(super) fn on_notice(&mut self, from: Rank, notice: Notice) {
        self.remind_once();
        self.agenda.notices.push((from, notice));
        self.detector.arrivals += 1;
    }

    fn remind_once(&mut self) {
        if !self.has_agenda() {
            self.chores.push_back(Chore::Remind);
        }
    }
}
