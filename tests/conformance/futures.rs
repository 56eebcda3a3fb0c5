//! The async endpoint: delivery, dropped futures, streams, collectives, and sharing a thread.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::Instant;

use futures_lite::future::{self, poll_once};
use futures_lite::{FutureExt, StreamExt};
use nearwire::{AsyncEndpoint, op};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};

use crate::prelude::*;

/// Runs `body` on each rank, on one thread of tokio. None closes until all have got through it.
fn on_tokio(job: Job, ranks: u32, body: impl AsyncFnOnce(&AsyncEndpoint) -> Result<()>) {
    on_runtime(Builder::new_current_thread(), job, ranks, body);
}

fn on_runtime(
    mut runtime: Builder,
    job: Job,
    ranks: u32,
    body: impl AsyncFnOnce(&AsyncEndpoint) -> Result<()>,
) {
    job.run(ranks, &[], |ep| {
        runtime.enable_all().build().unwrap().block_on(async {
            let ep = ep.into_tokio()?;
            body(&ep).await?;
            ep.barrier(&ep.world()).await?;
            ep.close()
        })
    });
}

fn partner(ep: &AsyncEndpoint) -> Rank {
    Rank(1 - ep.rank().0)
}

/// Once it returns on both ranks, all that they sent before has arrived.
async fn meet(ep: &AsyncEndpoint) -> Result<()> {
    let send = ep.send(partner(ep), SIGNAL, Vec::<u8>::new());
    ep.recv_vec::<u8>(partner(ep), SIGNAL).await?;
    send.await.map(drop)
}

/// Polls `future` until it has started its operation, which must not finish. A poll may only yield.
async fn begun<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    for _ in 0..2 {
        assert!(poll_once(&mut future).await.is_none());
    }
    future
}

#[apply(everywhere!)]
fn messages_of_every_length_go_round_a_ring(job: Job) {
    on_tokio(job, 3, async |ep| {
        let (next, previous) = (Rank((ep.rank().0 + 1) % 3), Rank((ep.rank().0 + 2) % 3));
        let mut buffer = vec![0; 100];
        for (seed, len) in LENGTHS.into_iter().chain([LARGE, 8, 0]).enumerate() {
            let send = ep.send(next, DATA, payload(seed, len));
            let status;
            (buffer, status) = ep.recv(Source::Any, DATA, buffer).await?;
            assert_eq!(status, Status { source: previous, tag: DATA, len });
            assert_payload(&buffer, seed, len);
            assert_payload(&send.await?, seed, len);
        }
        Ok(())
    });
}

#[apply(on_each_transport!)]
fn many_tasks_on_several_threads_get_their_own_answers(job: Job) {
    const TASKS: u64 = 500;
    let mut runtime = Builder::new_multi_thread();
    runtime.worker_threads(3);
    on_runtime(runtime, job, 2, async |ep| {
        let spawn = |task| {
            let (ep, tag) = (ep.clone(), Tag(100 + task));
            tokio::spawn(async move {
                for round in 0..20 {
                    ep.send(partner(&ep), tag, vec![task, round]).await?;
                    assert_eq!(ep.recv_vec::<u64>(partner(&ep), tag).await?.0, [task, round]);
                }
                Ok::<_, Error>(())
            })
        };
        for task in (0..TASKS).map(spawn).collect::<Vec<_>>() {
            task.await.unwrap()?;
        }
        Ok(())
    });
}

#[apply(everywhere!)]
fn dropped_receives_leave_their_messages_in_order(job: Job) {
    const COUNT: usize = 40;
    let len = |nth: usize| [8, 1000, 200 * KIB][nth % 3];
    on_tokio(job, 2, async |ep| {
        let from = partner(ep);
        let mut receives = Vec::new();
        for _ in 0..COUNT / 4 {
            receives.push(begun(ep.recv_vec::<u8>(from, OTHER)).await);
        }
        meet(ep).await?;
        for nth in 0..COUNT {
            drop(ep.send(from, [DATA, OTHER][nth % 2], payload(nth, len(nth))));
        }
        meet(ep).await?;
        // This search also indexes the queue, without the messages that are about to return to it.
        assert_eq!(ep.probe(from, OTHER).await?.len, len(COUNT / 2 + 1), "they have matched");
        receives.swap(2, 7);
        drop(receives);
        for nth in [1, 3, 5] {
            assert_payload(&ep.recv_vec(from, OTHER).await?.0, nth, len(nth));
        }
        for nth in [0, 2, 4].into_iter().chain(6..COUNT) {
            assert_payload(&ep.recv_vec(from, Tags::ANY).await?.0, nth, len(nth));
        }
        Ok(())
    });
}

