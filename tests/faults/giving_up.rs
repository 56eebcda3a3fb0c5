//! Receives that are given up when a peer has gone.

use crate::prelude::*;
use crate::victim::{Victim, assert_lost, die};

const SENT: [usize; 3] = [8, 60 * KIB, LARGE];

/// Rank 0 has a finished receive for each of rank 1's messages, and a later one for each that has
/// none. Once rank 1 has gone it drops the first lot.
fn after_a_departure(job: Job, dies: bool) {
    job.run(2, if dies { &[1] } else { &[] }, |mut ep| {
        if ep.rank() == Rank(1) {
            for (seed, len) in SENT.into_iter().enumerate() {
                ep.send(Rank(0), DATA, &payload(seed, len))?;
            }
            hear(&mut ep, Rank(0))?;
            return if dies { die() } else { ep.close() };
        }
        let mut start = || SENT.map(|_| ep.start_recv(Rank(1), DATA, vec![0u8; LARGE]));
        let (unwanted, later) = (start(), start());
        unwanted.iter().try_for_each(|receive| ep.wait_any(&[receive], None).map(drop))?;
        post(&mut ep, Rank(1), SIGNAL, Vec::new());
        assert_fails!(ep.probe(Rank(1), OTHER), Error::PeerFailed(_) | Error::PeerClosed { .. });

        drop(unwanted);
        for (seed, mut receive) in later.into_iter().enumerate() {
            let len = ep.wait(&mut receive)?.len;
            assert_payload(&receive.buffer().unwrap()[..len], seed, SENT[seed]);
        }
        Ok(())
    });
}

#[apply(everywhere)]
fn messages_that_return_after_their_sender_has_closed_come_before_the_news(job: Job) {
    after_a_departure(job, false);
}

#[apply(everywhere)]
fn messages_that_return_after_their_sender_has_died_come_before_the_news(job: Job) {
    after_a_departure(job, true);
}

#[apply(on_each_transport)]
fn a_transfer_that_is_given_up_and_then_loses_its_sender_fails_the_next_receive(job: Job) {
    job.run(2, &[1], |mut ep| {
        let victims = Victim::all(&mut ep)?;
        if ep.rank() == Rank(1) {
            post(&mut ep, Rank(0), DATA, payload(0, LARGE));
            signal(&mut ep, Rank(0))?;
            cue::give("the sender has stopped");
            cue::take("a cue that nobody gives");
        }
        hear(&mut ep, Rank(1))?;
        cue::take("the sender has stopped");
        let mut unwanted = ep.start_recv(Rank(1), DATA, vec![0u8; LARGE]);
        ep.progress()?;
        assert!(ep.put_back(&mut unwanted)?);
        victims[1].kill();
        assert_lost(ep.recv_vec::<u8>(Rank(1), DATA).map(drop), Rank(1));
        Ok(())
    });
}

#[apply(everywhere)]
fn an_exchange_whose_send_fails_leaves_its_message_queued(job: Job) {
    job.run(3, &[], |mut ep| {
        ep.barrier(&ep.world())?;
        let (gone, sender) = (Rank(1), Rank(2));
        if ep.rank() == sender {
            for (seed, len) in SENT.into_iter().enumerate() {
                ep.send(Rank(0), DATA, &payload(seed, len))?;
            }
        } else if ep.rank() == Rank(0) {
            assert_fails!(ep.probe(gone, DATA), Error::PeerClosed { .. });
            for (seed, len) in SENT.into_iter().enumerate() {
                ep.probe(sender, DATA)?;
                let outcome = ep.send_recv(gone, DATA, b"", sender, DATA, &mut vec![0u8; len]);
                assert_fails!(outcome, Error::PeerClosed { .. });
                expect(&mut ep, sender, DATA, seed, len)?;
            }
        }
        ep.close()
    });
}
