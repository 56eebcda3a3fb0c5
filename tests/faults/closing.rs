//! Closing delivers every send or says which it could not, and waits for nothing else.

use crate::prelude::*;
use crate::victim::Victim;

#[apply(everywhere)]
fn what_a_rank_sends_just_before_it_closes_or_returns_arrives(job: Job) {
    let lengths = |sender: Rank| [8, 20_000, LARGE, 8].map(|len| [len; 30])[sender.index() - 1];
    job.run(5, &[], |mut ep| {
        let me = ep.rank();
        if me == Rank(0) {
            std::thread::sleep(5 * MOMENT);
            for sender in others(&ep) {
                for (nth, len) in lengths(sender).into_iter().enumerate() {
                    expect(&mut ep, sender, DATA, nth, len)?;
                }
                assert_fails!(ep.probe(sender, DATA), Error::PeerClosed { .. });
            }
            return Ok(());
        }
        for (nth, len) in lengths(me).into_iter().enumerate() {
            ep.send(Rank(0), DATA, &payload(nth, len))?;
        }
        if me.0 % 2 == 1 { ep.close() } else { Ok(()) }
    });
}

#[apply(everywhere)]
fn a_send_succeeds_though_its_receiver_closes_as_soon_as_it_has_the_message(job: Job) {
    let len = |receiver: Rank| [0, 8, 100_000, LARGE][receiver.index() - 1];
    job.run(5, &[], |mut ep| {
        let me = ep.rank();
        if me != Rank(0) {
            return expect(&mut ep, Rank(0), DATA, 0, len(me));
        }
        let mut sends: Vec<_> =
            others(&ep).map(|to| ep.start_ssend(to, DATA, payload(0, len(to)))).collect();
        // Polling seldom, this rank learns of a completion and of the close at once.
        while !ep.wait_all(&mut sends, Some(Duration::ZERO))? {
            std::thread::sleep(MOMENT / 3);
        }
        ep.close()
    });
}

#[apply(everywhere)]
fn ranks_that_close_with_unmatched_large_sends_to_each_other_all_return(job: Job) {
    job.run(3, &[], |mut ep| {
        ep.barrier(&ep.world())?;
        let _unmatched: Vec<_> =
            others(&ep).map(|to| ep.start_send(to, DATA, payload(0, LARGE))).collect();
        // A peer that has not begun to close takes its message, and one that has does not.
        match ep.close() {
            Err(Error::Undelivered { first, .. }) => {
                assert!(first.iter().all(|it| matches!(it.reason, Error::PeerClosed { .. })));
                Ok(())
            }
            outcome => outcome,
        }
    });
}

#[apply(everywhere)]
fn dropped_sends_are_delivered_by_the_close(job: Job) {
    let lengths = || [4000; 1000].into_iter().chain(LENGTHS).enumerate();
    job.run(2, &[], |mut ep| {
        if ep.rank() == Rank(0) {
            lengths().for_each(|(nth, len)| post(&mut ep, Rank(1), DATA, payload(nth, len)));
            drop(ep.start_ssend(Rank(1), DATA, payload(0, 8)));
            cue::give("all are started");
            return ep.close();
        }
        cue::take("all are started");
        lengths().try_for_each(|(nth, len)| expect(&mut ep, Rank(0), DATA, nth, len))?;
        expect(&mut ep, Rank(0), DATA, 0, 8)
    });
}

/// The receiver waits for a message that never comes, and only the close can tell it so.
#[apply(everywhere)]
fn a_close_does_not_wait_for_a_receive_even_past_the_budget(job: Job) {
    job.set("NEARWIRE_UNEXPECTED_BUDGET", "100K").run(2, &[], |mut ep| {
        if ep.rank() == Rank(0) {
            (0..2).for_each(|nth| post(&mut ep, Rank(1), DATA, payload(nth, LARGE)));
            return ep.close();
        }
        assert_fails!(ep.recv(Rank(0), OTHER, &mut 0u8), Error::PeerClosed { .. });
        (0..2).try_for_each(|nth| expect(&mut ep, Rank(0), DATA, nth, LARGE))
    });
}

#[apply(on_each_transport)]
fn a_flush_and_a_close_each_say_once_which_sends_were_not_delivered(job: Job) {
    job.run(2, &[], |mut ep| {
        if ep.rank() == Rank(1) {
            return ep.probe(Rank(0), DATA).map(drop);
        }
        post(&mut ep, Rank(1), DATA, payload(0, LARGE));
        let words =
            format!("1 sends were not delivered; {LARGE} bytes to rank 1 with tag 1: rank 1");
        assert_fails!(ep.flush(), Error::Undelivered { count: 1, .. }, &words);
        ep.flush()?;
        (0..20).for_each(|_| post(&mut ep, Rank(1), OTHER, Vec::new()));
        let _never_waited_for = ep.start_send(Rank(1), OTHER, vec![0u8]);
        assert_fails!(ep.close(), Error::Undelivered { count: 21, .. }, "has closed its endpoint");
        Ok(())
    });
}

#[apply(everywhere)]
fn after_a_flush_a_rank_may_exit(job: Job) {
    let lengths = || LENGTHS.repeat(10).into_iter().enumerate();
    job.run(2, &[0], |mut ep| {
        if ep.rank() == Rank(0) {
            lengths().for_each(|(nth, len)| post(&mut ep, Rank(1), DATA, payload(nth, len)));
            ep.flush()?;
            std::process::exit(3);
        }
        lengths().try_for_each(|(nth, len)| expect(&mut ep, Rank(0), DATA, nth, len))
    });
}

