//! The timed loops for what programs do. Each does the same work and makes the same checks as its
//! namesake in benches/peers/patterns.c, so change the two together.
#![forbid(unsafe_code)]

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use nearwire::{Rank, Source, Strided, Tag, Tags, op};

use super::pair::{ACK, NOTHING, PING, Pair, each};
use super::payload::{Buffer, LINE, Lengths, is_stamped, stamp};

const WINDOW: usize = 32;

pub fn posted_ping(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    let (mut outbox, mut inbox) = (Buffer::new(len), Buffer::new(len));
    let (outbox, inbox, peer, leads) = (outbox.bytes(), inbox.bytes(), pair.peer, pair.leads);
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        pair.ep.scope(|scope| {
            scope.recv(peer, PING, inbox)?;
            if leads {
                stamp(outbox, turn);
                scope.send(peer, PING, outbox)?;
            }
            Ok(())
        })?;
        ensure!(is_stamped(inbox, turn), "wrong payload in a ping-pong");
        if !leads {
            stamp(outbox, turn);
            pair.send(outbox)?;
        }
    }
    Ok(each(start, repeats * 2))
}

pub fn any_ping(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    pair.ping_pong([len; 2], repeats, Pair::send, |pair, inbox| {
        pair.ep.recv(Source::Any, Tags::ANY, inbox)
    })
}

pub fn sync_ping(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    let ssend = |pair: &mut Pair, outbox: &[u8]| pair.ep.ssend(pair.peer, PING, outbox);
    pair.ping_pong([len; 2], repeats, ssend, Pair::recv)
}

pub fn probe_ping(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    pair.ping_pong([len; 2], repeats, Pair::send, |pair, inbox| {
        let claim = pair.ep.claim(pair.peer, PING)?;
        pair.ep.recv(&claim, Tags::ANY, inbox)
    })
}

pub fn reply(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    Ok(2.0 * pair.ping_pong([16, len], repeats, Pair::send, Pair::recv)?)
}

pub fn exchange(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    faces(pair, len, repeats, 1)
}

pub fn halo(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    faces(pair, len, repeats, 6)
}

/// Each two faces are opposite, and half as long as the two before. A face receives what the peer
/// sends from the opposite one.
fn faces(pair: &mut Pair, len: usize, repeats: u64, count: usize) -> Result<f64> {
    let mut buffers = [(); 2].map(|()| Buffer::new(count * len.next_multiple_of(LINE)));
    let [mut outboxes, mut inboxes] = buffers.each_mut().map(|buffer| {
        let slots = buffer.slots(count).into_iter().enumerate();
        slots.map(|(face, slot)| &mut slot[..(len >> (face / 2)) & !7]).collect::<Vec<_>>()
    });
    let (peer, opposite) = (pair.peer, u64::from(count > 1));
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        pair.ep.scope(|scope| {
            for (face, inbox) in (0..).zip(&mut inboxes) {
                scope.recv(peer, Tag(face ^ opposite), *inbox)?;
            }
            for (face, outbox) in (0..).zip(&mut outboxes) {
                stamp(outbox, turn + face);
                scope.send(peer, Tag(face), *outbox)?;
            }
            Ok(())
        })?;
        for (face, inbox) in (0..).zip(&inboxes) {
            ensure!(is_stamped(inbox, turn + (face ^ opposite)), "wrong payload in an exchange");
        }
    }
    Ok(each(start, repeats))
}

