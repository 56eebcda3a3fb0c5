//! The sends and receives of one rank in one collective.
//!
//! A rank that meets an error still takes every step, but sends word of the error in place of
//! data. So that reaches everyone who depends on the rank, nobody is left waiting, and no message
//! is left over for the next collective.

use std::sync::Arc;

use bytemuck::Pod;

use crate::buffer::Region;
use crate::engine::{Handle, Mode};
use crate::envelope::Pattern;
use crate::group::{Address, Selector};
use crate::{Error, Failure, Group, Rank, Result, Status, Tag, Tags};

/// The high half of a tag: which collective a message is for, or which error it tells of. The low
/// half of an error is the job's rank of the peer concerned.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Barrier = 1,
    Broadcast,
    Allreduce,
    Allgather,
    Failed,
    Closed,
    Mismatch,
}

impl Kind {
    fn tag(self, rank: Rank) -> Tag {
        Tag((self as u64) << 32 | u64::from(rank.0))
    }
}

pub(super) struct Steps<'a> {
    handle: &'a mut Handle,
    group: &'a Group,
    /// What this rank's messages carry: the collective's tag, until there is an error.
    tag: Tag,
    kind: Kind,
    error: Option<Error>,
}

impl<'a> Steps<'a> {
    #[inline]
    pub fn new(handle: &'a mut Handle, group: &'a Group, kind: Kind) -> Result<Self> {
        if group.members()[group.rank().index()] != handle.rank() {
            return Err(Error::invalid("this group belongs to another endpoint"));
        }
        Ok(Self { handle, group, tag: kind.tag(Rank(0)), kind, error: None })
    }

    pub fn send<T: Pod>(&mut self, to: u32, data: &[T]) {
        let sent = self
            .outgoing(to, data)
            .and_then(|(to, payload)| self.handle.send(&to, &payload, Mode::Standard));
        self.note(sent);
    }

    pub fn recv<T: Pod>(&mut self, from: u32, buffer: &mut [T]) {
        let received =
            self.incoming(from, buffer).and_then(|(from, region)| self.handle.recv(&from, &region));
        self.check(received, size_of_val(buffer));
    }

    #[inline]
    pub fn exchange<T: Pod>(&mut self, (to, data): (u32, &[T]), (from, buffer): (u32, &mut [T])) {
        let outcomes = self.outgoing(to, data).and_then(|(to, payload)| {
            let (from, region) = self.incoming(from, buffer)?;
            self.handle.exchange((&to, &payload), (&from, &region), false)
        });
        let (sent, received) = outcomes.unwrap_or_else(|error| (Ok(()), Err(error)));
        self.check(received, size_of_val(buffer));
        self.note(sent);
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    pub fn outcome(self) -> Result<()> {
        self.error.map_or(Ok(()), Err)
    }

    #[inline(always)]
    fn outgoing<T: Pod>(&self, to: u32, data: &[T]) -> Result<(Address, Region)> {
        let to =
            self.group.at(Rank(to)).address(self.tag, self.handle.rank(), self.handle.size())?;
        // SAFETY: each step's borrow lasts until its blocking call has returned.
        let payload = if self.has_failed() { Region::EMPTY } else { unsafe { Region::of(data) } };
        Ok((Address { context: to.context.collective(), ..to }, payload))
    }

    /// The buffer is taken as bytes, so that a message of any length is received.
    #[inline(always)]
    fn incoming<T: Pod>(&self, from: u32, buffer: &mut [T]) -> Result<(Selector<'static>, Region)> {
        let (context, source) = self.group.at(Rank(from)).resolve(self.handle.size())?;
        let pattern =
            Pattern { context: context.collective(), tags: Tags::ANY, source: Some(source) };
        // SAFETY: as in `outgoing`.
        Ok((pattern.into(), unsafe { Region::of_mut(bytemuck::cast_slice_mut::<T, u8>(buffer)) }))
    }

    #[inline(always)]
    fn check(&mut self, received: Result<Status>, expected: usize) {
        match received {
            Ok(status) if status.tag == self.kind.tag(Rank(0)) && status.len == expected => {}
            Ok(status) | Err(Error::Truncated { status, .. }) => {
                let error = self.error_in(status.tag);
                self.note(error);
            }
            Err(error) => self.note(Err(error)),
        }
    }

    #[cold]
    fn error_in(&mut self, tag: Tag) -> Result<()> {
        let rank = Rank((tag.0 as u32).min(self.handle.size() - 1));
        let mut host = || self.handle.with(|engine| engine.host(rank));
        Err(if tag == Kind::Closed.tag(rank) {
            Error::PeerClosed { rank, host: host()? }
        } else if tag == Kind::Failed.tag(rank) {
            let cause = "another rank lost it during a collective".into();
            Error::PeerFailed(Arc::new(Failure { rank, host: host()?, cause }))
        } else {
            Error::invalid("the ranks disagree on which collective to call, or on its length")
        })
    }

    #[inline(always)]
    fn note(&mut self, outcome: Result<()>) {
        if let (Err(error), None) = (outcome, &self.error) {
            self.tag = match &error {
                Error::PeerFailed(failure) => Kind::Failed.tag(failure.rank),
                Error::PeerClosed { rank, .. } => Kind::Closed.tag(*rank),
                _ => Kind::Mismatch.tag(Rank(0)),
            };
            self.error = Some(error);
        }
    }
}