#[apply(on_each_transport)]
fn closing_is_no_barrier(job: Job) {
    job.run(2, &[], |mut ep| {
        if ep.rank() == Rank(0) {
            cue::take("rank 1 has closed");
            assert_fails!(ep.recv(Rank(1), DATA, &mut 0u8), Error::PeerClosed { .. });
        } else {
            ep.close()?;
            cue::give("rank 1 has closed");
        }
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_close_fails_what_is_directed_at_that_rank_but_no_wildcard(job: Job) {
    job.run(3, &[], |mut ep| {
        let processes = Victim::all(&mut ep)?;
        match ep.rank() {
            Rank(0) => {
                let mut wildcard = ep.start_recv_vec::<u8>(Source::Any, DATA);
                let mut unwanted = ep.start_send(Rank(1), OTHER, payload(0, LARGE));
                signal(&mut ep, Rank(1))?;
                assert_fails!(ep.wait(&mut unwanted), Error::PeerClosed { .. }, "rank 1 on ");
                assert_fails!(ep.send(Rank(1), DATA, b""), Error::PeerClosed { .. }, "has closed");
                processes[1].await_end();
                assert_eq!(ep.wait_timeout(&mut wildcard, Duration::from_secs(1))?, None);
                signal(&mut ep, Rank(2))?;
                assert_eq!(ep.wait(&mut wildcard)?.source, Rank(2));
                assert_fails!(ep.recv(Source::Any, DATA, &mut 0u8), Error::Deadlock(_));
                assert_eq!(ep.failures()?, []);
                Ok(())
            }
            Rank(1) => hear(&mut ep, Rank(0)),
            _ => hear(&mut ep, Rank(0)).and_then(|()| ep.send(Rank(0), DATA, b"last")),
        }
    });
}

/// Rank 1 does `last` and closes, and rank 0 goes on once that process has ended.
fn after_a_close(
    job: Job,
    before: impl FnOnce(&mut Endpoint) -> Result<()>,
    last: impl FnOnce(&mut Endpoint) -> Result<()>,
    after: impl FnOnce(&mut Endpoint) -> Result<()>,
) {
    job.run(2, &[], |mut ep| {
        let processes = Victim::all(&mut ep)?;
        if ep.rank() == Rank(1) {
            cue::take("go");
            return last(&mut ep);
        }
        before(&mut ep)?;
        cue::give("go");
        processes[1].await_end();
        std::thread::sleep(Duration::from_millis(200));
        after(&mut ep)
    });
}

#[test]
fn a_dropped_receive_does_not_take_the_last_message_of_a_rank_that_has_closed() {
    after_a_close(
        Job::new(Layout::Shm),
        |ep| {
            drop(ep.start_recv_vec::<u8>(Rank(1), DATA));
            Ok(())
        },
        |ep| ep.send(Rank(0), DATA, &payload(0, 8)),
        |ep| ep.progress().and_then(|_| expect(ep, Rank(1), DATA, 0, 8)),
    );
}

#[test]
fn a_subscription_does_not_hide_that_nobody_is_left() {
    after_a_close(
        Job::new(Layout::Shm),
        |ep| ep.subscribe::<u8>(Source::Any, OTHER, |_, _| {}).map(drop),
        |_| Ok(()),
        |ep| {
            assert_fails!(ep.recv(Source::Any, DATA, &mut 0u8), Error::Deadlock(_));
            Ok(())
        },
    );
}

#[apply(on_each_transport)]
fn an_exchange_ends_when_its_send_fails(job: Job) {
    job.run(3, &[], |mut ep| match ep.rank() {
        Rank(0) => {
            assert_fails!(ep.probe(Rank(2), DATA), Error::PeerClosed { .. });
            let exchanged = ep.send_recv(Rank(2), DATA, &0u8, Source::Any, DATA, &mut 0u8);
            assert_fails!(exchanged, Error::PeerClosed { .. });
            signal(&mut ep, Rank(1))
        }
        Rank(1) => hear(&mut ep, Rank(0)),
        _ => Ok(()),
    });
}

#[test]
fn a_first_send_to_a_remote_rank_that_closed_long_ago_fails() {
    Job::new(Layout::Fabric).run(2, &[], |mut ep| {
        if ep.rank() == Rank(1) {
            return ep.close().map(|()| cue::give("closed"));
        }
        cue::take("closed");
        assert_fails!(ep.send(Rank(1), DATA, &0u8), Error::PeerClosed { .. });
        Ok(())
    });
}

#[test]
fn a_loan_that_a_closed_rank_never_opened_comes_back_but_its_view_does_not() {
    Job::new(Layout::Shm).set("NEARWIRE_LOAN_POOL", "1MiB").run(2, &[], |mut ep| {
        if ep.rank() == Rank(1) {
            let view = ep.recv_view::<u8>(Rank(0), DATA)?;
            cue::give("viewed");
            cue::take("lent");
            ep.close()?;
            cue::take("lent again");
            assert!(view.iter().all(|&byte| byte == 1));
            return Ok(());
        }
        let lend =
            |ep: &mut Endpoint, len, byte| ep.loan::<u8>(len).map(|mut it| (it.fill(byte), it).1);
        lend(&mut ep, KIB, 1).and_then(|loan| ep.send_loan(Rank(1), DATA, loan))?;
        cue::take("viewed");
        lend(&mut ep, 700 * KIB, 2).and_then(|loan| ep.send_loan(Rank(1), DATA, loan))?;
        cue::give("lent");
        lend(&mut ep, 700 * KIB, 3).map(|_| cue::give("lent again"))
    });
}