pub fn persistent(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    let (ep, peer, mut requests) = (&mut *pair.ep, pair.peer, Vec::new());
    let buffer = |face: u64| vec![u8::MAX; (len >> (face / 2)) & !7];
    for face in 0..6 {
        requests.push(ep.persistent_recv(peer, Tag(face ^ 1), buffer(face))?);
    }
    for face in 0..6 {
        requests.push(ep.persistent_send(peer, Tag(face), buffer(face))?);
    }
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        let (receives, sends) = requests.split_at_mut(6);
        pair.ep.start_all(receives)?;
        for (face, send) in (0..).zip(sends) {
            stamp(send.buffer_mut().unwrap_or_default(), turn + face);
            pair.ep.start(send)?;
        }
        pair.ep.finish_all(&mut requests)?;
        for (face, receive) in (0..6).zip(&requests) {
            let is_right = receive.buffer().is_some_and(|it| is_stamped(it, turn + (face ^ 1)));
            ensure!(is_right, "wrong payload in a persistent exchange");
        }
    }
    Ok(each(start, repeats))
}

pub fn column(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    strided(pair, len, repeats, 8, 1024 + 8)
}

pub fn face(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    strided(pair, len, repeats, 512, 4096 + 64)
}

fn strided(pair: &mut Pair, len: usize, repeats: u64, block: usize, stride: usize) -> Result<f64> {
    let count = len / block;
    let (mut outbox, mut inbox) = (Buffer::new(count * stride), Buffer::new(count * stride));
    let (outbox, inbox, peer) = (outbox.bytes(), inbox.bytes(), pair.peer);
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        outbox.chunks_exact_mut(stride).for_each(|row| stamp(&mut row[..block], turn));
        let sent = Strided::new(outbox, block, &[(count, stride)])?;
        let mut received = Strided::new_mut(inbox, block, &[(count, stride)])?;
        pair.ep.send_recv(peer, PING, &sent, peer, PING, &mut received)?;
        let right = inbox.chunks_exact(stride).all(|row| is_stamped(&row[..block], turn));
        ensure!(right, "wrong payload in a strided exchange");
    }
    Ok(each(start, repeats))
}

pub fn oneway(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    let mut buffer = Buffer::new(len);
    let buffer = buffer.bytes();
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        if pair.leads {
            stamp(buffer, turn);
            pair.send(buffer)?;
        } else {
            pair.recv(buffer)?;
            ensure!(is_stamped(buffer, turn), "wrong payload in a stream");
        }
    }
    pair.ack()?;
    Ok(each(start, repeats))
}

/// Both ranks draw the same lengths, but every receive has room for the `longest`.
pub fn mixed(pair: &mut Pair, longest: usize, repeats: u64) -> Result<f64> {
    let mut buffer = Buffer::new(WINDOW * longest.next_multiple_of(LINE));
    let (mut slots, mut lens, mut lengths) = (buffer.slots(WINDOW), [0; WINDOW], Lengths(1));
    let (peer, leads) = (pair.peer, pair.leads);
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        pair.ep.scope(|scope| {
            for (tag, (slot, len)) in (0..).zip(slots.iter_mut().zip(&mut lens)) {
                *len = lengths.draw_over(longest, 10);
                if leads {
                    stamp(&mut slot[..*len], turn + tag);
                    scope.send(peer, Tag(tag), &slot[..*len])?;
                } else {
                    scope.recv(peer, Tag(tag), &mut slot[..longest])?;
                }
            }
            Ok(())
        })?;
        if !leads {
            for (value, (slot, &len)) in (turn..).zip(slots.iter().zip(&lens)) {
                ensure!(is_stamped(&slot[..len], value), "wrong payload in a mixed window");
            }
        }
        pair.ack()?;
    }
    Ok(each(start, repeats * WINDOW as u64))
}

pub fn wildcard(pair: &mut Pair, depth: usize, repeats: u64) -> Result<f64> {
    let (mut values, peer) = (vec![u64::MAX; depth], pair.peer);
    let start = pair.start()?;
    for turn in 0..repeats {
        if pair.leads {
            pair.await_ack()?;
            for tag in (0..depth as u64).rev() {
                pair.ep.send(peer, Tag(tag), &(tag + turn))?;
            }
        } else {
            pair.ep.scope(|scope| {
                for (tag, value) in (0..).zip(&mut values) {
                    scope.recv(Source::Any, Tag(tag), value)?;
                }
                scope.send(peer, ACK, NOTHING)
            })?;
            ensure!((turn..).zip(&values).all(|(a, &b)| a == b), "wrong payload in a wildcard");
        }
    }
    pair.ack()?;
    Ok(each(start, repeats * depth as u64))
}

