//! Groups of ranks, and the ways to name where a message goes and where it may come from.
#![forbid(unsafe_code)]

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use crate::envelope::{Context, Envelope, Label, Pattern};
use crate::topology::{NodeMap, Topology};
use crate::{Error, Rank, Result, Status, Tag, Tags};

/// Some of the job's ranks, numbered from zero, with a context of their own: a message sent in a
/// group is only ever matched in that group.
///
/// Get one from [`world`](crate::Endpoint::world), [`node`](crate::Endpoint::node),
/// [`duplicate`](crate::Endpoint::duplicate) or [`split`](crate::Endpoint::split). Clones are the
/// same group, which is freed with the last of them.
///
/// ```
/// # use nearwire::{Endpoint, Rank, Tag};
/// # let mut ep = Endpoint::from_env()?;
/// let library = ep.duplicate(&ep.world())?;
/// ep.send(library.at(Rank(0)), Tag(1), b"private")?;
/// assert_eq!(ep.try_probe(Rank(0), Tag(1))?, None);
/// assert_eq!(ep.recv_vec::<u8>(library.any(), Tag(1))?.0, b"private");
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Clone)]
pub struct Group {
    context: Context,
    table: Arc<Table>,
    /// The number of this rank's next collective in it.
    calls: Arc<AtomicU64>,
}

/// Refers to a group without keeping it.
pub(crate) struct WeakGroup {
    context: Context,
    table: Weak<Table>,
    calls: Weak<AtomicU64>,
}

impl WeakGroup {
    pub fn upgrade(&self) -> Option<Group> {
        let (table, calls) = (self.table.upgrade()?, self.calls.upgrade()?);
        Some(Group { context: self.context, table, calls })
    }
}

struct Table {
    /// The job's rank for each of the group's.
    members: Vec<Rank>,
    /// Pairs of the job's rank and the group's, sorted.
    reverse: Vec<(Rank, Rank)>,
    rank: Rank,
    topology: OnceLock<Topology>,
}

impl Group {
    /// `me` is one of `members`, and both are ranks of the job.
    pub(crate) fn new(context: Context, members: Vec<Rank>, me: Rank) -> Self {
        let mut reverse: Vec<_> = members.iter().copied().zip((0..).map(Rank)).collect();
        reverse.sort_unstable();
        let rank = members.iter().position(|&member| member == me).expect("a group has its maker");
        let table = Table { members, reverse, rank: Rank(rank as u32), topology: OnceLock::new() };
        Self { context, table: Arc::new(table), calls: Arc::default() }
    }

    /// The same ranks in another context.
    pub(crate) fn in_context(&self, context: Context) -> Self {
        Self { context, table: self.table.clone(), calls: Arc::default() }
    }

    #[inline]
    pub(crate) fn context(&self) -> Context {
        self.context
    }

    #[inline]
    pub(crate) fn calls(&self) -> &Arc<AtomicU64> {
        &self.calls
    }

    pub(crate) fn downgrade(&self) -> WeakGroup {
        let (table, calls) = (Arc::downgrade(&self.table), Arc::downgrade(&self.calls));
        WeakGroup { context: self.context, table, calls }
    }

    /// Whether one is a clone of the other.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.calls, &other.calls)
    }

    pub(crate) fn topology(&self, nodes: &NodeMap) -> &Topology {
        self.table.topology.get_or_init(|| Topology::new(self.members(), nodes))
    }

    /// Whether this can be a group of rank `me` of a job of `size`.
    #[inline]
    pub(crate) fn is_of(&self, me: Rank, size: u32) -> bool {
        let Table { members, reverse, rank, .. } = &*self.table;
        members[rank.index()] == me && reverse.last().is_some_and(|highest| highest.0.0 < size)
    }

    /// This process's rank in the group.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.table.rank
    }

    /// How many ranks the group has.
    #[inline]
    pub fn size(&self) -> u32 {
        self.table.members.len() as u32
    }

    /// The job's rank of each member, in the group's order.
    pub fn members(&self) -> &[Rank] {
        &self.table.members
    }

    /// The rank in this group of a rank of the job, if it is a member.
    pub fn rank_of(&self, job_rank: Rank) -> Option<Rank> {
        let reverse = &self.table.reverse;
        reverse.binary_search_by_key(&job_rank, |pair| pair.0).ok().map(|nth| reverse[nth].1)
    }

    /// The member `rank`, to send to or receive from.
    pub fn at(&self, rank: Rank) -> Peer<'_> {
        Peer { rank, group: Some(self) }
    }

    /// Any member, to receive from.
    pub fn any(&self) -> Source<'_> {
        Source::AnyIn(self)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

