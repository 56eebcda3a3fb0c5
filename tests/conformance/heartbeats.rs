//! Traffic that has nothing to do with a cycle of full budgets does not hide it.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Instant;

use crate::prelude::*;

const BEAT: Tag = Tag(9);

/// Ranks 0 and 1 each send more than a budget before they receive.
fn head_to_head(ep: &mut Endpoint) -> Result<()> {
    let peer = Rank(1 - ep.rank().0);
    (0..3).try_for_each(|nth| ep.send(peer, DATA, &payload(nth, 60 * KIB)))?;
    (0..3).try_for_each(|nth| expect(ep, peer, DATA, nth, 60 * KIB))
}

/// Does `work` while another thread does `beat` several times a tick.
fn beside(
    ep: &mut Endpoint,
    work: impl FnOnce(&mut Endpoint) -> Result<()>,
    mut beat: impl FnMut(&mut Endpoint) -> Result<()> + Send + 'static,
) -> Result<()> {
    let (mut other, (alive, stopped)) = (ep.share()?, channel::<()>());
    let heart = thread::spawn(move || {
        while stopped.recv_timeout(MOMENT) == Err(RecvTimeoutError::Timeout) {
            beat(&mut other)?;
        }
        Ok(())
    });
    work(ep)?;
    drop(alive);
    heart.join().unwrap()
}

fn to_self(ep: &mut Endpoint) -> Result<()> {
    ep.send(ep.rank(), BEAT, &0u8)?;
    ep.recv(ep.rank(), BEAT, &mut 0u8).map(drop)
}

fn small_budget(job: Job) -> Job {
    job.set("NEARWIRE_UNEXPECTED_BUDGET", "128KiB")
}

#[apply(on_each_transport)]
fn a_cycle_ends_though_a_thread_sends_to_its_own_rank(job: Job) {
    small_budget(job).all(2, |ep| match ep.rank() {
        Rank(0) => beside(ep, head_to_head, to_self),
        _ => head_to_head(ep),
    });
}

#[apply(on_each_transport)]
fn a_cycle_ends_though_a_thread_talks_to_a_rank_outside_it(job: Job) {
    const OUTSIDER: Rank = Rank(2);
    small_budget(job).all(3, |ep| match ep.rank() {
        Rank(0) => {
            beside(ep, head_to_head, |ep| {
                ep.send_recv(OUTSIDER, BEAT, &0u8, OUTSIDER, BEAT, &mut 0u8).map(drop)
            })?;
            signal(ep, OUTSIDER)
        }
        OUTSIDER => {
            while ep.recv(Rank(0), Tags::ANY, &mut 0u8)?.tag == BEAT {
                ep.send(Rank(0), BEAT, &0u8)?;
            }
            Ok(())
        }
        _ => head_to_head(ep),
    });
}

/// Rank 0 does `flood` beside a heartbeat, and then signals. Rank 1 wants the signal before `drain`.
fn signal_behind(
    job: Job,
    flood: impl FnOnce(&mut Endpoint) -> Result<()>,
    drain: impl FnOnce(&mut Endpoint) -> Result<()>,
) {
    small_budget(job).all(2, |ep| match ep.rank() {
        Rank(0) => beside(ep, flood, to_self).and_then(|()| signal(ep, Rank(1))),
        _ => hear(ep, Rank(0)).and_then(|()| drain(ep)),
    });
}

#[apply(on_each_transport)]
fn a_cycle_through_a_started_collective_ends(job: Job) {
    let broadcasts = |ep: &mut Endpoint| {
        let (world, mut data) = (ep.world(), payload(0, 60 * KIB));
        (0..3).try_for_each(|_| ep.scope(|it| it.broadcast(&world, Rank(0), &mut data).map(drop)))
    };
    signal_behind(job, broadcasts, broadcasts);
}

#[apply(on_each_transport)]
fn a_cycle_through_an_async_flush_ends(job: Job) {
    let flood = |ep: &mut Endpoint| {
        (0..3).for_each(|nth| post(ep, Rank(1), DATA, payload(nth, 60 * KIB)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { ep.share()?.into_tokio()?.flush().await })
    };
    let drain = |ep: &mut _| (0..3).try_for_each(|nth| expect(ep, Rank(0), DATA, nth, 60 * KIB));
    signal_behind(job, flood, drain);
}

/// As a `select!` with a timer does, it gives up its receive at each beat.
#[apply(on_each_transport)]
fn a_cycle_through_a_receive_that_starts_again_after_each_beat_ends(job: Job) {
    small_budget(job).pair(
        |ep, to| {
            (0..3).try_for_each(|nth| ep.send(to, DATA, &payload(nth, 60 * KIB)))?;
            signal(ep, to)
        },
        |ep, from| {
            loop {
                let mut receive = ep.start_recv_vec::<u8>(from, SIGNAL);
                if ep.wait_timeout(&mut receive, Duration::from_millis(500))?.is_some() {
                    return (0..3).try_for_each(|nth| expect(ep, from, DATA, nth, 60 * KIB));
                }
                to_self(ep)?;
            }
        },
    );
}

/// At every look, another of those calls is among the ones that have been blocked for long.
#[apply(on_each_transport)]
fn a_cycle_ends_beside_calls_that_each_take_seconds(job: Job) {
    let mut calls = std::collections::VecDeque::new();
    let beat = move |ep: &mut Endpoint| {
        let mut call = ep.start_recv_vec::<u8>(ep.rank(), BEAT);
        ep.test(&mut call)?;
        calls.push_back((Instant::now(), call));
        while calls[0].0.elapsed() > Duration::from_millis(2500) {
            ep.send(ep.rank(), BEAT, &0u8)?;
            ep.wait(&mut calls.pop_front().unwrap().1)?;
        }
        Ok(())
    };
    let after_a_while = |ep: &mut _| {
        thread::sleep(Duration::from_secs(1));
        head_to_head(ep)
    };
    small_budget(job).all(2, |ep| match ep.rank() {
        Rank(0) => beside(ep, after_a_while, beat),
        _ => head_to_head(ep),
    });
}

#[apply(on_each_transport)]
fn a_cycle_ends_though_a_handler_is_always_busy(job: Job) {
    let busy = |ep: &mut Endpoint, _| {
        let me = ep.rank();
        let subscription = ep.subscribe::<u8>(me, BEAT, move |poster, message| {
            drop(message.map(|_| poster.start_send(me, BEAT, vec![0u8])));
            thread::sleep(MOMENT);
        })?;
        ep.send(me, BEAT, &0u8)?;
        let mut other = ep.share()?;
        let listener = thread::spawn(move || hear(&mut other, me));
        head_to_head(ep)?;
        ep.cancel(subscription)?;
        signal(ep, me)?;
        listener.join().unwrap()
    };
    small_budget(job).pair(busy, |ep, _| head_to_head(ep));
}
