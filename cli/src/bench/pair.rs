//! The two ranks being measured, and the steps that their timed loops share. Both run each loop.
#![forbid(unsafe_code)]

use std::time::Instant;

use anyhow::{Result, ensure};
use nearwire::{Endpoint, Group, Rank, Status, Tag};

use super::floor::Floor;
use super::payload::{Buffer, is_stamped, stamp};

pub const PING: Tag = Tag(1);
pub const ACK: Tag = Tag(u64::MAX);
pub const NOTHING: &[u8] = &[];

/// One of the two ranks being measured.
pub struct Pair<'a> {
    pub(super) ep: &'a mut Endpoint,
    pub(super) peer: Rank,
    /// Whether this rank sends first, and reports.
    pub(super) leads: bool,
    pub(super) group: Group,
    /// Present once it has been shared, if the two can share memory.
    pub(super) floor: Option<Floor>,
}

impl<'a> Pair<'a> {
    /// `group` has the two ranks.
    pub fn new(ep: &'a mut Endpoint, group: Group) -> Self {
        let leads = group.rank() == Rank(0);
        Self { ep, peer: group.members()[usize::from(leads)], leads, group, floor: None }
    }

    /// This rank's in the pair.
    pub(super) fn number(&self) -> usize {
        self.group.rank().index()
    }

    /// Nanoseconds for a bare cache line to cross, if the two share memory.
    pub(super) fn read_floor(&mut self) -> Result<Option<f64>> {
        self.barrier()?;
        self.floor.as_mut().map(|floor| floor.read(self.leads)).transpose()
    }

    /// A barrier that brings nothing of the library's into the caches, if the two share memory.
    pub(super) fn meet_aside(&mut self) -> Result<()> {
        match &mut self.floor {
            Some(floor) => floor.meet(self.leads),
            None => self.barrier(),
        }
    }

    pub(super) fn barrier(&mut self) -> Result<()> {
        Ok(self.ep.barrier(&self.group)?)
    }

    /// The leader's `opinion`, on both ranks.
    pub(super) fn follow_leader(&mut self, opinion: bool) -> Result<bool> {
        let mut opinion = [u8::from(opinion)];
        self.ep.broadcast(&self.group, Rank(0), &mut opinion)?;
        Ok(opinion == [1])
    }

    /// Starts the clock, on both ranks together.
    pub(super) fn start(&mut self) -> Result<Instant> {
        self.barrier()?;
        Ok(Instant::now())
    }

    #[inline]
    pub(super) fn send(&mut self, outbox: &[u8]) -> nearwire::Result<()> {
        self.ep.send(self.peer, PING, outbox)
    }

    #[inline]
    pub(super) fn recv(&mut self, inbox: &mut [u8]) -> nearwire::Result<Status> {
        self.ep.recv(self.peer, PING, inbox)
    }

    pub(super) fn await_ack(&mut self) -> nearwire::Result<()> {
        self.ep.recv(self.peer, ACK, &mut [0u8; 0]).map(drop)
    }

    /// The leader waits for the other rank to get here.
    pub(super) fn ack(&mut self) -> nearwire::Result<()> {
        if self.leads { self.await_ack() } else { self.ep.send(self.peer, ACK, NOTHING) }
    }

    /// Seconds for half a round trip, in which the leader sends `ping` bytes and gets `pong` back.
    pub(super) fn ping_pong(
        &mut self,
        [ping, pong]: [usize; 2],
        repeats: u64,
        send: impl Fn(&mut Self, &[u8]) -> nearwire::Result<()>,
        recv: impl Fn(&mut Self, &mut [u8]) -> nearwire::Result<Status>,
    ) -> Result<f64> {
        let (sent, received) = if self.leads { (ping, pong) } else { (pong, ping) };
        let (mut outbox, mut inbox) = (Buffer::new(sent), Buffer::new(received));
        let (outbox, inbox) = (outbox.bytes(), inbox.bytes());
        let start = self.start()?;
        for turn in 1..repeats + 1 {
            for sends in [self.leads, !self.leads] {
                if sends {
                    stamp(outbox, turn);
                    send(self, outbox)?;
                } else {
                    recv(self, inbox)?;
                    ensure!(is_stamped(inbox, turn), "wrong payload in a ping-pong");
                }
            }
        }
        Ok(each(start, repeats * 2))
    }
}

/// Seconds for each of `count` things done since `start`.
pub fn each(start: Instant, count: u64) -> f64 {
    start.elapsed().as_secs_f64() / count as f64
}
