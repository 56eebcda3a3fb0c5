//! The driver: sleeping and waking, sharing a thread, and reporting a stall.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::Instant;

use futures_lite::{StreamExt, future};
use nearwire::{AsyncEndpoint, View};
use rustix::event::{PollFd, PollFlags};
use tokio::time::{sleep, timeout};

use super::{meet, on_tokio};
use crate::prelude::*;

#[apply(on_each_transport!)]
fn an_idle_task_uses_under_a_hundredth_of_a_cpu(job: Job) {
    on_tokio(job, 2, async |ep| {
        meet(ep).await?;
        let mut receive = pin!(ep.recv_vec::<u8>(Source::Any, DATA));
        assert!(timeout(10 * MOMENT, &mut receive).await.is_err());
        let (before, time) = (usage::cpu_time(), Duration::from_secs(2));
        assert!(timeout(time, &mut receive).await.is_err());
        let used = usage::cpu_time() - before;
        assert!(used < time / 100, "{used:?}");
        Ok(())
    });
}

#[apply(on_each_transport!)]
fn a_sleeping_driver_wakes_for_a_message_and_not_at_its_next_tick(job: Job) {
    const ROUNDS: u32 = 100;
    on_tokio(job, 2, async |ep| {
        let mut trips = Vec::new();
        for _ in 0..ROUNDS {
            if ep.rank() == Rank(0) {
                sleep(Duration::from_millis(4)).await;
                let started = Instant::now();
                ep.ssend(Rank(1), DATA, vec![0u8]).await?;
                trips.push(started.elapsed());
            } else {
                ep.recv_vec::<u8>(Rank(0), DATA).await?;
            }
        }
        // Ticks alone would make every trip take about 95 ms.
        let quick = trips.iter().filter(|&&trip| trip < Duration::from_millis(50)).count();
        assert!(quick >= trips.len() / 4, "{trips:?}");
        Ok(())
    });
}

#[test]
fn a_task_that_never_has_to_wait_lets_its_neighbours_run() {
    on_tokio(Job::new(Layout::Shm), 1, async |ep| {
        let turns = Arc::new(AtomicUsize::new(0));
        let counter = turns.clone();
        let neighbour = future::poll_fn(move |cx| {
            counter.fetch_add(1, Relaxed);
            cx.waker().wake_by_ref();
            std::task::Poll::<()>::Pending
        });
        tokio::spawn(neighbour);
        for nth in 0..10_000u32 {
            ep.send(Rank(0), DATA, vec![nth]).await?;
        }
        assert!(turns.swap(0, Relaxed) >= 100);
        assert_eq!(ep.messages::<u32>(Rank(0), DATA).take(10_000).count().await, 10_000);
        assert!(turns.load(Relaxed) >= 100);
        Ok(())
    });
}

#[test]
fn a_blocking_thread_wakes_the_task_whose_message_it_handles() {
    on_tokio(Job::new(Layout::Shm), 1, async |ep| {
        let mut other = ep.share()?;
        let echo = std::thread::spawn(move || {
            (0..200).try_for_each(|_| {
                let (bytes, _) = other.recv_vec::<u8>(Rank(0), DATA)?;
                other.ssend(Rank(0), OTHER, &bytes)
            })
        });
        for nth in 0..200u8 {
            ep.send(Rank(0), DATA, vec![nth]).await?;
            assert_eq!(ep.recv_vec::<u8>(Rank(0), OTHER).await?.0, [nth]);
        }
        echo.join().unwrap()
    });
}

#[derive(Default)]
struct Count(AtomicUsize);