#[apply(on_each_transport!)]
fn a_receive_that_is_dropped_in_a_transfer_leaves_it_to_any_other(job: Job) {
    on_tokio(job, 2, async |ep| {
        for seed in 0..4 {
            if ep.rank() == Rank(1) {
                let sends = [LARGE, 8].map(|len| ep.send(Rank(0), DATA, payload(seed, len)));
                meet(ep).await?;
                for send in sends {
                    send.await?;
                }
                continue;
            }
            meet(ep).await?;
            drop(begun(ep.recv_vec::<u8>(Rank(1), DATA)).await);
            let received = match seed {
                // Each poll is that of a new future, so only a transfer that goes on can finish.
                0 => loop {
                    match poll_once(ep.recv_vec(Source::Any, DATA)).await {
                        Some(received) => break received?.0,
                        None => tokio::task::yield_now().await,
                    }
                },
                1 => bytemuck::cast_slice(&ep.recv_vec::<u64>(Rank(1), DATA).await?.0).to_vec(),
                2 => ep.share()?.recv_vec(Rank(1), DATA)?.0,
                _ => {
                    let (mut other, mut start) = (ep.share()?, [0u8; 100]);
                    other.peek(Rank(1), DATA, &mut start)?;
                    assert_eq!(start, payload(seed, LARGE)[..100]);
                    other.recv_vec(Rank(1), DATA)?.0
                }
            };
            assert_payload(&received, seed, LARGE);
            assert_payload(&ep.recv_vec(Rank(1), DATA).await?.0, seed, 8);
            assert_eq!(ep.share()?.snapshot()?.pending_count, 0);
        }
        Ok(())
    });
}

#[test]
fn a_message_that_is_given_back_goes_to_a_receive_that_waits() {
    on_tokio(Job::new(Layout::Shm), 1, async |ep| {
        let first = begun(ep.claim(Rank(0), DATA)).await;
        let second = begun(ep.claim(Source::Any, Tags::ANY)).await;
        let send = begun(ep.ssend(Rank(0), DATA, vec![7u8; 3])).await;
        drop(first);
        let claim = second.await?;
        assert_fails!(ep.recv_vec::<u16>(&claim, DATA).await, Error::ItemSize { .. });
        assert_eq!(ep.recv_vec::<u8>(&claim, DATA).await?.0, send.await?);
        assert_fails!(ep.recv_vec::<u8>(Rank(1), DATA).await, Error::RankOutOfRange { .. });
        assert_fails!(ep.send(Rank(1), DATA, vec![0u8]).await, Error::RankOutOfRange { .. });
        assert_fails!(ep.share()?.into_async(), Error::Invalid(_), "async already");
        Ok(())
    });
}

#[apply(on_each_transport!)]
fn a_stream_on_another_executor_ends_when_its_source_closes(job: Job) {
    job.run(2, &[], |mut ep| {
        if ep.rank() == Rank(1) {
            for (seed, len) in LENGTHS.into_iter().enumerate() {
                std::thread::sleep(MOMENT / 10);
                ep.send(Rank(0), DATA, &payload(seed, len))?;
            }
            return ep.close();
        }
        let (ep, driver) = ep.into_async()?;
        let descriptor = async_io::Async::new(driver.descriptor()).unwrap();
        let driver = driver.run(|limit| {
            let timer = async_io::Timer::after(limit);
            async { drop(descriptor.readable().await) }.or(async { _ = timer.await })
        });
        let reader = async move {
            let all: Vec<_> = ep.messages(Rank(1), DATA).try_collect().await?;
            assert_eq!(all.len(), LENGTHS.len());
            for (seed, (bytes, _)) in all.iter().enumerate() {
                assert_payload(bytes, seed, LENGTHS[seed]);
            }
            ep.close()
        };
        future::block_on(future::try_zip(driver, reader)).map(drop)
    });
}

