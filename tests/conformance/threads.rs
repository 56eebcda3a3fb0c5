//! An endpoint that moves between threads, and one that several share.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread::{self, sleep};

use nearwire::View;

use crate::prelude::*;

/// Runs `body` on `count` threads at once, each with a handle of its own.
fn on_threads<R: Send>(
    ep: &mut Endpoint,
    count: usize,
    body: impl Fn(&mut Endpoint, usize) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let handles: Vec<_> = (0..count).map(|_| ep.share()).collect::<Result<_>>()?;
    thread::scope(|threads| {
        let body = &body;
        let start = |(nth, mut ep)| threads.spawn(move || body(&mut ep, nth));
        let running: Vec<_> = handles.into_iter().enumerate().map(start).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[apply(everywhere)]
fn an_endpoint_moves_to_another_thread_with_its_requests(job: Job) {
    job.run(2, &[], |mut ep| {
        let peer = Rank(1 - ep.rank().0);
        let mut both =
            [ep.start_recv_vec(peer, DATA), ep.start_send(peer, DATA, payload(0, LARGE))];
        let finish = move || {
            ep.wait_all(&mut both, None)?;
            assert_payload(both[0].buffer().unwrap(), 0, LARGE);
            ep.close()
        };
        thread::spawn(finish).join().unwrap()
    });
}

#[apply(everywhere)]
fn threads_exchange_at_once_and_each_keeps_its_order(job: Job) {
    let messages = |thread| LENGTHS.repeat(4).into_iter().zip(thread * 100..);
    job.pair(
        |ep, peer| {
            let ask = |ep: &mut Endpoint, thread| {
                messages(thread).try_for_each(|(len, seed)| {
                    ep.send(peer, Tag(thread as u64), &payload(seed, len))?;
                    expect(ep, peer, Tag(thread as u64), seed + 1, len)
                })
            };
            on_threads(ep, 4, ask).map(drop)
        },
        |ep, peer| {
            let answer = |ep: &mut Endpoint, thread| {
                messages(thread).try_for_each(|(len, seed)| {
                    expect(ep, peer, Tag(thread as u64), seed, len)?;
                    ep.send(peer, Tag(thread as u64), &payload(seed + 1, len))
                })
            };
            on_threads(ep, 4, answer).map(drop)
        },
    );
}

#[apply(everywhere)]
fn blocked_threads_hold_up_no_other(job: Job) {
    job.pair(
        |ep, peer| {
            (0..200).try_for_each(|_| hear(ep, peer).and_then(|()| signal(ep, peer)))?;
            expect(ep, peer, DATA, 0, LARGE)
        },
        |ep, peer| {
            let me = ep.rank();
            let parts = |ep: &mut Endpoint, thread| match thread {
                0 => ep.send(peer, DATA, &payload(0, LARGE)),
                1 => expect(ep, me, OTHER, 1, 8),
                _ => {
                    thread::sleep(MOMENT);
                    (0..200).try_for_each(|_| signal(ep, peer).and_then(|()| hear(ep, peer)))?;
                    ep.ssend(me, OTHER, &payload(1, 8))
                }
            };
            on_threads(ep, 3, parts).map(drop)
        },
    );
}

#[apply(everywhere)]
fn threads_that_claim_from_one_stream_get_each_message_once(job: Job) {
    job.pair(
        |ep, to| (0..1200usize).try_for_each(|nth| ep.send(to, DATA, &vec![nth; 1 + nth % 50])),
        |ep, _| {
            let take_one = |ep: &mut Endpoint| {
                let claim = ep.claim(Source::Any, DATA)?;
                let mut numbers = vec![0usize; claim.status().count::<usize>()];
                ep.recv(&claim, DATA, &mut numbers).map(|_| numbers[0])
            };
            let share = |ep: &mut Endpoint, _| (0..400).map(|_| take_one(ep)).collect();
            let shares: Vec<Vec<_>> = on_threads(ep, 3, share)?;
            assert!(shares.iter().all(|share| share.is_sorted()));
            let mut all = shares.concat();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..1200));
            Ok(())
        },
    );
}

/// How often the calling thread has gone to sleep.
fn sleeps() -> usize {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

#[apply(on_each_transport)]
fn blocked_threads_are_not_woken_by_the_messages_of_others(job: Job) {
    const ROUNDS: usize = 2000;
    job.all(2, |ep| {
        let (me, peer) = (ep.rank(), Rank(1 - ep.rank().0));
        let mut counts = on_threads(ep, 17, |ep, thread| {
            if thread > 0 {
                return ep.recv(me, Tag(100 + thread as u64), &mut 0u8).map(|_| sleeps());
            }
            while ep.snapshot()?.pending_count < 16 {
                thread::sleep(MOMENT);
            }
            for _ in 0..ROUNDS {
                ep.send_recv(peer, DATA, &0u8, peer, DATA, &mut 0u8)?;
            }
            (101..117).try_for_each(|tag| ep.send(me, Tag(tag), &0u8)).map(|()| 0)
        })?;
        // One of them stands by to take over the polling.
        counts.sort_unstable();
        assert!(counts[12] < ROUNDS / 20, "{counts:?}");
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_blocked_thread_takes_over_the_polling_from_one_that_leaves(job: Job) {
    job.pair(
        |ep, to| {
            (0..4).try_for_each(|thread| {
                thread::sleep(MOMENT);
                ep.ssend(to, Tag(thread), &0u8)
            })
        },
        |ep, from| {
            on_threads(ep, 4, |ep, thread| ep.recv(from, Tag(thread as u64), &mut 0u8)).map(drop)
        },
    );
}

#[test]
fn threads_that_try_to_claim_lose_no_message() {
    const COUNT: usize = 300_000;
    Job::new(Layout::Shm).all(1, |ep| {
        let claimed = &AtomicUsize::new(0);
        thread::scope(|threads| {
            for mut ep in [(); 3].map(|()| ep.share().unwrap()) {
                threads.spawn(move || {
                    let take = |ep: &mut Endpoint| {
                        let claim = ep.try_claim(Rank(0), DATA).unwrap()?;
                        ep.recv(&claim, Tags::ANY, &mut 0u8).unwrap();
                        Some(claimed.fetch_add(1, Relaxed))
                    };
                    for _ in 0..COUNT {
                        ep.send(Rank(0), DATA, &0u8).unwrap();
                        while take(&mut ep).is_some() {}
                    }
                });
            }
        });
        while ep.try_probe(Rank(0), DATA)?.is_some() {
            ep.recv(Rank(0), DATA, &mut 0u8)?;
            claimed.fetch_add(1, Relaxed);
        }
        assert_eq!(claimed.load(Relaxed), 3 * COUNT);
        Ok(())
    });
}

#[test]
fn a_callback_that_blocks_holds_up_no_other_thread() {
    Job::new(Layout::Shm).pair(
        |ep, to| {
            cue::take("both wait");
            ep.send(to, DATA, b"")?;
            cue::take("the handler runs");
            ep.send(to, OTHER, b"")?;
            signal(ep, to)
        },
        |ep, from| {
            let (done, is_done) = mpsc::channel();
            ep.subscribe(from, DATA, move |_, _: Result<View<u8>>| {
                cue::give("the handler runs");
                is_done
                    .recv_timeout(Duration::from_secs(10))
                    .expect("the other thread's receive has ended");
            })?;
            // Either thread may be the one that runs the handler.
            let (mut other, also_done) = (ep.share()?, done.clone());
            let second = thread::spawn(move || {
                sleep(3 * MOMENT);
                thread::spawn(|| (sleep(3 * MOMENT), cue::give("both wait")));
                other.recv_vec::<u8>(from, OTHER).map(|_| also_done.send(()))
            });
            hear(ep, from).map(|()| done.send(()))?.unwrap();
            second.join().unwrap()?.unwrap();
            ep.cancel_receives(from, DATA).map(drop)
        },
    );
}

#[test]
fn timed_waits_on_a_shared_handle_leave_nothing_behind() {
    Job::new(Layout::Shm).all(1, |ep| {
        let mut other = ep.share()?;
        let poller = thread::spawn(move || hear(&mut other, Rank(0)));
        sleep(MOMENT);
        let requests: Vec<_> = (0..100).map(|_| ep.start_recv_vec::<u8>(Rank(0), DATA)).collect();
        let mut wait = |_| ep.wait_any(&requests, Some(Duration::from_millis(1))).map(drop);
        (0..10).try_for_each(&mut wait)?;
        let before = usage::heap();
        (0..1000).try_for_each(&mut wait)?;
        let grown = usage::heap().saturating_sub(before);
        signal(ep, Rank(0))?;
        poller.join().unwrap()?;
        assert!(grown < 64 * KIB, "the heap has grown by {grown} bytes");
        Ok(())
    });
}
