//! A picture of the engine for a person: what it waits for, what it holds, and what it has moved.

use std::fmt;

use super::Protocol;
use super::message::cost;
use super::operation::{Kind, State};
use super::peer::PeerState;
use crate::envelope::Context;
use crate::{Failure, Rank, Tag, Tags, TransportKind};

/// The most operations, and the most messages, that a snapshot lists.
const LISTED: usize = 16;

/// The state of an endpoint at one moment. Printed, it is the body of the stall report.
///
/// Ranks are those of the job.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// How many operations are unfinished.
    pub pending_count: usize,
    /// Up to 16 of them.
    pub pending: Vec<Pending>,
    /// How many messages no receive has matched.
    pub unexpected_count: usize,
    /// The oldest 16 of them.
    pub unexpected: Vec<Waiting>,
    /// How much of the budget they take.
    pub unexpected_bytes: u64,
    /// The part of the budget that each peer may always use. It gets more while there is room.
    pub allowance: u64,
    /// The peers for which our budget has no room for a message of the eager limit.
    pub full_here: Vec<Rank>,
    /// The peers with which this rank has too little credit for such a message.
    pub full_there: Vec<Rank>,
    /// The peers that have failed.
    pub failed: Vec<Failure>,
    /// Messages over shared memory.
    pub shm: Traffic,
    /// Messages over the fabric.
    pub fabric: Traffic,
    /// Messages from this rank to itself.
    pub own: Traffic,
}

/// Counts of messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Handed to the transport.
    pub sent: u64,
    /// Arrived, whether matched or not.
    pub received: u64,
}

/// An unfinished operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pending {
    /// How far it has got.
    pub activity: Activity,
    /// The other rank, or `None` for any.
    pub peer: Option<Rank>,
    /// Its tag, or the tags it accepts.
    pub tags: Tags,
    /// Its context, which is zero outside groups and collectives.
    pub context: u64,
}

/// How far an operation has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// A receive that no message has matched.
    AwaitingMessage,
    /// A send that no receive has matched.
    AwaitingReceive,
    /// A send for which the transport has no room until the peer polls.
    AwaitingRoom,
    /// A matched send.
    Sending,
    /// A matched receive.
    Receiving,
}

/// An unexpected message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waiting {
    /// Its sender.
    pub source: Rank,
    /// Its tag.
    pub tag: Tag,
    /// Its length in bytes.
    pub len: usize,
    /// Its context, which is zero outside groups and collectives.
    pub context: u64,
}

impl Protocol {
    pub fn snapshot(&self, route: impl Fn(Rank) -> Option<TransportKind>) -> Snapshot {
        let pending = self.ops.unfinished().map(|op| {
            let activity = match op.state {
                State::Posted => Activity::AwaitingMessage,
                State::Announced | State::Unacknowledged => Activity::AwaitingReceive,
                State::Queued | State::InFlight => Activity::AwaitingRoom,
                _ if op.kind == Kind::Send => Activity::Sending,
                _ => Activity::Receiving,
            };
            Pending {
                activity,
                peer: op.peer(),
                tags: op.pattern.tags,
                context: op.pattern.context.0,
            }
        });
        let unexpected = self.unexpected.iter().map(|(_, message)| Waiting {
            source: message.envelope.source,
            tag: message.envelope.tag,
            len: message.len,
            context: message.envelope.context.0,
        });
        let mut snapshot = Snapshot {
            pending_count: self.ops.unfinished().count(),
            pending: pending.take(LISTED).collect(),
            unexpected_count: self.unexpected.len(),
            unexpected: unexpected.take(LISTED).collect(),
            allowance: self.budget.allowance,
            failed: self.failures.iter().map(|failure| Failure::clone(failure)).collect(),
            ..Snapshot::default()
        };
        let largest = cost(self.eager_below.saturating_sub(1).min(isize::MAX as usize));
        let free = self.budget.free.max(0) as u64;
        for (rank, peer) in (0..).map(Rank).zip(self.peers.iter()) {
            let traffic = match route(rank) {
                Some(TransportKind::Shm) => &mut snapshot.shm,
                Some(TransportKind::Fabric) => &mut snapshot.fabric,
                None => &mut snapshot.own,
            };
            traffic.sent += peer.messages_sent;
            traffic.received += peer.messages_received;
            snapshot.unexpected_bytes += peer.held;
            if !peer.starved.is_empty() || peer.held > 0 && peer.window - peer.held + free < largest
            {
                snapshot.full_here.push(rank);
            }
            if matches!(peer.state, PeerState::Up)
                && peer.credit < largest.min(peer.link.allowance / 2)
            {
                snapshot.full_there.push(rank);
            }
        }
        snapshot
    }
}

