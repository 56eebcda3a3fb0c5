//! The timed loops for traffic in which no two turns are alike, or the caches are cold. Each does the
//! same work and makes the same checks as its namesake in benches/peers/irregular.c, so change the two
//! together.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use nearwire::op::{self, Located};
use nearwire::{Gather, Rank, Scatter, Source, Tag, Tags};

use super::pair::{PING, Pair, each};
use super::patterns::steps;
use super::payload::{Buffer, LINE, Lengths, is_stamped, stamp};

const POSTED: u64 = 16;
/// A rank that polls sends at most this many messages more than it has received.
const AHEAD: u64 = 8;
/// A pass over this many bytes leaves nothing else in a core's caches.
const SWEPT: usize = 2 << 20;

pub fn jitter(pair: &mut Pair, most: usize, repeats: u64) -> Result<f64> {
    let mut lengths = Lengths(7);
    bounce(pair, most, repeats, || lengths.draw(most))
}

/// A send that returns before it is received is nearwire's usual one.
pub fn buffered(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    bounce(pair, len, repeats, || len)
}

fn bounce(
    pair: &mut Pair,
    most: usize,
    repeats: u64,
    mut len: impl FnMut() -> usize,
) -> Result<f64> {
    let (mut outbox, mut inbox) = (Buffer::new(most), Buffer::new(most));
    let (outbox, inbox) = (outbox.bytes(), inbox.bytes());
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        for sends in [pair.leads, !pair.leads] {
            let (len, tag) = (len(), Tag(turn % 64));
            if sends {
                stamp(&mut outbox[..len], turn);
                pair.ep.send(pair.peer, tag, &outbox[..len])?;
            } else {
                pair.ep.recv(pair.peer, tag, inbox)?;
                ensure!(is_stamped(&inbox[..len], turn), "wrong payload in a ping-pong");
            }
        }
    }
    Ok(each(start, repeats * 2))
}

pub fn farm(pair: &mut Pair, most: usize, repeats: u64) -> Result<f64> {
    let (mut buffer, mut lengths) = (Buffer::new(most), Lengths(3));
    let buffer = buffer.bytes();
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        for (sends, most) in [(!pair.leads, 64), (pair.leads, most)] {
            let len = lengths.draw(most);
            if sends {
                stamp(&mut buffer[..len], turn);
                pair.ep.send(pair.peer, Tag(turn % 8), &buffer[..len])?;
            } else {
                let found = pair.ep.probe(Source::Any, Tags::ANY)?;
                let inbox = &mut buffer[..found.len];
                pair.ep.recv(found.source, found.tag, inbox)?;
                ensure!(is_stamped(inbox, turn), "wrong payload in a task farm");
            }
        }
    }
    Ok(each(start, repeats))
}

pub fn wait_any(pair: &mut Pair, most: usize, repeats: u64) -> Result<f64> {
    polled(pair, most, repeats, false)
}

pub fn test_some(pair: &mut Pair, most: usize, repeats: u64) -> Result<f64> {
    polled(pair, most, repeats, true)
}

fn polled(pair: &mut Pair, most: usize, repeats: u64, is_both_ways: bool) -> Result<f64> {
    let (mut outbox, mut lengths) = (Buffer::new(most), Lengths(5));
    let (outbox, timeout) = (outbox.bytes(), is_both_ways.then_some(Duration::ZERO));
    let [to_send, to_get] =
        [pair.leads, !pair.leads].map(|it| repeats * u64::from(it || is_both_ways));
    let inboxes = vec![vec![u8::MAX; most]; to_get.min(POSTED) as usize];
    let start = pair.start()?;
    let post = |inbox| pair.ep.start_recv(Source::Any, PING, inbox);
    let (mut requests, mut sent, mut got) = (Vec::from_iter(inboxes.into_iter().map(post)), 0, 0);
    while sent < to_send || got < to_get {
        if sent < to_send && (!is_both_ways || sent < got + AHEAD) {
            let len = lengths.draw(most);
            stamp(&mut outbox[..len], len as u64);
            pair.send(&outbox[..len])?;
            sent += 1;
        }
        while let Some(nth) = pair.ep.wait_any(&requests, timeout)? {
            let mut request = requests.swap_remove(nth);
            let len = pair.ep.wait(&mut request)?.len;
            let mut inbox = request.into_buffer().unwrap_or_default();
            ensure!(is_stamped(&inbox[..len], len as u64), "wrong payload among posted receives");
            (inbox[0], got) = (u8::MAX, got + 1);
            if got + (requests.len() as u64) < to_get {
                requests.push(pair.ep.start_recv(Source::Any, PING, inbox));
            }
        }
    }
    pair.ack()?;
    Ok(each(start, repeats))
}

