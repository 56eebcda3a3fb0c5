//! Futures that are dropped, as `select!` and timeouts drop them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures_lite::future::{self, poll_once};
use tokio::runtime::Builder;
use tokio::task::yield_now;

use super::{begun, meet, on_runtime, on_tokio, partner};
use crate::harness::process::eventually;
use crate::prelude::*;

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
fn a_later_receive_does_not_overtake_a_message_that_is_given_back(job: Job) {
    on_tokio(job, 2, async |ep| {
        let from = partner(ep);
        for len in [8, LARGE] {
            let first = begun(ep.recv_vec::<u8>(from, DATA)).await;
            let second = begun(ep.recv_vec::<u8>(from, DATA)).await;
            let third = begun(ep.claim(from, DATA)).await;
            meet(ep).await?;
            (0..3).for_each(|seed| drop(ep.send(from, DATA, payload(seed, len))));
            meet(ep).await?;
            drop(first);
            assert_payload(&second.await?.0, 0, len);
            assert_payload(&ep.recv_vec(&third.await?, DATA).await?.0, 1, len);
            assert_payload(&ep.recv_vec(from, DATA).await?.0, 2, len);
        }
        Ok(())
    });
}

#[test]
fn a_message_that_is_given_back_comes_before_the_news_of_its_senders_close() {
    Job::new(Layout::Shm).run(2, &[], |mut ep| {
        if ep.rank() == Rank(1) {
            hear(&mut ep, Rank(0))?;
            return ep.send(Rank(0), DATA, &payload(0, 8));
        }
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let ep = ep.into_tokio()?;
            let first = begun(ep.recv_vec::<u8>(Rank(1), DATA)).await;
            let second = begun(ep.recv_vec::<u8>(Rank(1), DATA)).await;
            ep.send(Rank(1), SIGNAL, Vec::<u8>::new()).await?;
            assert_fails!(ep.probe(Rank(1), OTHER).await, Error::PeerClosed { .. });
            drop(first);
            assert_payload(&second.await?.0, 0, 8);
            Ok(())
        })
    });
}

#[apply(on_each_transport!)]
fn receives_that_are_dropped_at_random_beside_a_blocking_thread_keep_the_order(job: Job) {
    const COUNT: usize = 100;
    let len = |nth: usize| [8, 8, 40, 3000, 8, 100 * KIB, 0][nth % 7];
    let mut runtime = Builder::new_multi_thread();
    runtime.worker_threads(2);
    on_runtime(runtime, job, 2, async |ep| {
        let (mut other, peer) = (ep.share()?, partner(ep));
        let sender = std::thread::spawn(move || {
            (0..3 * COUNT).try_for_each(|nth| {
                other.send(peer, Tag(10 + nth as u64 % 3), &payload(nth / 3, len(nth / 3)))
            })
        });
        let read = |tag: u64| {
            let (ep, mut random, mut nth) = (ep.clone(), fastrand::Rng::with_seed(tag), 0);
            tokio::spawn(async move {
                while nth < COUNT {
                    let mut older = Box::pin(ep.recv_vec(peer, Tag(tag)));
                    let mut received = poll_once(&mut older).await;
                    for _ in 0..random.usize(..4) {
                        if received.is_none() {
                            yield_now().await;
                            received = poll_once(&mut older).await;
                        }
                    }
                    if let Some(received) = received {
                        assert_payload(&received?.0, nth, len(nth));
                        nth += 1;
                    } else {
                        drop(older);
                        ep.probe(peer, Tag(tag)).await?;
                    }
                }
                Ok::<_, Error>(())
            })
        };
        for reader in [10, 11, 12].map(read) {
            reader.await.unwrap()?;
        }
        sender.join().unwrap()
    });
}

#[test]
fn futures_that_are_dropped_again_and_again_take_no_memory() {
    on_tokio(Job::new(Layout::Shm), 1, async |ep| {
        let (me, mut before) = (Rank(0), 0);
        let stuck = ep.ssend(me, SIGNAL, vec![0u8]);
        for round in 0..20_000 {
            if round == 1000 {
                before = usage::heap();
            }
            drop(begun(ep.recv_vec::<u8>(Source::Any, Tag(100 + round))).await);
            drop(begun(ep.probe(me, Tag(100 + round))).await);
            drop(begun(ep.flush()).await);
            let matched = begun(ep.recv_vec::<u8>(me, DATA)).await;
            drop(ep.ssend(me, DATA, vec![0u8; 100]));
            drop(matched);
            ep.recv_vec::<u8>(me, DATA).await?;
        }
        assert!(usage::heap() < before + 16 * KIB, "{before} bytes grew to {}", usage::heap());
        future::try_zip(stuck, ep.recv_vec::<u8>(me, SIGNAL)).await.map(drop)
    });
}

#[test]
fn a_task_that_gives_up_at_once_still_hears_of_a_death() {
    // It is too far away to be one of rank 0's witnesses, and no other rank passes the news on.
    const VICTIM: Rank = Rank(9);
    Job::new(Layout::Fabric).run(18, &[VICTIM.0], |ep| {
        if ep.rank() == VICTIM {
            cue::take("joined");
            std::process::exit(3);
        } else if ep.rank() != Rank(0) {
            eventually("the news", || cue::is_given("heard").then_some(()));
            return Ok(());
        }
        cue::give("joined");
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let ep = ep.into_tokio()?;
            loop {
                match poll_once(ep.recv_vec::<u8>(VICTIM, DATA)).await {
                    Some(outcome) => break assert_fails!(outcome, Error::PeerFailed(_), "rank 9"),
                    None => tokio::time::sleep(MOMENT).await,
                }
            }
            cue::give("heard");
            Ok(())
        })
    });
}

#[test]
fn a_panic_ends_a_dropped_collective_before_its_buffers_are_freed() {
    // With these, glibc overwrites what is freed.
    let job = Job::new(Layout::Shm).set("MALLOC_PERTURB_", "165");
    job.set("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0").run(2, &[], |mut ep| {
        if ep.rank() == Rank(1) {
            assert_fails!(hear(&mut ep, Rank(0)), Error::PeerFailed(_));
            return Ok(());
        }
        let (ep, _) = ep.into_async()?;
        drop(ep.sparse_exchange(&ep.world(), vec![(Rank(0), vec![1u8]); 5]));
        (0..100).try_for_each(|_| ep.failures().map(drop))?;
        let panicked = catch_unwind(AssertUnwindSafe(move || panic!("{ep:?} is meant to panic")));
        assert!(panicked.is_err());
        Ok(())
    });
}
