//! The async endpoint: delivery, streams, probes, flushes and collectives.

mod driver;
mod dropping;
mod flushing;
mod shutdown;
mod values;

use std::pin::Pin;

use futures_lite::future::{self, poll_once};
use futures_lite::{FutureExt, StreamExt};
use nearwire::{AsyncEndpoint, op};
use tokio::runtime::Builder;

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

#[test]
fn groups_are_made_at_once_and_shrink_after_a_death() {
    Job::new(Layout::Shm).run(4, &[3], |ep| {
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let ep = ep.into_tokio()?;
            let me = ep.rank().0;
            let twin = ep.duplicate(&ep.world());
            let half = ep.split(&ep.world(), (me % 2).into(), (9 - me).into()).await?;
            let twin = twin.await?;
            assert_eq!(half.members(), [Rank(me % 2 + 2), Rank(me % 2)]);
            assert!(ep.node()?.members().contains(&ep.rank()));
            ep.send(twin.at(ep.rank()), DATA, vec![0u8]).await?;
            assert_eq!(ep.try_probe(ep.rank(), DATA)?, None);
            assert_eq!(ep.allreduce(&half, vec![me], op::sum).await?, [2 + 2 * (me % 2)]);
            if me == 3 {
                for _ in 0..3 {
                    ep.recv_vec::<u8>(Source::Any, SIGNAL).await?;
                }
                std::process::exit(3);
            }
            ep.send(Rank(3), SIGNAL, vec![0u8]).await?;
            assert_fails!(ep.barrier(&twin).await, Error::PeerFailed(_), "rank 3");
            let rest = ep.shrink(&twin).await?;
            assert_eq!(ep.allgather(&rest, vec![me]).await?, [0, 1, 2]);
            Ok(())
        })
    });
}

#[apply(on_each_transport!)]
fn probes_and_claims_that_do_not_wait_see_what_has_come(job: Job) {
    on_tokio(job, 2, async |ep| {
        let from = partner(ep);
        assert_eq!(ep.try_probe(from, OTHER)?, None);
        ep.send(from, DATA, payload(0, 100)).await?;
        // The driver gets no turn here, so the calls must poll for themselves.
        while ep.try_probe(from, DATA)?.is_none() {
            std::thread::yield_now();
        }
        let claim = ep.try_claim(from, DATA)?.unwrap();
        assert!(claim.status().len == 100 && ep.try_claim(from, DATA)?.is_none());
        assert_payload(&ep.recv_vec(&claim, DATA).await?.0, 0, 100);
        assert_fails!(ep.try_probe(&claim, DATA), Error::Invalid(_), "already received");
        Ok(())
    });
}

#[apply(on_each_transport!)]
fn a_flush_waits_for_earlier_sends_and_reports_those_that_fail(job: Job) {
    job.run(2, &[], |mut ep| {
        if ep.rank() == Rank(1) {
            hear(&mut ep, Rank(0))?;
            expect(&mut ep, Rank(0), DATA, 0, LARGE)?;
            expect(&mut ep, Rank(0), DATA, 1, LARGE)?;
            hear(&mut ep, Rank(0))?;
            return ep.close();
        }
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let ep = ep.into_tokio()?;
            ep.flush().await?;
            drop(ep.send(Rank(1), DATA, payload(0, LARGE)));
            let kept = begun(ep.send(Rank(1), DATA, payload(1, LARGE))).await;
            let mut flush = Box::pin(ep.flush());
            drop(ep.send(Rank(1), OTHER, payload(2, LARGE)));
            assert!(tokio::time::timeout(MOMENT, &mut flush).await.is_err());
            ep.send(Rank(1), SIGNAL, Vec::<u8>::new()).await?;
            flush.await?;
            assert_eq!(ep.snapshot()?.pending_count, 1);
            kept.await?;
            ep.send(Rank(1), SIGNAL, Vec::<u8>::new()).await?;
            assert_fails!(ep.flush().await, Error::Undelivered { count: 1, .. });
            ep.flush().await
        })
    });
}

/// Sooner or later the task's turn ends between the two.
#[test]
fn receives_match_in_the_order_of_their_first_polls() {
    on_tokio(Job::new(Layout::Shm), 1, async |ep| {
        let receive = || ep.recv_vec::<u32>(ep.rank(), DATA);
        for nth in 0..1000u32 {
            ep.send(ep.rank(), DATA, vec![nth]).await?;
        }
        for nth in 0..500 {
            let (first, second) = future::try_zip(receive(), receive()).await?;
            assert_eq!([first.0, second.0], [[2 * nth], [2 * nth + 1]]);
        }
        Ok(())
    });
}
