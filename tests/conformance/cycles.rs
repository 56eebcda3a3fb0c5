//! A program that would end with unlimited buffering ends, however its ranks wait.

use std::thread::sleep;

use crate::budget::{flood, take_flood, tight};
use crate::prelude::*;

const NAP: Duration = Duration::from_millis(1);

#[apply(on_each_transport)]
fn a_ring_of_ranks_that_send_several_budgets_before_they_receive_ends(job: Job) {
    tight(job).all(3, |ep| {
        let (next, previous) = (Rank((ep.rank().0 + 1) % 3), Rank((ep.rank().0 + 2) % 3));
        flood(ep, next)?;
        take_flood(ep, previous)
    });
}

/// Rank 1 floods rank 0, which does `wait` for a signal that rank 2 passes on from rank 1.
fn behind_a_flood(job: Job, wait: impl FnOnce(&mut Endpoint) -> Result<()>) {
    tight(job).all(3, |ep| match ep.rank() {
        Rank(0) => wait(ep).and_then(|()| take_flood(ep, Rank(1))),
        Rank(1) => flood(ep, Rank(0)).and_then(|()| signal(ep, Rank(2))),
        _ => hear(ep, Rank(1)).and_then(|()| signal(ep, Rank(0))),
    });
}

#[apply(on_each_transport)]
fn a_cycle_through_receives_ends(job: Job) {
    behind_a_flood(job, |ep| hear(ep, Rank(2)));
}

#[apply(on_each_transport)]
fn a_cycle_through_a_receive_from_any_source_ends(job: Job) {
    behind_a_flood(job, |ep| ep.recv::<[u8]>(Source::Any, SIGNAL, &mut []).map(drop));
}

#[apply(on_each_transport)]
fn a_cycle_through_a_loop_of_probes_ends(job: Job) {
    behind_a_flood(job, |ep| {
        while ep.try_probe(Rank(2), SIGNAL)?.is_none() {}
        hear(ep, Rank(2))
    });
}

#[apply(on_each_transport)]
fn a_cycle_through_a_shared_handle_ends(job: Job) {
    behind_a_flood(job, |ep| {
        let mut other = ep.share()?;
        let listener = std::thread::spawn(move || hear(&mut other, Rank(0)));
        hear(ep, Rank(2))?;
        signal(ep, Rank(0))?;
        listener.join().unwrap()
    });
}

#[apply(on_each_transport)]
fn a_cycle_through_a_wait_for_several_requests_ends(job: Job) {
    behind_a_flood(job, |ep| {
        let requests = [Rank(1), Rank(2)].map(|from| ep.start_recv_vec::<u8>(from, SIGNAL));
        assert_eq!(ep.wait_any(&requests, None)?, Some(1));
        Ok(())
    });
}

/// Each try finishes two operations, and neither is progress.
#[apply(on_each_transport)]
fn a_cycle_through_probes_that_succeed_and_receives_that_are_cancelled_ends(job: Job) {
    behind_a_flood(job, |ep| {
        loop {
            ep.try_probe(Rank(1), DATA)?;
            let mut request = ep.start_recv_vec::<u8>(Rank(2), SIGNAL);
            if ep.test(&mut request)?.is_some() {
                return Ok(());
            } else if !ep.cancel(&request)? {
                return ep.wait(&mut request).map(drop);
            }
        }
    });
}

/// Such a rank is taken to be stalled only after a while, so this flood needs few steps.
fn behind_a_short_flood(job: Job, wait: impl FnOnce(&mut Endpoint) -> Result<()>) {
    const COUNT: usize = 3;
    job.set("NEARWIRE_UNEXPECTED_BUDGET", "128KiB").all(2, |ep| {
        if ep.rank() == Rank(0) {
            wait(ep)?;
            (0..COUNT).try_for_each(|nth| expect(ep, Rank(1), DATA, nth, 60 * KIB))
        } else {
            (0..COUNT).try_for_each(|nth| ep.send(Rank(0), DATA, &payload(nth, 60 * KIB)))?;
            signal(ep, Rank(0))
        }
    });
}

#[apply(on_each_transport)]
fn a_cycle_through_a_rank_that_sleeps_between_its_probes_ends(job: Job) {
    behind_a_short_flood(job, |ep| {
        while ep.try_probe(Rank(1), SIGNAL)?.is_none() {
            sleep(NAP);
        }
        hear(ep, Rank(1))
    });
}

#[apply(on_each_transport)]
fn a_cycle_through_waits_with_short_timeouts_ends(job: Job) {
    behind_a_short_flood(job, |ep| {
        let mut request = ep.start_recv_vec::<u8>(Rank(1), SIGNAL);
        while ep.wait_timeout(&mut request, NAP / 50)?.is_none() {}
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_cycle_through_a_rank_with_an_idle_handle_ends(job: Job) {
    behind_a_short_flood(job, |ep| hear(&mut ep.share()?, Rank(1)));
}

/// The search for a deadlock has to pass ranks that may not yet be known to have closed.
#[apply(on_each_transport)]
fn a_cycle_through_a_receive_from_any_source_ends_after_most_ranks_have_closed(job: Job) {
    tight(job).run(12, &[], |mut ep| {
        match ep.rank() {
            Rank(0) => {
                ep.recv::<[u8]>(Source::Any, SIGNAL, &mut [])?;
                take_flood(&mut ep, Rank(6))?;
            }
            Rank(6) => flood(&mut ep, Rank(0)).and_then(|()| signal(&mut ep, Rank(0)))?,
            _ => {}
        }
        ep.close()
    });
}

#[apply(on_each_transport)]
fn a_ring_of_ranks_that_lend_several_pools_before_they_receive_ends(job: Job) {
    const LEN: usize = 100 * KIB;
    tight(job).set("NEARWIRE_LOAN_POOL", "1MiB").all(3, |ep| {
        let (next, previous) = (Rank((ep.rank().0 + 1) % 3), Rank((ep.rank().0 + 2) % 3));
        (0..40).try_for_each(|nth| crate::loans::lend(ep, next, nth, LEN))?;
        for nth in 0..40 {
            assert_payload(&ep.recv_view(previous, DATA)?, nth, LEN);
        }
        assert_eq!(ep.snapshot()?.unexpected_bytes / LEN as u64, 0);
        Ok(())
    });
}