#[apply(on_each_transport!)]
fn a_death_is_an_error_to_the_tasks_that_wait_for_it(job: Job) {
    job.run(3, &[2], |ep| {
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let ep = ep.into_tokio()?;
            if ep.rank() == Rank(2) {
                ep.probe(Rank(0), SIGNAL).await?;
                std::process::exit(3);
            } else if ep.rank() == Rank(1) {
                return meet(&ep).await;
            }
            let mut any = ep.messages::<u8>(Source::Any, SIGNAL);
            let mut one = ep.messages::<u8>(Rank(2), DATA);
            assert_eq!(any.next().await.unwrap()?.1.source, Rank(1));
            let send = ep.ssend(Rank(2), SIGNAL, vec![0u8]);
            assert_fails!(any.next().await.unwrap(), Error::PeerFailed(_), "rank 2");
            assert_fails!(send.await, Error::PeerFailed(_), "rank 2");
            assert_fails!(one.next().await.unwrap(), Error::PeerFailed(_), "rank 2");
            assert!(one.next().await.is_none());
            for to in [Rank(0), Rank(1)] {
                ep.send(to, SIGNAL, vec![0u8]).await?;
            }
            assert_eq!(any.next().await.unwrap()?.1.source, Rank(0));
            Ok(())
        })
    });
}

#[apply(everywhere!)]
fn collectives_overlap_and_go_on_if_they_are_dropped(job: Job) {
    on_tokio(job, 3, async |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        let long = ep.allreduce(&world, vec![me; 100_000], op::sum);
        let all = ep.allgather(&world, vec![me]);
        let spread = ep.broadcast(&world, Rank(1), vec![me; 2]);
        let uneven = ep.gatherv(&world, Rank(0), vec![me; me as usize], vec![9; 3], &[0, 1, 2]);
        let sparse = ep.sparse_exchange(&world, vec![(Rank((me + 1) % 3), vec![me])]);
        assert_eq!(sparse.await?, [(Rank((me + 2) % 3), vec![(me + 2) % 3])]);
        assert!(uneven.await?.1 == [1, 2, 2] || me != 0);
        assert_eq!((spread.await?, all.await?), (vec![1, 1], vec![0, 1, 2]));
        assert_eq!(long.await?, [3; 100_000]);

        let sum = ep.allreduce(&world, vec![me + 1; 100_000], op::sum);
        if me != 1 {
            assert_eq!(sum.await?, [6; 100_000]);
        }
        Ok(())
    });
}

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

#[apply(on_each_transport!)]
fn values_arrive_and_bad_bytes_name_their_sender(job: Job) {
    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    enum Order {
        Stop,
        Solve { name: String, grid: Vec<f64> },
    }
    let solve = Order::Solve { name: "plate".into(), grid: vec![0.5; 100_000] };
    let absurd = [&[1, 0][..], &[0xff; 8], &[0x7f]].concat();
    let bad = [vec![], vec![9], vec![0, 0], absurd];
    on_tokio(job, 2, async |ep| {
        if ep.rank() == Rank(1) {
            ep.share()?.send_value(Rank(0), DATA, &Order::Stop)?;
            ep.send_value(Rank(0), DATA, &solve).await?;
            for bytes in bad {
                ep.send(Rank(0), DATA, bytes).await?;
            }
            return ep.send_value(Rank(0), DATA, &Order::Stop).await;
        }
        assert_eq!(ep.recv_value::<Order>(Rank(1), DATA).await?.0, Order::Stop);
        assert_eq!(ep.share()?.recv_value::<Order>(Rank(1), DATA)?.0, solve);
        let mut orders = ep.values::<Order>(Rank(1), DATA);
        for _ in bad {
            let words = format!("from rank 1 with tag {DATA} does not decode");
            assert_fails!(orders.next().await.unwrap(), Error::Decode { .. }, &words);
        }
        assert_eq!(orders.next().await.unwrap()?.0, Order::Stop);
        Ok(())
    });
}
