//! The shared-memory transport: one SPSC ring for each ordered pair of ranks on a node.

mod alarm;
mod bells;
mod copier;
mod departures;
mod direct;
mod guard;
pub(crate) mod loans;
pub(crate) mod meeting;
mod node;
mod prefetch;

use std::sync::Arc;
use std::time::Instant;

use shm_ring::raw::{Doorbell, Reader, Writer};

use super::{Awaited, Class, Events, Frame, Job, Link, Sleep, Transport};
use crate::buffer::LINE;
use crate::{Error, Rank, Result};
use alarm::Alarm;
use bells::FenceLimit;
use copier::Copier;
pub(crate) use direct::{Exposure, RemoteBuffer};
use loans::Pools;
pub(crate) use node::Node;
use node::Standing;
use prefetch::Prefetcher;

/// The most frames taken from one ring in one poll.
const FRAMES_PER_POLL: usize = 64;
/// Room in each ring that only control frames may use.
const CONTROL_ROOM: usize = 1024;
/// Shorter fragments cost more than it saves for both sides to copy at once.
const MIN_FRAGMENT: usize = 16 << 10;
const MAX_FRAGMENT: usize = 32 << 10;
/// Polling this many idle rings costs less than cooling them.
const FEW_RINGS: usize = 4;
const POLLS_PER_COOLING: u32 = 4096;
/// A rank that no job has.
const NOBODY: Rank = Rank(u32::MAX);

/// Another rank of this node.
struct Neighbour {
    writer: Option<Writer>,
    reader: Option<Reader>,
    prefetcher: Prefetcher,
    copier: Copier,
    doorbell: Doorbell,
    local_rank: usize,
    hot: bool,
    /// Whether a frame has come since the last cooling.
    active: bool,
    /// The length and the room to keep of the last frame that did not fit.
    refused: Option<(usize, usize)>,
    gone: bool,
}

pub(crate) struct Shm {
    /// Indexed by rank.
    neighbours: Vec<Option<Box<Neighbour>>>,
    hot: Vec<Rank>,
    /// The one rank in `hot`, or else [`NOBODY`]. It spares an idle poll a look at the list.
    pub only_hot: Rank,
    /// The neighbours with a refused frame.
    blocked: Vec<Rank>,
    doorbell: Doorbell,
    alarm: Alarm,
    pub node: Node,
    pub pools: Pools,
    job: Job,
    fences: FenceLimit,
    polls: u32,
}

impl Shm {
    pub fn new(node: Node, job: &Job) -> Result<Self> {
        let mut neighbours: Vec<_> = (0..job.size).map(|_| None).collect();
        for (local_rank, member) in node.roster.iter().enumerate() {
            neighbours[member.rank().index()] = Some(Box::new(Neighbour {
                writer: None,
                reader: None,
                prefetcher: Prefetcher::default(),
                copier: Copier::default(),
                doorbell: node.doorbell(local_rank),
                local_rank,
                hot: false,
                active: false,
                refused: None,
                gone: false,
            }));
        }
        neighbours[job.rank.index()] = None;
        let alarm = Alarm::new(job.id, job.rank);
        Ok(Self {
            neighbours,
            hot: Vec::new(),
            only_hot: NOBODY,
            blocked: Vec::new(),
            doorbell: node.doorbell(node.local_rank),
            alarm: alarm
                .map_err(|error| Error::system(format!("cannot open a socket: {error}")))?,
            pools: node.pools()?,
            job: job.clone(),
            fences: FenceLimit::new(node.roster.len(), node.roster.iter().all(|it| it.fenced != 0)),
            polls: 0,
            node,
        })
    }

    /// Leaves every peer to another transport.
    pub fn stand_down(&mut self) {
        self.neighbours.clear();
    }

    #[inline(always)]
    pub fn reaches(&self, peer: Rank) -> bool {
        self.get(peer).is_some()
    }

    #[inline]
    pub fn has_hot_rings(&self) -> bool {
        !self.hot.is_empty()
    }

    #[inline(always)]
    fn get(&self, peer: Rank) -> Option<&Neighbour> {
        self.neighbours.get(peer.index())?.as_deref()
    }

    /// Follows every change to `hot`.
    fn note_hot_rings(&mut self) {
        self.only_hot = if let [only] = self.hot[..] { only } else { NOBODY };
    }

    /// Shows `take` the frames from `peer`, until it has had enough or leaves one. `None` if it has
    /// taken none although there is something to poll for.
    #[inline(always)]
    pub fn take_frames(
        &mut self,
        peer: Rank,
        mut take: impl FnMut(&[u8]) -> Option<bool>,
    ) -> Option<bool> {
        self.read_ring(
            peer,
            #[inline(always)]
            |frame, _| take(frame),
        )
        .ok()?
    }