/// One rank: a [`Rank`] of the job converts into this, and [`Group::at`] gives one of a group.
#[derive(Clone, Copy, Debug)]
pub struct Peer<'a> {
    rank: Rank,
    group: Option<&'a Group>,
}

impl From<Rank> for Peer<'_> {
    #[inline]
    fn from(rank: Rank) -> Self {
        Self { rank, group: None }
    }
}

impl Peer<'_> {
    /// The context, and the rank in a job of `size`.
    #[inline(always)]
    pub(crate) fn resolve(self, size: u32) -> Result<(Context, Rank)> {
        let (context, rank) = match self.group {
            None => (Context::WORLD, self.rank),
            Some(group) => match group.members().get(self.rank.index()) {
                Some(&member) => (group.context, member),
                None => return Err(Error::RankOutOfRange { rank: self.rank, size: group.size() }),
            },
        };
        if rank.0 < size { Ok((context, rank)) } else { Err(Error::RankOutOfRange { rank, size }) }
    }

    /// Checks the destination of a send by rank `me` of a job of `size`.
    #[inline(always)]
    pub(crate) fn address(self, tag: Tag, me: Rank, size: u32) -> Result<Address> {
        let (context, to) = self.resolve(size)?;
        Ok(Address { to, context, tag, shown: self.group.map_or(me, Group::rank) })
    }
}

/// Where a send goes. `to` is a rank of the job, and is in range.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub to: Rank,
    pub context: Context,
    pub tag: Tag,
    /// The sender's rank as its status shows it, which is in the group that the caller named.
    pub shown: Rank,
}

impl Address {
    #[inline]
    pub fn label(&self, len: usize) -> Label {
        Label { context: self.context, tag: self.tag, len }
    }

    #[inline]
    pub fn status(&self, len: usize) -> Status {
        Status { source: self.shown, tag: self.tag, len }
    }
}

/// The messages that a receive or a probe asks for, and how its status names their senders.
#[derive(Clone, Copy)]
pub(crate) struct Selector<'a> {
    pub pattern: Pattern,
    /// The rank that the caller gave, if it gave one.
    pub shown: Rank,
    /// The group of a receive from any source.
    pub group: Option<&'a Group>,
}

impl From<Pattern> for Selector<'_> {
    #[inline]
    fn from(pattern: Pattern) -> Self {
        Self { pattern, shown: pattern.source.unwrap_or_default(), group: None }
    }
}

/// Where a message may come from. A [`Rank`], a [`Peer`] and a `&`[`Claim`] convert into this.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// Any rank of the job, outside every group.
    Any,
    /// Any member of a group.
    AnyIn(&'a Group),
    /// One rank.
    Peer(Peer<'a>),
    /// The one message that a claim holds.
    Claimed(&'a Claim),
}

impl From<Rank> for Source<'_> {
    #[inline]
    fn from(rank: Rank) -> Self {
        Self::Peer(rank.into())
    }
}

impl<'a> From<Peer<'a>> for Source<'a> {
    #[inline]
    fn from(peer: Peer<'a>) -> Self {
        Self::Peer(peer)
    }
}

impl<'a> From<&'a Claim> for Source<'a> {
    fn from(claim: &'a Claim) -> Self {
        Self::Claimed(claim)
    }
}

impl<'a> Source<'a> {
    #[inline(always)]
    pub(crate) fn select(self, tags: Tags, size: u32) -> Result<Selector<'a>> {
        let (context, source, tags, shown, group) = match self {
            Self::Any => (Context::WORLD, None, tags, Rank(0), None),
            Self::AnyIn(group) => (group.context, None, tags, Rank(0), Some(group)),
            Self::Peer(peer) => {
                let (context, rank) = peer.resolve(size)?;
                (context, Some(rank), tags, peer.rank, None)
            }
            Self::Claimed(&Claim { envelope, status }) => {
                let (_, rank) = Peer::from(envelope.source).resolve(size)?;
                (envelope.context, Some(rank), tags, status.source, None)
            }
        };
        Ok(Selector { pattern: Pattern { context, tags, source }, shown, group })
    }
}

/// A message that [`claim`](crate::Endpoint::claim) has set aside. Only a receive that gives the
/// claim as its source can match it, and it stays queued until one does.
#[derive(Debug)]
#[must_use = "a claimed message stays queued until it is received"]
pub struct Claim {
    pub(crate) envelope: Envelope,
    pub(crate) status: Status,
}

impl Claim {
    /// The message's source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The message's tag.
    pub fn tag(&self) -> Tag {
        self.status.tag
    }
}