pub fn sweep(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    let mut faces = [len, len / 24 * 8].map(Buffer::new);
    let mut faces = faces.each_mut().map(Buffer::bytes);
    let start = pair.start()?;
    for turn in 0..repeats {
        for (tag, face) in (0..).map(Tag).zip(&mut faces) {
            if pair.leads == (turn / 5).is_multiple_of(2) {
                stamp(face, turn + 1);
                pair.ep.send(pair.peer, tag, *face)?;
            } else {
                pair.ep.recv(pair.peer, tag, *face)?;
                ensure!(is_stamped(face, turn + 1), "wrong payload in a wavefront");
            }
        }
    }
    Ok(each(start, repeats))
}

/// What a rank does besides exchanging faces.
#[derive(Clone, Copy, PartialEq)]
enum Work {
    Nothing,
    /// It empties its caches before, which is not timed, and takes a sum after.
    Before,
    /// It passes over other data while the faces are under way.
    Meanwhile,
}

pub fn cold(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    faces(pair, len, repeats, 3, Work::Before)
}

pub fn overlap(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    faces(pair, len, repeats, 1, Work::Meanwhile)
}

pub fn bulk(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    faces(pair, len, repeats, 1, Work::Nothing)
}

/// On a ring of two, the peer is both neighbours.
pub fn neighbours(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    faces(pair, len, repeats, 2, Work::Nothing)
}

fn faces(pair: &mut Pair, len: usize, repeats: u64, count: usize, work: Work) -> Result<f64> {
    let mut buffers = [(); 2].map(|()| Buffer::new(count * len.next_multiple_of(LINE)));
    let [mut outboxes, mut inboxes] = buffers.each_mut().map(|buffer| {
        buffer.slots(count).into_iter().map(|slot| &mut slot[..len]).collect::<Vec<_>>()
    });
    let mut field = Buffer::new(if work == Work::Nothing { 0 } else { SWEPT.max(2 * len) });
    let (field, peer, mut took) = (field.bytes(), pair.peer, Duration::ZERO);
    pair.barrier()?;
    for turn in 1..repeats + 1 {
        if work == Work::Before {
            pass_over(&mut field[..SWEPT]);
            pair.meet_aside()?;
        }
        let (start, passes) = (Instant::now(), 1 + (turn as usize + pair.number()) % 2);
        pair.ep.scope(|scope| {
            for (face, inbox) in (0..).zip(&mut inboxes) {
                scope.recv(peer, Tag(face), *inbox)?;
            }
            for (face, outbox) in (0..).zip(&mut outboxes) {
                stamp(outbox, turn + face);
                scope.send(peer, Tag(face), *outbox)?;
            }
            if work == Work::Meanwhile {
                pass_over(&mut field[..passes * len]);
            }
            Ok(())
        })?;
        let is_right = (turn..).zip(&inboxes).all(|(value, inbox)| is_stamped(inbox, value));
        ensure!(is_right, "wrong payload in an exchange");
        if work == Work::Before {
            let mut sum = [0];
            pair.ep.allreduce_into(
                &pair.group,
                cast_slice(&inboxes[0][..8]),
                &mut sum,
                op::sum::<u64>,
            )?;
            ensure!(sum == [2 * turn], "wrong sum after an exchange");
        }
        took += start.elapsed();
    }
    Ok(took.as_secs_f64() / repeats as f64)
}

/// Changes a byte of each cache line.
fn pass_over(field: &mut [u8]) {
    field.iter_mut().step_by(LINE).for_each(|byte| *byte = byte.wrapping_add(1));
    std::hint::black_box(field);
}

