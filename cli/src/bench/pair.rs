//! The timed loops. Both ranks run each one, and each gives seconds a message.
#![forbid(unsafe_code)]

use std::time::Instant;

use anyhow::{Result, ensure};
use nearwire::{Endpoint, Group, Rank, Tag};

use super::payload::{Buffer, LINE, is_stamped, stamp};
use super::row::{Kind, Row};

const PING: Tag = Tag(1);
const WINDOW: Tag = Tag(2);
const ACK: Tag = Tag(u64::MAX);
const NOTHING: &[u8] = &[];

/// The most memory for one window's buffers.
const WINDOW_BYTES: usize = 256 << 20;

/// One of the two ranks being measured.
pub struct Pair<'a> {
    pub ep: &'a mut Endpoint,
    pub peer: Rank,
    /// Whether this rank sends first, and reports.
    pub leads: bool,
    group: Group,
}

impl<'a> Pair<'a> {
    pub fn new(ep: &'a mut Endpoint, group: Group) -> Self {
        let leads = group.rank() == Rank(0);
        Self { ep, peer: group.members()[usize::from(leads)], leads, group }
    }

    pub fn barrier(&mut self) -> Result<()> {
        Ok(self.ep.barrier(&self.group)?)
    }

    /// The leader's `opinion`, on both ranks.
    pub fn follow_leader(&mut self, opinion: bool) -> Result<bool> {
        let mut opinion = [u8::from(opinion)];
        self.ep.broadcast(&self.group, Rank(0), &mut opinion)?;
        Ok(opinion == [1])
    }

    pub fn time(&mut self, Row { kind, size }: Row, repeats: u64) -> Result<f64> {
        match kind {
            Kind::Latency => self.latency(size, repeats),
            Kind::Rate => self.windows(size, repeats, 64),
            Kind::Stream => self.windows(size, repeats, 16),
            Kind::Posted => self.deep_queue(size, repeats, !self.leads),
            Kind::Early => self.deep_queue(size, repeats, self.leads),
        }
    }

    fn latency(&mut self, len: usize, repeats: u64) -> Result<f64> {
        let (mut outbox, mut inbox) = (Buffer::new(len), Buffer::new(len));
        let (outbox, inbox) = (outbox.bytes(), inbox.bytes());
        self.barrier()?;
        let start = Instant::now();
        for turn in 1..repeats + 1 {
            for sends in [self.leads, !self.leads] {
                if sends {
                    stamp(outbox, turn);
                    self.ep.send(self.peer, PING, outbox)?;
                } else {
                    self.ep.recv(self.peer, PING, inbox)?;
                    ensure!(is_stamped(inbox, turn), "wrong payload in a ping of {len} bytes");
                }
            }
        }
        Ok(each(start, repeats * 2))
    }

    fn windows(&mut self, len: usize, repeats: u64, window: usize) -> Result<f64> {
        let stride = len.max(1).next_multiple_of(LINE);
        let window = (WINDOW_BYTES / stride).clamp(1, window);
        let mut buffer = Buffer::new(stride * window);
        let (buffer, peer) = (buffer.bytes(), self.peer);
        self.barrier()?;
        let start = Instant::now();
        for turn in 1..repeats + 1 {
            let slots = buffer.chunks_exact_mut(stride).map(|slot| &mut slot[..len]);
            if self.leads {
                self.ep.scope(|scope| {
                    for (value, slot) in (turn..).zip(slots) {
                        stamp(slot, value);
                        scope.send(peer, WINDOW, slot)?;
                    }
                    Ok(())
                })?;
                self.await_ack()?;
            } else {
                self.ep.scope(|scope| {
                    for slot in slots {
                        scope.recv(peer, WINDOW, slot)?;
                    }
                    Ok(())
                })?;
                for (value, slot) in (turn..).zip(buffer.chunks_exact(stride)) {
                    ensure!(is_stamped(&slot[..len], value), "wrong payload in a window");
                }
                self.ep.send(peer, ACK, NOTHING)?;
            }
        }
        Ok(each(start, repeats * window as u64))
    }

    /// The rank that goes `first` starts all its operations before the other starts any, which
    /// then takes the tags in reverse.
    fn deep_queue(&mut self, depth: usize, repeats: u64, first: bool) -> Result<f64> {
        let mut values = vec![u64::MAX; depth];
        let (peer, sends) = (self.peer, self.leads);
        self.barrier()?;
        let start = Instant::now();
        for turn in 0..repeats {
            if !first {
                self.await_ack()?;
            }
            let mut slots = values.iter_mut().enumerate();
            self.ep.scope(|scope| {
                while let Some((tag, value)) = if first { slots.next() } else { slots.next_back() }
                {
                    let tag = tag as u64;
                    if sends {
                        *value = tag + turn;
                        scope.send(peer, Tag(tag), value)?;
                    } else {
                        *value = u64::MAX;
                        scope.recv(peer, Tag(tag), value)?;
                    }
                }
                first.then(|| scope.send(peer, ACK, NOTHING)).transpose()
            })?;
            ensure!((turn..).zip(&values).all(|(a, &b)| a == b), "wrong payload in a deep queue");
            self.barrier()?;
        }
        Ok(each(start, repeats * depth as u64))
    }

    fn await_ack(&mut self) -> nearwire::Result<()> {
        self.ep.recv(self.peer, ACK, &mut [0u8; 0]).map(drop)
    }
}

fn each(start: Instant, messages: u64) -> f64 {
    start.elapsed().as_secs_f64() / messages as f64
}