/// Gives a caller's own words, if it has any, for a peer, its tags and their context.
pub(crate) type Describe<'a> = &'a dyn Fn(Option<Rank>, Tags, Context) -> Option<String>;

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, &|_, _, _| None)
    }
}

impl Snapshot {
    pub(crate) fn write(&self, f: &mut dyn fmt::Write, describe: Describe<'_>) -> fmt::Result {
        let pending = self.pending.iter().map(|it| it.line(describe));
        list(f, "pending operations", self.pending_count, pending)?;
        let unexpected = self.unexpected.iter().map(|it| it.line(describe));
        list(f, "unexpected messages", self.unexpected_count, unexpected)?;
        write!(
            f,
            "  budget: {} bytes held, {} reserved for each peer",
            self.unexpected_bytes, self.allowance
        )?;
        if self.full_here.is_empty() && self.full_there.is_empty() {
            write!(f, "; not full")?;
        }
        for rank in self.full_here.iter().take(LISTED) {
            write!(f, "; full for rank {rank}")?;
        }
        for rank in self.full_there.iter().take(LISTED) {
            write!(f, "; full at rank {rank}")?;
        }
        writeln!(f)?;
        for failure in &self.failed {
            writeln!(f, "  {failure}")?;
        }
        let Self { shm, fabric, .. } = self;
        write!(f, "  sent shm={} fabric={}, ", shm.sent, fabric.sent)?;
        write!(f, "received shm={} fabric={}", shm.received, fabric.received)
    }
}

fn list(
    f: &mut dyn fmt::Write,
    what: &str,
    count: usize,
    mut lines: impl ExactSizeIterator<Item = String>,
) -> fmt::Result {
    writeln!(f, "  {what}: {count}")?;
    let more = count.saturating_sub(lines.len());
    lines.try_for_each(|line| writeln!(f, "    {line}"))?;
    if more > 0 { writeln!(f, "    and {more} more") } else { Ok(()) }
}

impl Pending {
    fn line(&self, describe: Describe<'_>) -> String {
        let (what, why) = match self.activity {
            Activity::AwaitingMessage => ("receive from", "no message yet"),
            Activity::AwaitingReceive => ("send to", "no receive yet"),
            Activity::AwaitingRoom => ("send to", "the peer is not polling"),
            Activity::Sending => ("send to", "under way"),
            Activity::Receiving => ("receive from", "under way"),
        };
        format!("{what} {}: {why}", envelope(self.peer, self.tags, self.context, describe))
    }
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.line(&|_, _, _| None))
    }
}

impl Waiting {
    fn line(&self, describe: Describe<'_>) -> String {
        let Self { source, tag, len, context } = *self;
        format!("from {}: {len} bytes", envelope(Some(source), tag.into(), context, describe))
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.line(&|_, _, _| None))
    }
}

fn envelope(peer: Option<Rank>, tags: Tags, context: u64, describe: Describe<'_>) -> String {
    let context = Context(context);
    describe(peer, tags, context).unwrap_or_else(|| {
        let peer = peer.map_or("any rank".into(), |rank| format!("rank {rank}"));
        match context {
            _ if context.is_claimed() => format!("{peer}, {tags}, claimed"),
            _ if context.is_collective() => format!("{peer}, {tags}, in a collective"),
            Context::WORLD => format!("{peer}, {tags}"),
            _ => format!("{peer}, {tags}, in context {:#x}", context.0),
        }
    })
}