pub fn indexed(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    // Each run has a gap before it, and a length. Both are in words.
    let (mut runs, mut lengths, mut total) = (Vec::new(), Lengths(11), 0);
    while total < len {
        runs.push([800, 200].map(|most| lengths.draw(most) / 8));
        total += 8 * runs[runs.len() - 1][1];
    }
    let mut buffers = [(); 2].map(|()| Buffer::new(8 * runs.as_flattened().iter().sum::<usize>()));
    let [mut outgoing, mut incoming] = buffers.each_mut().map(|buffer| {
        let mut rest: &mut [u64] = cast_slice_mut(buffer.bytes());
        let cut = |&[gap, len]: &[usize; 2]| Some(&mut rest.split_off_mut(..gap + len)?[gap..]);
        runs.iter().map_while(cut).collect::<Vec<_>>()
    });
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        outgoing.iter_mut().for_each(|run| run[0] = turn);
        let sent = outgoing.iter().fold(Gather::new(), |all, run| all.and(run));
        let mut got = incoming.iter_mut().fold(Scatter::new(), |all, run| all.and(run));
        pair.ep.send_recv(pair.peer, PING, &sent, pair.peer, PING, &mut got)?;
        drop(got);
        ensure!(incoming.iter().all(|run| run[0] == turn), "wrong payload in an indexed exchange");
    }
    Ok(each(start, repeats))
}

pub fn alltoallv(pair: &mut Pair, most: usize, repeats: u64) -> Result<f64> {
    let (me, mut lengths) = (pair.number(), Lengths(13));
    steps(pair, 2 * most, repeats, |pair, outbox, inbox, turn| {
        let lens = [(); 2].map(|()| lengths.draw(most));
        outbox.chunks_exact_mut(lens[me]).take(2).for_each(|it| stamp(it, turn + me as u64));
        pair.ep.alltoallv(&pair.group, outbox, &[lens[me]; 2], inbox, &lens)?;
        Ok(has_block_of(1 - me, inbox, lens, turn))
    })
}

pub fn allgatherv(pair: &mut Pair, most: usize, repeats: u64) -> Result<f64> {
    let (me, mut lengths) = (pair.number(), Lengths(13));
    steps(pair, 2 * most, repeats, |pair, outbox, inbox, turn| {
        let lens = [(); 2].map(|()| lengths.draw(most));
        stamp(&mut outbox[..lens[me]], turn + me as u64);
        pair.ep.allgatherv(&pair.group, &outbox[..lens[me]], inbox, &lens)?;
        Ok(has_block_of(1 - me, inbox, lens, turn))
    })
}

fn has_block_of(rank: usize, inbox: &[u8], lens: [usize; 2], turn: u64) -> bool {
    is_stamped(&inbox[rank * lens[0]..][..lens[rank]], turn + rank as u64)
}

pub fn started_allreduce(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    let (mut input, mut output) = (vec![0u64; len / 8], vec![0; len / 8]);
    let start = pair.start()?;
    for turn in 1..repeats + 1 {
        stamp(cast_slice_mut(&mut input), turn + pair.number() as u64);
        let mut request = pair.ep.start_allreduce_into(&pair.group, input, output, op::sum);
        pair.ep.wait(&mut request)?;
        (input, output) = request.into_buffers().unwrap_or_default();
        ensure!(is_stamped(cast_slice(&output), 2 * turn + 1), "wrong sum of a request");
    }
    Ok(each(start, repeats))
}

/// It has one item, whatever the row's size.
pub fn maxloc(pair: &mut Pair, _: usize, repeats: u64) -> Result<f64> {
    let me = pair.number() as u64;
    steps(pair, 0, repeats, |pair, _, _, turn| {
        let mut best = [Located::new(((turn + me) % 2) as f64, me as i64)];
        pair.ep.allreduce(&pair.group, &mut best, op::maxloc)?;
        Ok(best[0].location as u64 == (turn + 1) % 2)
    })
}

pub fn in_place(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    steps(pair, len & !7, repeats, |pair, data, _, turn| {
        stamp(data, turn + pair.number() as u64);
        pair.ep.allreduce(&pair.group, cast_slice_mut(data), op::sum::<u64>)?;
        Ok(is_stamped(data, 2 * turn + 1))
    })
}

pub fn reduce(pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
    steps(pair, len & !7, repeats, |pair, input, output, turn| {
        let root = Rank(turn as u32 % 2);
        stamp(input, turn + pair.number() as u64);
        pair.ep.reduce(
            &pair.group,
            root,
            cast_slice(input),
            cast_slice_mut(output),
            op::sum::<u64>,
        )?;
        Ok(pair.group.rank() != root || is_stamped(output, 2 * turn + 1))
    })
}

pub fn split(pair: &mut Pair, _: usize, repeats: u64) -> Result<f64> {
    steps(pair, 0, repeats, |pair, _, _, _| {
        let reversed = pair.ep.split(&pair.group, 0, pair.leads.into())?;
        pair.ep.barrier(&reversed).map(|()| reversed.rank() != pair.group.rank())
    })
}
