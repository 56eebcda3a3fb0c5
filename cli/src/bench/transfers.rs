//! The timed loops for latency, rate, bandwidth and deep queues. Each gives seconds a message.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nearwire::Tag;

use super::pair::{ACK, NOTHING, PING, Pair, each};
use super::payload::{Buffer, LINE, is_stamped, stamp};

const WINDOW: Tag = Tag(2);

pub const RATE_WINDOW: usize = 64;
pub const STREAM_WINDOW: usize = 16;

/// The most memory for one window's buffers.
const WINDOW_BYTES: usize = 256 << 20;

pub fn latency(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    pair.ping_pong([len; 2], repeats, Pair::send, Pair::recv)
}

pub fn rate(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    windows(pair, len, repeats, RATE_WINDOW)
}

pub fn stream(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    windows(pair, len, repeats, STREAM_WINDOW)
}

pub fn posted(pair: &mut Pair, depth: usize, repeats: u64) -> Result<f64> {
    deep_queue(pair, depth, repeats, !pair.leads)
}

pub fn early(pair: &mut Pair, depth: usize, repeats: u64) -> Result<f64> {
    deep_queue(pair, depth, repeats, pair.leads)
}

pub fn wake(pair: &mut Pair, millis: usize, repeats: u64) -> Result<f64> {
    let mut waited = Duration::ZERO;
    for _ in 0..repeats {
        if pair.leads {
            // A rank that sleeps by the clock must be met at any moment of its sleep.
            let micros = millis as u64 * 1000;
            std::thread::sleep(Duration::from_micros(fastrand::u64(micros..micros * 9 / 8)));
            let start = Instant::now();
            pair.send(NOTHING)?;
            pair.ack()?;
            waited += start.elapsed();
        } else {
            pair.recv(&mut [])?;
            pair.ack()?;
        }
    }
    Ok(waited.as_secs_f64() / repeats as f64)
}

/// How far apart a window's buffers of `len` bytes lie, and how many of the `most` it has.
pub fn window_layout(len: usize, most: usize) -> (usize, usize) {
    let stride = len.max(1).next_multiple_of(LINE);
    (stride, (WINDOW_BYTES / stride).clamp(1, most))
}

fn windows(pair: &mut Pair, len: usize, repeats: u64, most: usize) -> Result<f64> {
    let (stride, window) = window_layout(len, most);
    let mut buffer = Buffer::new(stride * window);
    let (buffer, peer) = (buffer.bytes(), pair.peer);
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        let slots = buffer.chunks_exact_mut(stride).map(|slot| &mut slot[..len]);
        if pair.leads {
            pair.ep.scope(|scope| {
                for (value, slot) in (turn..).zip(slots) {
                    stamp(slot, value);
                    scope.send(peer, WINDOW, slot)?;
                }
                Ok(())
            })?;
            pair.await_ack()?;
        } else {
            pair.ep.scope(|scope| {
                for slot in slots {
                    scope.recv(peer, WINDOW, slot)?;
                }
                Ok(())
            })?;
            for (value, slot) in (turn..).zip(buffer.chunks_exact(stride)) {
                ensure!(is_stamped(&slot[..len], value), "wrong payload in a window");
            }
            pair.ep.send(peer, ACK, NOTHING)?;
        }
    }
    Ok(each(start, repeats * window as u64))
}

/// The rank that goes `first` starts all its operations before the other starts any, which
/// then takes the tags in reverse.
fn deep_queue(pair: &mut Pair, depth: usize, repeats: u64, first: bool) -> Result<f64> {
    let mut values = vec![u64::MAX; depth];
    let (peer, sends) = (pair.peer, pair.leads);
    let start = pair.start()?;
    for turn in 0..repeats {
        if !first {
            pair.await_ack()?;
        }
        let mut slots = values.iter_mut().enumerate();
        pair.ep.scope(|scope| {
            while let Some((tag, value)) = if first { slots.next() } else { slots.next_back() } {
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
        pair.barrier()?;
    }
    Ok(each(start, repeats * depth as u64))
}

pub fn loan(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    let (words, start) = (len / 8, pair.start()?);
    for turn in 0..repeats {
        for sends in [pair.leads, !pair.leads] {
            if sends {
                let mut loan = pair.ep.loan::<u64>(words)?;
                loan[0] = turn;
                pair.ep.send_loan(pair.peer, PING, loan)?;
            } else {
                let view = pair.ep.recv_view::<u64>(pair.peer, PING)?;
                ensure!(view.len() == words && view[0] == turn, "wrong payload in a loan");
            }
        }
    }
    Ok(each(start, repeats * 2))
}
