//! The shared-memory transport: one SPSC ring for each ordered pair of ranks on a node.

mod alarm;
mod bells;
mod departures;
mod express;
pub(crate) mod meeting;
mod node;

use std::sync::Arc;
use std::time::Instant;

use shm_ring::raw::{Doorbell, Reader, Writer};

use super::{Class, Departure, Events, Job, Link};
use crate::{Error, Rank, Result};
use alarm::Alarm;
pub(crate) use express::{Expectation, Then};
pub(crate) use node::Node;

/// The most frames taken from one ring in one poll.
const FRAMES_PER_POLL: usize = 64;
/// Room in each ring that only control frames may use.
const CONTROL_ROOM: usize = 1024;
const MIN_FRAGMENT: usize = 4096;
const MAX_FRAGMENT: usize = 32 << 10;
/// Polling this many idle rings costs less than cooling them.
const FEW_RINGS: usize = 4;
const POLLS_PER_COOLING: u32 = 4096;

/// Another rank of this node.
struct Neighbour {
    writer: Option<Writer>,
    reader: Option<Reader>,
    doorbell: Doorbell,
    seat: usize,
    hot: bool,
    /// Whether a frame has come since the last cooling.
    active: bool,
    /// The length and the room to keep of the last frame that did not fit.
    refused: Option<(usize, usize)>,
    heartbeat: u64,
    gone: bool,
}

pub(crate) struct Shm {
    /// Indexed by rank.
    neighbours: Vec<Option<Box<Neighbour>>>,
    hot: Vec<Rank>,
    /// The neighbours with a refused frame.
    blocked: Vec<Rank>,
    doorbell: Doorbell,
    alarm: Alarm,
    node: Node,
    host: Arc<str>,
    /// Whether the heavy fence reaches every member.
    fenced: bool,
    polls: u32,
    next_roll_call: Instant,
}

impl Shm {
    pub fn new(node: Node, job: &Job) -> Result<Self> {
        let mut neighbours: Vec<_> = (0..job.size).map(|_| None).collect();
        for (seat, member) in node.roster.iter().enumerate().filter(|&(seat, _)| seat != node.seat)
        {
            neighbours[member.rank().index()] = Some(Box::new(Neighbour {
                writer: None,
                reader: None,
                doorbell: node.doorbell(seat),
                seat,
                hot: false,
                active: false,
                refused: None,
                heartbeat: 0,
                gone: false,
            }));
        }
        let alarm = Alarm::new(job.id, job.rank);
        Ok(Self {
            neighbours,
            hot: Vec::new(),
            blocked: Vec::new(),
            doorbell: node.doorbell(node.seat),
            alarm: alarm
                .map_err(|error| Error::system(format!("cannot open a socket: {error}")))?,
            host: job.host.clone(),
            fenced: node.roster.iter().all(|member| member.fenced != 0),
            polls: 0,
            next_roll_call: Instant::now(),
            node,
        })
    }

    /// Leaves every peer to another transport.
    pub fn stand_down(&mut self) {
        self.neighbours.clear();
    }

    #[inline(always)]
    pub fn reaches(&self, peer: Rank) -> bool {
        matches!(self.neighbours.get(peer.index()), Some(Some(_)))
    }

    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.hot.is_empty()
    }

    pub fn host(&self) -> Arc<str> {
        self.host.clone()
    }

    pub fn connect(&mut self, peer: Rank) -> Result<Link> {
        let neighbour = neighbour(&mut self.neighbours, peer);
        neighbour.writer = Some(self.node.writer(neighbour.seat)?);
        Ok(Link {
            allowance: self.node.roster[neighbour.seat].allowance,
            max_payload: (self.node.layout.ring_capacity / 4).min(MAX_FRAGMENT),
            min_fragment: MIN_FRAGMENT,
            instant: true,
            shares_memory: true,
            place_from: usize::MAX,
        })
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        peer: Rank,
        class: Class,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let neighbour = neighbour(&mut self.neighbours, peer);
        let Some(writer) = &mut neighbour.writer else { return false };
        let keep_free = if class == Class::Data { CONTROL_ROOM } else { 0 };
        let Some(mut frame) = writer.reserve(len, keep_free) else {
            self.note_refusal(peer, len, keep_free);
            return false;
        };
        express::take_lines(&frame);
        fill(&mut frame);
        frame.commit();
        if writer.reader_wants_bell() {
            self.ring(peer, self.node.seat);
        }
        true
    }

    #[inline]
    pub fn poll(&mut self, events: &mut impl Events) -> bool {
        let mut moved = self.heat_rung_rings() && self.see_off(events);
        for nth in 0..self.hot.len() {
            let peer = self.hot[nth];
            if neighbour(&mut self.neighbours, peer)
                .reader
                .as_ref()
                .is_some_and(|it| !it.is_empty())
            {
                self.drain(peer, FRAMES_PER_POLL, events);
                moved = true;
            }
        }
        if self.hot.len() > FEW_RINGS {
            self.polls += 1;
            if self.polls >= POLLS_PER_COOLING {
                self.cool_idle_rings();
            }
        }
        moved
    }

    #[inline(never)]
    fn drain(&mut self, peer: Rank, most: usize, events: &mut impl Events) {
        let from = neighbour(&mut self.neighbours, peer);
        let Some(reader) = &mut from.reader else { return };
        from.active = true;
        let mut wants_bell = false;
        for _ in 0..most {
            match reader.peek() {
                Ok(None) => break,
                Ok(Some(frame)) => {
                    events.frame(peer, &frame);
                    wants_bell |= frame.release();
                }
                Err(error) => {
                    (from.reader, from.gone) = (None, true);
                    self.node.disown(from.seat);
                    let cause = Departure::Failed(error.to_string().into());
                    return events.departed(peer, self.host.clone(), cause);
                }
            }
        }
        if wants_bell {
            self.ring(peer, self.room_bell());
        }
    }
}

#[inline(always)]
fn neighbour(neighbours: &mut [Option<Box<Neighbour>>], peer: Rank) -> &mut Neighbour {
    neighbours[peer.index()].as_mut().expect("the peer is on this node")
}
