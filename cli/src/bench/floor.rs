//! The floor: a counter bounced along a ring of cache lines each way, as the barest queue would.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use nearwire::Tag;
use shm_ring::{Mapping, Presence, Segment, descriptor};

use super::pair::Pair;

const LINES: usize = 256;
const BOUNCES: usize = 2000;
/// A wait this long means that the peer is not running.
const SPINS: usize = 20_000;
const SETUP: Tag = Tag(3);

#[repr(align(64))]
struct Line(AtomicU64);

type Rings = [[Line; LINES]; 2];

pub struct Floor {
    segment: Segment,
    mapping: Mapping,
    _presence: Presence,
    turn: u64,
}

impl Floor {
    /// `None` if the two ranks cannot share memory.
    pub fn share(pair: &mut Pair) -> Result<Option<Self>> {
        let segment = if pair.leads { offer(pair) } else { fetch(pair) };
        let Some(segment) = segment? else { return Ok(None) };
        let mapping = segment.map(0, size_of::<Rings>())?;
        mapping.commit(0..mapping.len())?;
        let _presence = segment.hold(pair.leads.into())?;
        Ok(Some(Self { segment, mapping, _presence, turn: 0 }))
    }

    /// Nanoseconds for one line to cross.
    pub fn read(&mut self, leads: bool) -> Result<f64> {
        self.bounce(leads, LINES)?;
        let start = Instant::now();
        self.bounce(leads, BOUNCES)?;
        Ok(start.elapsed().as_nanos() as f64 / (2 * BOUNCES) as f64)
    }

    /// Returns once the other rank has called it too.
    pub fn meet(&mut self, leads: bool) -> Result<()> {
        self.turn += 1;
        let line = |ring: bool| &self.rings()[usize::from(ring)][self.turn as usize % LINES];
        // Release: pairs with the peer's Acquire in `wait`.
        line(!leads).0.store(self.turn, Ordering::Release);
        self.wait(line(leads), self.turn, leads)
    }

    fn rings(&self) -> &Rings {
        // SAFETY: the mapping starts at a page, and is as long as `Rings`. Both processes touch it only
        // through these atomics.
        unsafe { &*self.mapping.as_ptr().cast::<Rings>() }
    }

    fn bounce(&mut self, leads: bool, times: usize) -> Result<()> {
        let turns = self.turn + 1..self.turn + 1 + times as u64;
        self.turn += times as u64;
        let [ping, pong] = self.rings();
        for turn in turns {
            let line = turn as usize % LINES;
            // Each Release pairs with the peer's Acquire in `wait`, as it would in a queue.
            if leads {
                ping[line].0.store(turn, Ordering::Release);
                self.wait(&pong[line], turn, leads)?;
            } else {
                self.wait(&ping[line], turn, leads)?;
                pong[line].0.store(turn, Ordering::Release);
            }
        }
        Ok(())
    }

    #[inline]
    fn wait(&self, line: &Line, turn: u64, leads: bool) -> Result<()> {
        let arrived = || line.0.load(Ordering::Acquire) == turn;
        while !(0..SPINS).any(|_| arrived()) {
            ensure!(self.segment.is_held((!leads).into()) || arrived(), "the other rank has ended");
            thread::yield_now();
        }
        Ok(())
    }
}

fn address(name: u64) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("nearwire-floor/{name:x}"))
}

fn offer(pair: &mut Pair) -> Result<Option<Segment>> {
    let (name, mut connected) = (RandomState::new().hash_one(()), 0u8);
    let listener = UnixListener::bind_addr(&address(name)?)?;
    pair.ep.send_recv(pair.peer, SETUP, &name, pair.peer, SETUP, &mut connected)?;
    let segment = (connected == 1).then(|| hand_over(&listener)).transpose()?;
    pair.barrier()?;
    Ok(segment)
}

fn hand_over(listener: &UnixListener) -> Result<Segment> {
    let (socket, _) = listener.accept()?;
    ensure!(descriptor::same_user(&socket)?, "another user called the floor's socket");
    let segment = Segment::create("nearwire-floor", size_of::<Rings>() as u64)?;
    descriptor::send(&socket, segment.as_fd())?;
    Ok(segment)
}

fn fetch(pair: &mut Pair) -> Result<Option<Segment>> {
    let mut name = 0u64;
    pair.ep.recv(pair.peer, SETUP, &mut name)?;
    let socket = UnixStream::connect_addr(&address(name)?).ok();
    pair.ep.send(pair.peer, SETUP, &u8::from(socket.is_some()))?;
    // The descriptor is sent before this, so no rank waits outside the endpoint.
    pair.barrier()?;
    socket.map(|socket| Ok(Segment::from_fd(descriptor::receive(&socket)?)?)).transpose()
}
