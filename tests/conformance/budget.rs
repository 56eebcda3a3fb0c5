//! The budget for unexpected messages: it is shared on demand, and it holds while there is no cycle.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nearwire::View;

use crate::prelude::*;

const BUDGET: usize = MIB;
const PIECE: usize = 2000;
/// Enough pieces for several budgets.
const FLOOD: usize = 4 * BUDGET / PIECE;

pub fn tight(job: Job) -> Job {
    job.set("NEARWIRE_UNEXPECTED_BUDGET", BUDGET.to_string())
}

pub fn flood(ep: &mut Endpoint, to: Rank) -> Result<()> {
    (0..FLOOD).try_for_each(|nth| ep.send(to, DATA, &payload(nth, PIECE)))
}

pub fn take_flood(ep: &mut Endpoint, from: Rank) -> Result<()> {
    (0..FLOOD).try_for_each(|nth| expect(ep, from, DATA, nth, PIECE))
}

fn held(ep: &mut Endpoint) -> Result<usize> {
    Ok(ep.snapshot()?.unexpected_bytes as usize)
}

/// Rank 0 only polls now and then, so it is never stalled, and no deadlock is found.
#[apply(on_each_transport)]
fn a_pair_can_use_most_of_the_budget_however_many_ranks_there_are(job: Job) {
    const COUNT: usize = BUDGET / 2 / (40 * KIB) / 2;
    tight(job).all(20, |ep| {
        for sender in [Rank(1), Rank(2), Rank(1)] {
            if ep.rank() == sender {
                hear(ep, Rank(0))?;
                (0..COUNT).try_for_each(|nth| ep.send(Rank(0), DATA, &payload(nth, 40 * KIB)))?;
                cue::give("all are sent");
            } else if ep.rank() == Rank(0) {
                signal(ep, sender)?;
                cue::poll_until(ep, "all are sent")?;
                assert!(held(ep)? <= BUDGET);
                (0..COUNT).try_for_each(|nth| expect(ep, sender, DATA, nth, 40 * KIB))?;
            }
        }
        Ok(())
    });
}

/// Rank 0 waits for any rank, and rank 2 computes before it answers.
#[apply(on_each_transport)]
fn a_flood_stays_within_the_budget_while_its_receiver_waits_for_a_busy_rank(job: Job) {
    tight(job).all(3, |ep| match ep.rank() {
        Rank(0) => {
            ep.recv::<[u8]>(Source::Any, SIGNAL, &mut [])?;
            assert!(held(ep)? <= BUDGET, "{}", ep.snapshot()?);
            take_flood(ep, Rank(1))
        }
        Rank(1) => flood(ep, Rank(0)),
        _ => {
            std::thread::sleep(40 * MOMENT);
            signal(ep, Rank(0))
        }
    });
}

#[apply(on_each_transport)]
fn messages_that_wait_for_a_slow_handler_stay_within_the_budget(job: Job) {
    tight(job).pair(
        |ep, to| {
            flood(ep, to)?;
            (0..2).try_for_each(|_| signal(ep, to))
        },
        |ep, from| {
            let (handled, before) = (Arc::new(AtomicUsize::new(0)), usage::heap());
            let count = handled.clone();
            ep.subscribe(from, DATA, move |_, view: Result<View<u8>>| {
                assert_payload(&view.unwrap(), count.fetch_add(1, Relaxed), PIECE);
                assert!(usage::heap() < before + 2 * BUDGET);
                std::thread::sleep(Duration::from_micros(200));
            })?;
            // A second thread goes on polling while the first runs the handler.
            let mut other = ep.share()?;
            let listener = std::thread::spawn(move || hear(&mut other, from));
            hear(ep, from)?;
            listener.join().unwrap()?;
            while handled.load(Relaxed) < FLOOD {
                ep.progress()?;
            }
            ep.cancel_receives(from, DATA).map(drop)
        },
    );
}

#[test]
fn a_rank_that_only_starts_and_drops_sends_frees_their_buffers() {
    let lengths = || [1000, 200 * KIB].into_iter().flat_map(|len| [len; 100]);
    Job::new(Layout::Shm).pair(
        |ep, to| {
            hear(ep, to)?;
            let mut settled = usize::MAX;
            for (nth, len) in lengths().enumerate() {
                post(ep, to, DATA, payload(nth, len));
                // The receiver is kept two messages behind, so that it never needs a poll from here.
                if nth >= 2 {
                    cue::take(&format!("{} has arrived", nth - 2));
                }
                settled = settled.min(usage::heap());
            }
            assert!(usage::heap() < settled + 2 * MIB);
            Ok(())
        },
        |ep, from| {
            signal(ep, from)?;
            lengths().enumerate().try_for_each(|(nth, len)| {
                expect(ep, from, DATA, nth, len).map(|()| cue::give(&format!("{nth} has arrived")))
            })
        },
    );
}

#[test]
fn a_message_that_exceeds_the_budget_holds_up_no_other_sender() {
    const COUNT: usize = BUDGET / 3 / PIECE;
    tight(Job::new(Layout::Shm)).run(3, &[], |mut ep| {
        let poll =
            |ep: &mut Endpoint| ep.progress().map(|_| std::thread::sleep(Duration::from_millis(1)));
        match ep.rank() {
            Rank(0) => {
                ep.probe(Rank(1), OTHER)?;
                (0..200).try_for_each(|_| poll(&mut ep))?;
                cue::give("one is closing");
                let start = std::time::Instant::now();
                while !cue::is_given("all are sent") {
                    poll(&mut ep)?;
                    let held = ep.snapshot()?.unexpected_bytes;
                    assert!(
                        start.elapsed() < Duration::from_secs(10),
                        "rank 2 waits, with {held} bytes held"
                    );
                }
                expect(&mut ep, Rank(1), OTHER, 0, LARGE)?;
                (0..COUNT).try_for_each(|nth| expect(&mut ep, Rank(2), DATA, nth, PIECE))?;
            }
            Rank(1) => post(&mut ep, Rank(0), OTHER, payload(0, LARGE)),
            _ => {
                cue::take("one is closing");
                (0..COUNT).try_for_each(|nth| ep.send(Rank(0), DATA, &payload(nth, PIECE)))?;
                cue::give("all are sent");
            }
        }
        ep.close()
    });
}

#[test]
fn a_wait_that_times_out_keeps_a_flood_within_the_budget() {
    tight(Job::new(Layout::Shm)).pair(flood, |ep, from| {
        let mut stop = ep.start_recv_vec::<u8>(from, OTHER);
        assert_eq!(ep.wait_timeout(&mut stop, Duration::from_secs(1))?, None);
        assert!(held(ep)? <= BUDGET, "{}", ep.snapshot()?);
        take_flood(ep, from)
    });
}
