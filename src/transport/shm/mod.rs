//! The shared-memory transport: one SPSC ring for each ordered pair of ranks on a node.
//!
//! A rank polls only its *hot* rings. The writer of any other rings the reader's doorbell, which
//! makes that ring hot; one that stays idle cools again. Going to sleep is cooling every ring.

mod alarm;
pub(crate) mod meeting;
mod node;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shm_ring::raw::{Doorbell, Reader, Writer, fence};

use super::{Class, Departure, Events, Job, Link, Nap};
use crate::{Error, Rank, Result};
use alarm::Alarm;
pub(crate) use node::Node;
use node::Standing;

/// The most frames taken from one ring in one poll.
const FRAMES_PER_POLL: usize = 64;
/// Room in each ring that only control frames may use.
const CONTROL_ROOM: usize = 1024;
/// The longest frame that shares a cache line with the ring's own word.
const ONE_LINE: usize = 56;
const MIN_FRAGMENT: usize = 2048;
const MAX_FRAGMENT: usize = 32 << 10;
/// Polling this many idle rings costs less than cooling them.
const FEW_RINGS: usize = 4;
const POLLS_PER_COOLING: u32 = 4096;
/// How often the kernel is asked about members whose heartbeat has stopped.
const ROLL_CALL: Duration = Duration::from_millis(250);
/// The longest nap where the heavy fence is refused, so that a bell may be missed.
const UNFENCED_NAP: Duration = Duration::from_millis(2);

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
        fill(&mut frame);
        frame.commit();
        if writer.reader_wants_bell() {
            self.ring(peer, self.node.seat);
        }
        true
    }

    /// After a message of `len` bytes, takes the lines that the `nth` next ones like it will need.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub fn expect_more(&self, peer: Rank, len: usize, nth: std::ops::Range<usize>) {
        if let Some(Some(neighbour)) = self.neighbours.get(peer.index())
            && let Some(writer) = neighbour.writer.as_ref().filter(|_| len < ONE_LINE)
        {
            nth.for_each(|cells| writer.prefetch_ahead(cells));
        }
    }

    /// Looks up to `spins` times for the next frame from `peer`, and removes it if `take` wants it.
    /// It is the `last` if the caller will then return to the program.
    #[inline(always)]
    pub fn take_next<R>(
        &mut self,
        peer: Rank,
        spins: u32,
        last: bool,
        take: impl FnOnce(&[u8]) -> Option<R>,
    ) -> Option<R> {
        let neighbour = self.neighbours.get_mut(peer.index())?.as_mut().filter(|it| it.hot)?;
        neighbour.active = true;
        let reader = neighbour.reader.as_mut()?;
        for _ in 0..spins {
            if let Some(frame) = reader.peek().ok()? {
                // A short message is often answered at once, and the line for that takes as long to
                // fetch as all the work in between.
                if last
                    && frame.len() <= ONE_LINE
                    && let Some(writer) = &neighbour.writer
                {
                    writer.prefetch();
                }
                let taken = take(&frame)?;
                if frame.release() {
                    self.ring(peer, self.room_bell());
                }
                return Some(taken);
            }
        }
        None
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

    pub fn tick(&mut self, now: Instant, events: &mut impl Events) {
        self.node.heartbeat(self.node.seat).fetch_add(1, Relaxed);
        if now >= self.next_roll_call {
            self.next_roll_call = now + ROLL_CALL;
            for neighbour in self.neighbours.iter_mut().flatten().filter(|it| !it.gone) {
                let beat = self.node.heartbeat(neighbour.seat).load(Relaxed);
                let silent = std::mem::replace(&mut neighbour.heartbeat, beat) == beat;
                if silent && !self.node.is_alive(neighbour.seat) {
                    self.node.leave(neighbour.seat, Standing::Dead);
                }
            }
        }
        self.see_off(events);
        if self.hot.len() > 1 {
            self.cool_idle_rings();
        }
    }

    /// Unless this returns `None`, [`end_nap`](Self::end_nap) must follow.
    pub fn prepare_nap(&mut self) -> Option<Nap> {
        if !self.fenced {
            return Some(Nap { descriptor: None, limit: UNFENCED_NAP });
        }
        self.ask_for_room(true);
        if !(self.hot.is_empty() && self.blocked.is_empty()) {
            self.cool(|_| true);
        }
        let has_room = self.blocked.iter().any(|&peer| {
            let Neighbour { writer, refused, .. } = neighbour(&mut self.neighbours, peer);
            writer.as_mut().zip(*refused).is_some_and(|(it, (len, keep))| it.has_room(len, keep))
        });
        if has_room || !self.hot.is_empty() || !self.doorbell.try_sleep() {
            self.forget_refusals();
            return None;
        }
        Some(Nap { descriptor: Some(self.alarm.descriptor()), limit: Duration::MAX })
    }

    pub fn end_nap(&mut self) {
        self.doorbell.wake();
        self.alarm.silence();
        self.forget_refusals();
    }

    /// The peer hears at its next tick.
    pub fn disown(&self, peer: Rank) {
        if let Some(Some(it)) = self.neighbours.get(peer.index()) {
            self.node.disown(it.seat);
        }
    }

    pub fn close(&mut self) {
        self.leave(Standing::Closed);
    }

    /// Those that this rank has talked with hear at once, and the others at their next tick.
    fn leave(&mut self, how: Standing) {
        if self.node.standing(self.node.seat) != Standing::Up {
            return;
        }
        self.node.leave(self.node.seat, how);
        for peer in self.node.ranks() {
            if let Some(Some(it)) = self.neighbours.get(peer.index())
                && !it.gone
                && (it.writer.is_some() || it.reader.is_some())
            {
                self.ring(peer, self.departure_bell());
            }
        }
    }

    fn room_bell(&self) -> usize {
        self.node.roster.len()
    }

    fn departure_bell(&self) -> usize {
        self.node.roster.len() + 1
    }

    #[cold]
    fn ring(&mut self, peer: Rank, bell: usize) {
        if neighbour(&mut self.neighbours, peer).doorbell.ring(bell) {
            self.alarm.wake(peer);
        }
    }

    #[cold]
    fn note_refusal(&mut self, peer: Rank, len: usize, keep_free: usize) {
        let refused = &mut neighbour(&mut self.neighbours, peer).refused;
        if refused.replace((len, keep_free)).is_none() {
            self.blocked.push(peer);
        }
    }

    fn ask_for_room(&mut self, wanted: bool) {
        for &peer in &self.blocked {
            if let Some(writer) = &mut neighbour(&mut self.neighbours, peer).writer {
                writer.set_wants_bell(wanted);
            }
        }
    }

    /// The next flush notes again those that still stand.
    fn forget_refusals(&mut self) {
        self.ask_for_room(false);
        for peer in self.blocked.drain(..) {
            neighbour(&mut self.neighbours, peer).refused = None;
        }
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

    /// Returns whether a member has rung to say that it has left.
    #[inline]
    fn heat_rung_rings(&mut self) -> bool {
        let (mut departure, departure_bell) = (false, self.departure_bell());
        let Self { doorbell, neighbours, node, hot, .. } = self;
        doorbell.answer(|bell| {
            departure |= bell == departure_bell;
            if let Some(peer) = node.roster.get(bell).map(|member| member.rank())
                && let Some(Some(from)) = neighbours.get_mut(peer.index())
                && !(from.hot || from.gone)
            {
                from.reader.get_or_insert_with(|| node.reader(bell)).set_wants_bell(false);
                (from.hot, from.active) = (true, true);
                hot.push(peer);
            }
        });
        departure
    }

    fn cool_idle_rings(&mut self) {
        self.polls = 0;
        let any_idle = self.hot.iter().any(|&peer| !neighbour(&mut self.neighbours, peer).active);
        if self.fenced && any_idle {
            self.cool(|neighbour| !neighbour.active);
        }
        for &peer in &self.hot {
            neighbour(&mut self.neighbours, peer).active = false;
        }
    }

    /// Asks the chosen rings' writers for the bell, then looks once more: after the heavy fence,
    /// either we see a frame or its writer sees the request.
    fn cool(&mut self, chosen: impl Fn(&Neighbour) -> bool) {
        for &peer in &self.hot {
            let it = neighbour(&mut self.neighbours, peer);
            it.hot = !chosen(it);
            if let Some(reader) = it.reader.as_mut().filter(|_| !it.hot) {
                reader.set_wants_bell(true);
            }
        }
        fence::heavy();
        self.hot.retain(|&peer| {
            let it = neighbour(&mut self.neighbours, peer);
            if let Some(reader) = it.reader.as_mut().filter(|reader| !it.hot && !reader.is_empty())
            {
                reader.set_wants_bell(false);
                it.hot = true;
            }
            it.hot
        });
    }

    /// Delivers the last frames of each member that has left, and then the news.
    #[cold]
    fn see_off(&mut self, events: &mut impl Events) -> bool {
        let mut any = false;
        for seat in 0..self.node.roster.len() {
            let peer = self.node.roster[seat].rank();
            if !self.reaches(peer) || neighbour(&mut self.neighbours, peer).gone {
                continue;
            }
            let how = match self.node.standing(seat) {
                Standing::Up if self.node.is_disowned_by(seat) => {
                    Departure::Failed("it has given up on this rank".into())
                }
                Standing::Up => continue,
                Standing::Closed => Departure::Closed,
                Standing::Panicked => {
                    Departure::Failed("it gave up its endpoint in a panic".into())
                }
                Standing::Dead => Departure::Failed("its process has ended".into()),
            };
            // A departure bell taken here may wait for the next tick.
            self.heat_rung_rings();
            self.drain(peer, self.node.layout.ring_capacity, events);
            let it = neighbour(&mut self.neighbours, peer);
            (it.gone, it.hot, it.reader, it.writer) = (true, false, None, None);
            self.hot.retain(|&other| other != peer);
            events.departed(peer, self.host.clone(), how);
            any = true;
        }
        any
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        self.leave(Standing::Panicked);
    }
}

#[inline(always)]
fn neighbour(neighbours: &mut [Option<Box<Neighbour>>], peer: Rank) -> &mut Neighbour {
    neighbours[peer.index()].as_mut().expect("the peer is on this node")
}
