//! Between nodes, a send that has completed or merely started does not depend on what its sender
//! does next, and a rank that runs out of descriptors never hangs the job.

use std::thread;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::prelude::*;
use crate::victim::{Victim, assert_lost, die};

/// Rank 0 completes what sends it can while rank 1 computes, and then `ends` with input unread. Only
/// libfabric may lose some, and only if the sender `is_killed`. Otherwise that stays for its peer.
fn sends_outlive_their_sender(len: usize, is_killed: bool, ends: fn()) {
    Job::new(Layout::Fabric).run(2, &[0], |mut ep| {
        let sender = Victim::all(&mut ep)?.remove(0);
        let (count, is_libfabric) = (600_000 / len.max(2000), uses_libfabric(&mut ep)?);
        if ep.rank() == Rank(0) {
            (0..count).try_for_each(|nth| ep.send(Rank(1), DATA, &payload(nth, len)))?;
            cue::give("sent");
            cue::take("answered");
            ends();
        }
        while !cue::is_given("sent") {
            thread::sleep(5 * MOMENT);
            ep.progress()?;
        }
        post(&mut ep, Rank(0), OTHER, payload(0, 8));
        cue::give("answered");
        if is_libfabric && !is_killed {
            thread::sleep(30 * MOMENT);
        } else {
            sender.await_end();
        }
        let received = (0..count).try_for_each(|nth| expect(&mut ep, Rank(0), DATA, nth, len));
        match received {
            Err(_) if is_libfabric && is_killed => assert_lost(received, Rank(0)),
            received => received?,
        }
        assert_lost(ep.probe(Rank(0), DATA), Rank(0));
        Ok(())
    });
}

#[test]
fn completed_sends_arrive_though_their_sender_exits() {
    sends_outlive_their_sender(60_000, false, || std::process::exit(1));
}

#[test]
fn completed_sends_arrive_though_their_sender_panics() {
    sends_outlive_their_sender(1300, false, || panic!("on purpose"));
}

#[test]
fn completed_sends_arrive_though_their_sender_is_killed_or_on_libfabric_a_prefix_does() {
    sends_outlive_their_sender(1300, true, || die());
}

#[test]
fn an_exit_stays_for_the_sends_of_a_thread_that_has_panicked() {
    Job::new(Layout::Fabric).run(2, &[0], |mut ep| {
        let (sender, is_libfabric) = (Victim::all(&mut ep)?.remove(0), uses_libfabric(&mut ep)?);
        if ep.rank() == Rank(0) {
            cue::take("rank 1 is busy");
            ep.send(Rank(1), DATA, &payload(0, 1300))?;
            thread::spawn(move || {
                let _dropped = ep;
                panic!("on purpose")
            });
            thread::sleep(10 * MOMENT);
            std::process::exit(1);
        }
        cue::give("rank 1 is busy");
        // That is longer than an exit waits for a transport that another thread is using.
        let has_ended = sender.ends_within(Duration::from_secs(2));
        assert!(!(has_ended && is_libfabric), "it has left its message with the provider");
        expect(&mut ep, Rank(0), DATA, 0, 1300)
    });
}

/// Ranks 0 and 1 have each sent more than a provider holds, and read none of it, when 1 dies.
#[test]
fn a_peer_that_dies_with_messages_unread_on_both_sides_harms_no_other() {
    Job::new(Layout::Fabric).run(3, &[1], |mut ep| {
        let (me, victim) = (ep.rank(), Victim::all(&mut ep)?.remove(1));
        let swap = |ep: &mut Endpoint, peer| {
            post(ep, peer, OTHER, payload(0, LARGE));
            expect(ep, peer, OTHER, 0, LARGE)
        };
        if me != Rank(2) {
            let peer = Rank(1 - me.0);
            swap(&mut ep, peer)?;
            cue::give(&format!("rank {me} is connected"));
            cue::poll_until(&mut ep, &format!("rank {peer} is connected"))?;
            let mut sends: Vec<_> =
                (0..300).map(|nth| ep.start_send(peer, DATA, payload(nth, 1000))).collect();
            if me == Rank(1) {
                cue::take("rank 0 has sent");
                die();
            }
            cue::give("rank 0 has sent");
            victim.await_end();
            thread::sleep(20 * MOMENT);
            let lost = (0..=300).try_for_each(|nth| expect(&mut ep, peer, DATA, nth, 1000));
            assert_lost(lost, peer);
            sends.iter_mut().for_each(|send| _ = ep.wait(send));
        }
        swap(&mut ep, Rank(2 - me.0))?;
        ep.flush()
    });
}