/// Tests the first of the `posted` receives, or probes if there is none.
pub fn idle(pair: &mut Pair, posted: usize, repeats: u64) -> Result<f64> {
    let post = |_| pair.ep.start_recv(Source::Any, PING, Vec::<u8>::new());
    let mut requests: Vec<_> = (0..posted).map(post).collect();
    let start = pair.start()?;
    for _ in 0..repeats {
        let found = match requests.first_mut() {
            Some(request) => pair.ep.test(request)?,
            None => pair.ep.try_probe(Source::Any, PING)?,
        };
        ensure!(found.is_none(), "found a message that nobody sent");
    }
    let seconds = each(start, repeats);
    pair.barrier()?;
    (0..posted).try_for_each(|_| pair.send(NOTHING))?;
    pair.ep.wait_all(&mut requests, None)?;
    Ok(seconds)
}

pub fn to_self(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    let rank = pair.ep.rank();
    steps(pair, len, repeats, |pair, outbox, inbox, turn| {
        stamp(outbox, turn);
        pair.ep.send_recv(rank, PING, outbox, rank, PING, inbox)?;
        Ok(is_stamped(inbox, turn))
    })
}

pub fn barrier(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    steps(pair, len, repeats, |pair, _, _, _| pair.ep.barrier(&pair.group).map(|()| true))
}

pub fn allreduce(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    steps(pair, len & !7, repeats, |pair, outbox, inbox, turn| {
        stamp(outbox, turn + u64::from(!pair.leads));
        pair.ep.allreduce_into(
            &pair.group,
            cast_slice(outbox),
            cast_slice_mut(inbox),
            op::sum::<u64>,
        )?;
        Ok(is_stamped(inbox, 2 * turn + 1))
    })
}

pub fn broadcast(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    steps(pair, len, repeats, |pair, buffer, _, turn| {
        stamp(buffer, turn + u64::from(!pair.leads));
        pair.ep.broadcast(&pair.group, Rank(turn as u32 % 2), buffer)?;
        Ok(is_stamped(buffer, turn + turn % 2))
    })
}

pub fn allgather(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    let other = usize::from(pair.leads);
    steps(pair, 2 * len, repeats, |pair, outbox, inbox, turn| {
        stamp(&mut outbox[..len], turn + u64::from(!pair.leads));
        pair.ep.allgather_into(&pair.group, &outbox[..len], inbox)?;
        Ok(is_stamped(&inbox[other * len..][..len], turn + other as u64))
    })
}

pub fn alltoall(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    let other = usize::from(pair.leads);
    steps(pair, 2 * len, repeats, |pair, outbox, inbox, turn| {
        stamp(&mut outbox[..len], turn + u64::from(!pair.leads));
        stamp(&mut outbox[len..], turn + u64::from(!pair.leads));
        pair.ep.alltoall(&pair.group, outbox, inbox)?;
        Ok(is_stamped(&inbox[other * len..][..len], turn + other as u64))
    })
}

/// Times a `step` that takes two buffers and the turn, and says whether its result was right.
pub fn steps(
    pair: &mut Pair,
    len: usize,
    repeats: u64,
    mut step: impl FnMut(&mut Pair, &mut [u8], &mut [u8], u64) -> nearwire::Result<bool>,
) -> Result<f64> {
    let (mut outbox, mut inbox) = (Buffer::new(len), Buffer::new(len));
    let (outbox, inbox) = (outbox.bytes(), inbox.bytes());
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        ensure!(step(pair, outbox, inbox, turn)?, "wrong payload in a collective or a self-send");
    }
    Ok(each(start, repeats))
}
