//! The rules of matching, as plainly as they can be written.
//!
//! The receives that have not been collected each take the oldest matching message that is left, in
//! the order in which they were posted. That is worked out afresh for every question, so a receive
//! that has been given up leaves no trace.
//!
//! Messages that are still on their way count too. They are the youngest, so they change the match
//! of no receive that could have finished without them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::api::{Rank, Source, Status, Tag, Tags};
use super::payload::payload;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// Counts the messages in the order of their arrival.
    pub number: usize,
    pub source: u32,
    pub tag: u64,
    pub len: usize,
    pub is_synchronous: bool,
}

impl Message {
    pub fn status(&self) -> Status {
        Status { source: Rank(self.source), tag: Tag(self.tag), len: self.len }
    }

    pub fn bytes(&self) -> Vec<u8> {
        payload(self.number, self.len)
    }

    /// Whether `buffer` starts with as much of this message as fits in it.
    pub fn is_in(&self, buffer: &[u8]) -> bool {
        buffer.starts_with(&payload(self.number, self.len.min(buffer.len())))
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, source, tag, len, .. } = self;
        write!(f, "m{number} (rank {source}, tag {tag}, {len} bytes)")
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Receive {
    number: usize,
    pub source: Option<Rank>,
    pub tags: Tags,
    /// A subscription takes every message that matches, and not only the first.
    is_subscription: bool,
}

impl Receive {
    pub fn from(&self) -> Source<'static> {
        self.source.map_or(Source::Any, Source::from)
    }

    fn accepts(&self, message: &Message) -> bool {
        let Status { source, tag, .. } = message.status();
        self.source.is_none_or(|wanted| wanted == source) && self.tags.contains(tag)
    }
}

impl fmt::Debug for Receive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = self.source.map_or("any rank".into(), |rank| format!("rank {rank}"));
        write!(f, "r{} ({source}, {})", self.number, self.tags)
    }
}

#[derive(Default)]
pub struct Reference {
    /// Those that no collected receive has taken, oldest first.
    messages: Vec<Message>,
    /// Those that have been neither collected nor given up, oldest first.
    receives: Vec<Receive>,
    sent: usize,
    posted: usize,
    /// How many messages are known to have arrived.
    arrived: usize,
}

impl Reference {
    /// Adds a message. It may be made a little longer, so that its status tells it from the others.
    pub fn send(&mut self, mut message: Message) -> Message {
        while self.messages.iter().any(|other| other.status() == message.status()) {
            message.len += 1;
        }
        message.number = self.sent;
        self.sent += 1;
        self.messages.push(message);
        message
    }

    pub fn post(&mut self, source: Option<Rank>, tags: Tags, is_subscription: bool) -> Receive {
        let receive = Receive { number: self.posted, source, tags, is_subscription };
        self.posted += 1;
        self.receives.push(receive);
        receive
    }

    /// The messages that `receive` takes if no older receive is given up.
    pub fn matches(&self, receive: Receive) -> Vec<Message> {
        let mut left = self.messages.clone();
        for &it in &self.receives {
            let most = if it.is_subscription { usize::MAX } else { 1 };
            let taken = left.extract_if(.., |message| it.accepts(message)).take(most).collect();
            if it == receive {
                return taken;
            }
        }
        Vec::new()
    }

    pub fn match_of(&self, receive: Receive) -> Option<Message> {
        self.matches(receive).first().copied()
    }

    /// Forgets a receive, which has been collected or given up.
    pub fn remove(&mut self, receive: Receive) {
        self.receives.retain(|&other| other != receive);
    }

    /// Forgets a message, which the program has got for good.
    pub fn take(&mut self, message: Message) {
        self.note_arrival(message);
        self.messages.retain(|&other| other != message);
    }

    pub fn is_posted(&self, receive: Receive) -> bool {
        self.receives.contains(&receive)
    }

    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Notes that `message` has arrived, and so have all older ones.
    pub fn note_arrival(&mut self, message: Message) {
        self.arrived = self.arrived.max(message.number + 1);
    }

    pub fn has_arrived(&self, message: Message) -> bool {
        message.number < self.arrived
    }

    /// The youngest message, unless it is known to have arrived.
    pub fn last_in_flight(&self) -> Option<Message> {
        self.messages.last().copied().filter(|&message| !self.has_arrived(message))
    }
}