    #[inline(always)]
    fn read_ring(
        &mut self,
        peer: Rank,
        mut take: impl FnMut(&[u8], &mut Pools) -> Option<bool>,
    ) -> shm_ring::Result<Option<bool>> {
        let Some(Some(from)) = self.neighbours.get_mut(peer.index()) else {
            return Ok(Some(false));
        };
        let Neighbour { reader: Some(reader), writer, prefetcher, active, .. } = &mut **from else {
            return Ok(Some(false));
        };
        let mut left = FRAMES_PER_POLL;
        while left > 0 {
            let Some(frame) = reader.peek()? else {
                if left == FRAMES_PER_POLL {
                    prefetcher.while_waiting(reader);
                }
                return Ok(Some(left < FRAMES_PER_POLL));
            };
            let (len, Some(wants_more)) = (frame.len(), take(&frame, &mut self.pools)) else {
                return Ok((left < FRAMES_PER_POLL).then_some(true));
            };
            let wants_bell = frame.release();
            prefetcher.after_receiving(len, reader, writer);
            (*active, left) = (true, left - 1);
            if wants_bell {
                self.ring(peer, self.room_bell());
                break;
            } else if !wants_more {
                break;
            }
        }
        Ok(Some(true))
    }
}

impl Transport for Shm {
    fn connect(&mut self, peer: Rank) -> Result<Link> {
        let neighbour = neighbour(&mut self.neighbours, peer);
        neighbour.writer = Some(self.node.writer(neighbour.local_rank)?);
        Ok(Link {
            allowance: self.node.roster[neighbour.local_rank].allowance,
            max_payload: (self.node.layout.ring_capacity / 4).min(MAX_FRAGMENT),
            instant: true,
            shares_memory: true,
        })
    }

    fn host(&mut self, _: Rank) -> Arc<str> {
        self.job.host.clone()
    }

    #[inline(always)]
    fn send(&mut self, peer: Rank, class: Class, frame: &Frame<'_>) -> bool {
        let Some(Some(to)) = self.neighbours.get_mut(peer.index()) else { return false };
        let Neighbour { writer: Some(writer), copier, prefetcher, .. } = &mut **to else {
            return false;
        };
        let (len, keep_free) =
            (frame.len(), if class == Class::Control { 0 } else { CONTROL_ROOM });
        let Some(mut room) = writer.reserve(len, keep_free) else {
            self.note_refusal(peer, len, keep_free);
            return false;
        };
        Prefetcher::before_writing(&room);
        frame.write_with(
            &mut room,
            #[inline(always)]
            |payload, out| copier.copy(payload, out),
        );
        room.commit();
        prefetcher.after_sending(len, writer);
        if writer.reader_wants_bell() {
            self.ring(peer, self.node.local_rank);
        }
        true
    }

    fn fragment(&mut self, _: Rank, len: usize) -> usize {
        (len / 4).next_multiple_of(LINE).max(MIN_FRAGMENT)
    }

    #[inline]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        let mut moved =
            self.doorbell.has_rung() && self.heat_rung_rings() && self.report_departures(events);
        for nth in 0..self.hot.len() {
            moved |= self.has_input(self.hot[nth]) && self.poll_peer(self.hot[nth], events);
        }
        if self.hot.len() > FEW_RINGS {
            self.polls += 1;
            if self.polls >= POLLS_PER_COOLING {
                self.cool_idle_rings();
            }
        }
        moved
    }

    #[inline(always)]
    fn has_input(&self, peer: Rank) -> bool {
        self.get(peer).and_then(|it| it.reader.as_ref()).is_some_and(|it| !it.is_idle())
    }

    #[inline(never)]
    fn poll_peer(&mut self, peer: Rank, events: &mut impl Events) -> bool {
        let read = self.read_ring(
            peer,
            #[inline(always)]
            |frame, pools| Some(events.frame(peer, frame, Some(pools))),
        );
        read.map(|moved| moved == Some(true)).unwrap_or_else(|error| {
            let (host, how) = self.give_up_on(peer, error);
            events.departed(peer, host, how);
            true
        })
    }

    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        let has_input = match self.get(self.only_hot).and_then(|it| it.reader.as_ref()) {
            Some(only) => !only.is_idle(),
            None => self.hot.len() > FEW_RINGS || self.hot.iter().any(|&it| self.has_input(it)),
        };
        !has_input && self.doorbell.is_idle()
    }

    fn tick(&mut self, _: Instant, _: &Awaited, events: &mut impl Events) {
        self.call_roll();
        self.report_departures(events);
        if self.hot.len() > 1 {
            self.cool_idle_rings();
        }
    }

    fn prepare_sleep(&mut self) -> Option<Sleep> {
        self.arm_doorbell()
    }

    fn end_sleep(&mut self) {
        self.doorbell.wake();
        self.alarm.silence();
        self.withdraw_requests();
    }

    /// The peer hears at its next tick.
    fn disown(&mut self, peer: Rank) {
        if let Some(it) = self.get(peer) {
            self.node.disown(it.local_rank);
        }
    }

    /// A frame in a ring outlives its sender.
    fn settled(&mut self) -> bool {
        true
    }

    fn close(&mut self) {
        self.leave(Standing::Closed);
    }
}

#[inline(always)]
fn neighbour(neighbours: &mut [Option<Box<Neighbour>>], peer: Rank) -> &mut Neighbour {
    neighbours[peer.index()].as_mut().expect("the peer is on this node")
}
