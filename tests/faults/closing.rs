//! Closing loses nothing that has completed, and waits for nothing else.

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
        ep.close()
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