impl Wake for Count {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[test]
fn a_driver_sleeps_even_in_one_task_with_futures_that_wait() {
    Job::new(Layout::Shm).run(1, &[], |ep| {
        let (ep, driver) = ep.into_async()?;
        let descriptor = driver.descriptor();
        let waits = future::zip(ep.recv_vec::<u8>(Rank(0), DATA), ep.probe(Rank(0), OTHER));
        let mut task = pin!(future::zip(driver.run(|_| future::pending::<()>()), waits));
        // Each poll has a new waker, which must replace the last.
        let mut poll = || {
            let wakes = Arc::new(Count::default());
            assert!(
                task.as_mut().poll(&mut Context::from_waker(&wakes.clone().into())).is_pending()
            );
            wakes
        };
        while poll().0.load(Relaxed) > 0 {}
        let (last, watched) = (poll(), &mut [PollFd::new(&descriptor, PollFlags::IN)]);
        assert_eq!(rustix::event::poll(watched, Some(&Default::default())), Ok(0));
        assert_eq!(last.0.load(Relaxed), 0);
        drop(ep.send(Rank(0), DATA, vec![0u8]));
        assert_eq!(last.0.load(Relaxed), 1);
        Ok(())
    });
}

/// A waker that uses the endpoint, and then panics.
struct Unruly(AsyncEndpoint);

impl Wake for Unruly {
    fn wake(self: Arc<Self>) {
        drop(self.0.send(Rank(0), OTHER, vec![2u8]));
        panic!("this waker is meant to panic");
    }
}

#[test]
fn a_waker_may_use_the_endpoint_and_may_panic() {
    on_tokio(Job::new(Layout::Shm), 1, async |ep| {
        let waker = Waker::from(Arc::new(Unruly(ep.clone())));
        let mut receive = pin!(ep.recv_vec::<u8>(Rank(0), DATA));
        assert!(receive.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        ep.send(Rank(0), DATA, vec![1u8]).await?;
        assert_eq!(ep.recv_vec::<u8>(Rank(0), OTHER).await?.0, [2]);
        assert_eq!(receive.await?.0, [1]);
        Ok(())
    });
}

#[test]
fn a_wait_that_has_lost_its_driver_is_an_error() {
    Job::new(Layout::Shm).run(1, &[], |ep| {
        let (ep, driver) = ep.into_async()?;
        let both = future::zip(ep.recv_vec::<u8>(Rank(0), DATA), async { drop(driver) });
        assert_fails!(future::block_on(both).0, Error::Deadlock(_), "driver");
        Ok(())
    });
}

#[test]
fn only_a_blocking_handle_runs_callbacks_which_may_use_the_async_one() {
    on_tokio(Job::new(Layout::Shm), 1, async |ep| {
        let (mut other, inner) = (ep.share()?, ep.clone());
        let ticket = other.subscribe(Rank(0), DATA, move |_, _: Result<View<u8>>| {
            drop(inner.send(Rank(0), OTHER, vec![2u8]));
        })?;
        ep.send(Rank(0), DATA, vec![1u8]).await?;
        assert!(ep.failures()?.is_empty() && ep.try_probe(Rank(0), OTHER)?.is_none());
        assert_eq!(other.recv_vec::<u8>(Rank(0), OTHER)?.0, [2]);
        other.cancel(ticket)?;
        other.progress().map(drop)
    });
}

#[test]
fn tasks_that_stall_are_reported_once_and_an_idle_driver_is_not() {
    let ended = Job::new(Layout::Shm).set("NEARWIRE_STALL_REPORT", "50ms").run(2, &[], |ep| {
        if ep.rank() == Rank(1) {
            cue::take("done");
            return Ok(());
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (ep, driver) = ep.into_async()?;
        // The driver's sleeps are counted, so the test does not depend on how late they end.
        let sleeps = &AtomicUsize::new(0);
        let driver = driver.run(|_| async {
            sleep(MOMENT).await;
            sleeps.fetch_add(1, Relaxed);
        });
        let pass_time = async || {
            sleeps.store(0, Relaxed);
            while sleeps.load(Relaxed) < 10 {
                sleep(MOMENT).await;
            }
        };
        let program = async move {
            pass_time().await;
            let receive = async { drop(ep.recv_vec::<u8>(Rank(1), Tag(7)).await) };
            future::or(receive, pass_time()).await;
            cue::give("done");
            ep.close()
        };
        runtime.block_on(future::try_zip(driver, program)).map(drop)
    });
    let reports: Vec<_> = ended.stderr.split("rank 0 has waited 50ms in a task").skip(1).collect();
    let [report] = reports[..] else { panic!("{}", ended.stderr) };
    assert!(report.contains("receive from rank 1, tag 7: no message yet"), "{report}");
}
