//! Traffic that has nothing to do with a cycle of full budgets does not hide it.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;

use crate::prelude::*;

const BEAT: Tag = Tag(9);

/// Ranks 0 and 1 each send more than a budget before they receive.
fn head_to_head(ep: &mut Endpoint) -> Result<()> {
    let peer = Rank(1 - ep.rank().0);
    (0..3).try_for_each(|nth| ep.send(peer, DATA, &payload(nth, 60 * KIB)))?;
    (0..3).try_for_each(|nth| expect(ep, peer, DATA, nth, 60 * KIB))
}

/// Goes [`head_to_head`] while another thread does `beat` several times a second.
fn beside(ep: &mut Endpoint, beat: fn(&mut Endpoint) -> Result<()>) -> Result<()> {
    let (mut other, (alive, stopped)) = (ep.share()?, channel::<()>());
    let heart = thread::spawn(move || {
        while stopped.recv_timeout(5 * MOMENT) == Err(RecvTimeoutError::Timeout) {
            beat(&mut other)?;
        }
        Ok(())
    });
    head_to_head(ep)?;
    drop(alive);
    heart.join().unwrap()
}

fn small_budget(job: Job) -> Job {
    job.set("NEARWIRE_UNEXPECTED_BUDGET", "128KiB")
}

#[apply(on_each_transport)]
fn a_cycle_ends_though_a_thread_sends_to_its_own_rank(job: Job) {
    small_budget(job).all(2, |ep| match ep.rank() {
        Rank(0) => beside(ep, |ep| {
            ep.send(ep.rank(), BEAT, &0u8)?;
            ep.recv(ep.rank(), BEAT, &mut 0u8).map(drop)
        }),
        _ => head_to_head(ep),
    });
}

#[apply(on_each_transport)]
fn a_cycle_ends_though_a_thread_talks_to_a_rank_outside_it(job: Job) {
    const OUTSIDER: Rank = Rank(2);
    small_budget(job).all(3, |ep| match ep.rank() {
        Rank(0) => {
            beside(ep, |ep| {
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
