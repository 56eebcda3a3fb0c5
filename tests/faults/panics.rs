//! A panic in an async `main` is a failure to the other ranks, whichever thread drops the endpoint.

use std::future::pending;

use tokio::runtime::Builder;

use crate::prelude::*;
use crate::victim::assert_lost;

/// Rank 1 panics as `#[tokio::main]` would have it, while `tasks` other tasks hold its endpoint.
/// It keeps a clone itself unless it has `given_away` the last.
fn panic_on(mut runtime: Builder, job: Job, tasks: usize, given_away: bool) {
    job.run(3, &[1], |mut ep| {
        ep.barrier(&ep.world())?;
        if ep.rank() != Rank(1) {
            // The third rank lives on, so only a failure can end this receive.
            assert_lost(ep.recv(Source::Any, DATA, &mut 0u8), Rank(1));
            let survivor = Rank(2 - ep.rank().0);
            ep.send_recv::<_, [u8]>(survivor, SIGNAL, b"", survivor, SIGNAL, &mut [])?;
            return ep.close();
        }
        runtime.enable_all().build().unwrap().block_on(async {
            let ep = ep.into_tokio()?;
            for ep in std::iter::repeat_n(&ep, tasks).cloned() {
                tokio::spawn(async move {
                    let _held = ep;
                    pending::<()>().await;
                });
            }
            let _kept = (!given_away).then_some(ep);
            tokio::time::sleep(MOMENT).await;
            panic!("as the test intends")
        })
    });
}

#[apply(on_each_transport)]
fn a_panic_in_main_is_a_failure_though_a_worker_thread_drops_the_last_clone(job: Job) {
    panic_on(Builder::new_multi_thread(), job, 4, false);
}

#[apply(on_each_transport)]
fn a_panic_in_main_is_a_failure_if_main_has_the_only_clone(job: Job) {
    panic_on(Builder::new_multi_thread(), job, 0, false);
}

#[apply(on_each_transport)]
fn a_panic_in_main_is_a_failure_on_a_runtime_of_one_thread(job: Job) {
    panic_on(Builder::new_current_thread(), job, 4, false);
}

#[apply(on_each_transport)]
fn a_panic_in_main_is_a_failure_if_only_tasks_have_the_endpoint(job: Job) {
    panic_on(Builder::new_multi_thread(), job, 1, true);
}

/// The runtime contains such a panic, and the program goes on.
#[apply(on_each_transport)]
fn a_rank_that_outlives_the_panic_of_a_task_closes_cleanly(job: Job) {
    job.run(2, &[], |mut ep| {
        ep.barrier(&ep.world())?;
        if ep.rank() == Rank(0) {
            expect(&mut ep, Rank(1), DATA, 0, LARGE)?;
            assert_fails!(ep.probe(Rank(1), DATA), Error::PeerClosed { .. });
            return Ok(());
        }
        Builder::new_multi_thread().enable_all().build().unwrap().block_on(async {
            let ep = ep.into_tokio()?;
            let clone = ep.clone();
            let task = tokio::spawn(async move { panic!("as rank {} intends", clone.rank()) });
            assert!(task.await.unwrap_err().is_panic());
            drop(ep.send(Rank(0), DATA, payload(0, LARGE)));
            ep.close()
        })
    });
}

#[apply(on_each_transport)]
fn a_panic_that_the_opening_thread_has_got_over_does_not_fail_the_rank_later(job: Job) {
    job.run(2, &[], |mut ep| {
        ep.barrier(&ep.world())?;
        if ep.rank() == Rank(0) {
            expect(&mut ep, Rank(1), DATA, 0, LARGE)?;
            assert_fails!(ep.probe(Rank(1), DATA), Error::PeerClosed { .. });
            return Ok(());
        }
        let (doomed, mut last) = (ep.share()?, ep.share()?);
        let fail = move || panic!("as rank {} intends", { doomed }.rank());
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(fail)).is_err());
        drop(ep);
        std::thread::spawn(move || post(&mut last, Rank(0), DATA, payload(0, LARGE)))
            .join()
            .unwrap();
        Ok(())
    });
}