#[test]
fn a_peer_that_dies_with_long_messages_unmatched_on_both_sides_harms_no_other() {
    const LEN: usize = 300 * KIB;
    Job::new(Layout::Fabric).run(3, &[1], |mut ep| {
        let (me, victim) = (ep.rank(), Victim::all(&mut ep)?.remove(1));
        let mut sends: Vec<_> =
            others(&ep).map(|to| (to, ep.start_send(to, DATA, payload(0, LEN)))).collect();
        ep.barrier(&ep.world())?;
        if me == Rank(1) {
            ["0", "2"].into_iter().try_for_each(|rank| cue::poll_until(&mut ep, rank))?;
            die();
        }
        cue::give(&me.to_string());
        victim.await_end();
        // Its head may have been all of it.
        if let lost @ Err(_) = expect(&mut ep, Rank(1), DATA, 0, LEN) {
            assert_lost(lost, Rank(1));
        }
        expect(&mut ep, Rank(2 - me.0), DATA, 0, LEN)?;
        sends.sort_by_key(|(to, _)| *to == Rank(1));
        assert_lost(ep.wait(&mut sends[1].1), Rank(1));
        ep.wait(&mut sends[0].1).map(drop)
    });
}

/// The job is too large for a provider to connect its ranks as they start.
#[test]
fn a_first_send_to_a_busy_rank_holds_up_no_other() {
    Job::new(Layout::Fabric).all(18, |ep| match ep.rank() {
        Rank(0) => [1, 2].into_iter().try_for_each(|to| ep.send(Rank(to), DATA, &payload(0, 8))),
        Rank(1) => {
            cue::take("rank 2 has its message");
            expect(ep, Rank(0), DATA, 0, 8)
        }
        Rank(2) => expect(ep, Rank(0), DATA, 0, 8).map(|()| cue::give("rank 2 has its message")),
        _ => Ok(()),
    });
}

#[test]
fn a_first_send_to_a_dead_rank_fails_and_does_not_end_its_sender() {
    Job::new(Layout::Fabric).run(2, &[1], |mut ep| {
        if ep.rank() == Rank(1) {
            cue::give("about to die");
            die();
        }
        cue::take("about to die");
        thread::sleep(10 * MOMENT);
        assert_lost(ep.ssend(Rank(1), DATA, b"anybody there?"), Rank(1));
        Ok(())
    });
}

#[test]
fn started_sends_leave_while_their_sender_computes() {
    Job::new(Layout::Fabric).all(2, |ep| {
        // Bursts, before any contact and after, and then many sends with work between them.
        for (count, work) in [(8, 0), (100, 0), (100, 0), (100, 50)] {
            if ep.rank() == Rank(1) {
                (0..count).try_for_each(|nth| expect(ep, Rank(0), DATA, nth, 16))?;
                cue::give("received");
                continue;
            }
            let mut start = |nth| {
                if work > 0 {
                    thread::sleep(Duration::from_micros(work));
                }
                ep.start_send(Rank(1), DATA, payload(nth, 16))
            };
            let mut sends: Vec<_> = (0..count).map(&mut start).collect();
            cue::take("received");
            ep.wait_all(&mut sends, None)?;
        }
        Ok(())
    });
}

#[test]
fn a_burst_leaves_without_a_call_however_many_were_waited_for_before() {
    Job::new(Layout::Fabric).all(2, |ep| {
        for round in 0..=40 {
            ep.barrier(&ep.world())?;
            if ep.rank() == Rank(1) {
                (0..64).try_for_each(|_| ep.recv(Rank(0), DATA, &mut 0u64).map(drop))?;
                (round == 40).then(|| cue::give("received"));
                continue;
            }
            ep.scope(|s| {
                (0..64).try_for_each(|_| s.send(Rank(1), DATA, &1u64).map(drop))?;
                (round == 40).then(|| cue::take("received"));
                Ok(())
            })?;
        }
        Ok(())
    });
}

/// Every rank exchanges a large message with every other, with `spare` more descriptors allowed.
fn all_to_all(ep: &mut Endpoint, spare: u64) -> Result<()> {
    let limit = Some(usage::descriptors().count() as u64 + spare);
    setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
    let (me, len) = (ep.rank().index(), 100_000);
    let mut sends: Vec<_> =
        others(ep).map(|to| ep.start_send(to, DATA, payload(me, len))).collect();
    others(ep).try_for_each(|from| expect(ep, from, DATA, from.index(), len))?;
    ep.wait_all(&mut sends, None).map(drop)
}

#[test]
fn an_all_to_all_needs_at_most_two_descriptors_for_each_peer() {
    Job::new(Layout::Fabric).all(12, |ep| all_to_all(ep, 2 * 11));
}

#[test]
fn a_rank_with_too_few_descriptors_names_the_limit_and_hangs_nobody() {
    // In a smaller job, a provider would have connected all ranks at the start.
    Job::new(Layout::Fabric).run(18, &[], |mut ep| {
        if ep.rank() == Rank(0) {
            assert_fails!(
                all_to_all(&mut ep, 2),
                Error::PeerFailed(_),
                "open files with `ulimit -n`"
            );
        } else if let Err(error) = all_to_all(&mut ep, 100) {
            assert!(matches!(error, Error::PeerFailed(_) | Error::PeerClosed { .. }), "{error}");
        }
        Ok(())
    });
}

#[test]
fn the_launcher_raises_the_soft_limit_on_descriptors() {
    Job::new(Layout::Shm).under(&["prlimit", "--nofile=100:900"]).all(1, |_| {
        assert_eq!(getrlimit(Resource::Nofile).current, Some(900));
        Ok(())
    });
}
