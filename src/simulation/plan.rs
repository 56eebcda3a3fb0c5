//! A program for each rank of a job, with the message that each receive must get.

use std::collections::VecDeque;
use std::ops::Range;

use crate::envelope::{Context, Envelope, Label, Pattern};
use crate::protocol::Mode;
use crate::{Rank, Status, Tag, Tags};

/// One step of a rank's program. Messages and receives are named by their places in the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    StartSend(usize),
    WaitSend(usize),
    DropSend(usize),
    StartReceive(usize),
    WaitReceive(usize),
    /// Waits in a receive that only this rank's close or death can end.
    Outlive(Rank),
    /// Stays out of the library for this many ticks.
    Compute(u64),
    Close,
    Die,
}

pub struct Message {
    pub from: Rank,
    pub to: Rank,
    pub label: Label,
    pub mode: Mode,
    /// Whether any receive is meant to get it.
    pub wanted: bool,
}

pub struct Receive {
    pub pattern: Pattern,
    /// The message that it must get, or those that race for it.
    pub candidates: Range<usize>,
}

pub struct Plan {
    pub calls: Vec<VecDeque<Call>>,
    pub messages: Vec<Message>,
    pub receives: Vec<Receive>,
}

impl Plan {
    pub fn new(size: u32) -> Self {
        let calls = vec![VecDeque::new(); size as usize];
        Self { calls, messages: Vec::new(), receives: Vec::new() }
    }

    pub fn push(&mut self, rank: Rank, call: Call) {
        self.calls[rank.index()].push_back(call);
    }

    /// Has `from` start a send, and returns the message's name.
    pub fn start_send(&mut self, from: Rank, to: Rank, tag: Tag, len: usize, mode: Mode) -> usize {
        let label = Label { context: Context::WORLD, tag, len };
        self.push(from, Call::StartSend(self.messages.len()));
        self.messages.push(Message { from, to, label, mode, wanted: false });
        self.messages.len() - 1
    }

    /// Has the receiver of `candidates` start a receive, and returns its name.
    pub fn start_receive(&mut self, pattern: Pattern, candidates: Range<usize>) -> usize {
        self.messages[candidates.clone()].iter_mut().for_each(|message| message.wanted = true);
        self.push(self.messages[candidates.start].to, Call::StartReceive(self.receives.len()));
        self.receives.push(Receive { pattern, candidates });
        self.receives.len() - 1
    }
}

impl Message {
    pub fn envelope(&self) -> Envelope {
        self.label.sent_by(self.from)
    }

    pub fn status(&self) -> Status {
        Status { source: self.from, tag: self.label.tag, len: self.label.len }
    }
}

pub fn pattern(source: Option<Rank>, tags: impl Into<Tags>) -> Pattern {
    Pattern { context: Context::WORLD, tags: tags.into(), source }
}
