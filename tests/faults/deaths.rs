//! A peer is killed at each point of the protocol. What needs it fails, no part of a message passes
//! for the whole, and the other ranks go on.

use crate::prelude::*;
use crate::victim::{assert_lost, die};

const VICTIM: Rank = Rank(2);
/// Longer than anything that buffers it on the way.
const LONG: usize = 64 * MIB;

/// Runs the victim's part, and kills it. After the survivor's part, two ranks check that they still
/// reach each other, and no longer the victim.
fn kill_after(
    job: Job,
    victim: impl FnOnce(&mut Endpoint, Rank) -> Result<()>,
    survivor: impl FnOnce(&mut Endpoint) -> Result<()>,
) {
    let ended = job.run(3, &[VICTIM.0], |mut ep| {
        match ep.rank() {
            VICTIM => victim(&mut ep, Rank(0)).map(|()| die())?,
            Rank(0) => survivor(&mut ep)?,
            _ => {}
        }
        let other = Rank(1 - ep.rank().0);
        for len in LENGTHS {
            let mut buffer = vec![0u8; len];
            ep.send_recv(other, DATA, &payload(0, len), other, DATA, &mut buffer)?;
            assert_payload(&buffer, 0, len);
        }
        assert_lost(ep.probe(VICTIM, OTHER), VICTIM);
        assert_lost(ep.send(VICTIM, DATA, b""), VICTIM);
        assert!(ep.failures()?.iter().map(|failure| failure.rank).eq([VICTIM]));
        ep.close()
    });
    assert!(ended.stderr.contains("rank 2 was killed by SIGKILL"), "{}", ended.stderr);
}

#[apply(on_each_transport)]
fn before_first_contact(job: Job) {
    kill_after(
        job,
        |_, _| Ok(()),
        |ep| {
            assert_lost(ep.ssend(VICTIM, DATA, b"anyone there?"), VICTIM);
            Ok(())
        },
    );
}

/// The victim's last message is only partly in the ring.
fn in_a_stream_of_messages(job: Job, post_first: bool) {
    const LEN: usize = 60_000;
    const COUNT: usize = 300;
    let local = job.is_local();
    kill_after(
        job,
        |ep, to| {
            hear(ep, to)?;
            cue::poll_until(ep, "the receiver has stopped polling")?;
            let mut sends: Vec<_> =
                (0..COUNT).map(|nth| ep.start_send(to, DATA, payload(nth, LEN))).collect();
            ep.wait_all(&mut sends, Some(MOMENT))?;
            let completed = sends.iter().filter(|send| send.buffer().is_some()).count();
            cue::give(&format!("{completed} sends completed"));
            cue::give("the victim is dying");
            Ok(())
        },
        |ep| {
            let start = |ep: &mut Endpoint| ep.start_recv_vec::<u8>(VICTIM, DATA);
            let mut receives: Vec<_> =
                (0..COUNT).filter(|_| post_first).map(|_| start(ep)).collect();
            signal(ep, VICTIM)?;
            cue::give("the receiver has stopped polling");
            cue::take("the victim is dying");
            assert_lost(ep.probe(VICTIM, OTHER), VICTIM);
            receives.resize_with(COUNT, || start(ep));

            let whole = receives.iter_mut().map_while(|it| ep.wait(it).ok()).count();
            for (nth, receive) in receives[..whole].iter().enumerate() {
                assert_payload(receive.buffer().unwrap(), nth, LEN);
            }
            receives[whole..].iter_mut().for_each(|it| assert_lost(ep.wait(it), VICTIM));
            assert!(!local || whole > 0 && cue::is_given(&format!("{whole} sends completed")));
            Ok(())
        },
    );
}

#[apply(on_each_transport)]
fn in_the_middle_of_an_expected_message(job: Job) {
    in_a_stream_of_messages(job, true);
}

#[apply(on_each_transport)]
fn in_the_middle_of_an_unexpected_message(job: Job) {
    in_a_stream_of_messages(job, false);
}

#[apply(on_each_transport)]
fn with_a_large_send_announced(job: Job) {
    kill_after(
        job,
        |ep, to| {
            post(ep, to, DATA, payload(0, LARGE));
            hear(ep, to)
        },
        |ep| {
            ep.probe(VICTIM, DATA)?;
            post(ep, VICTIM, SIGNAL, Vec::new());
            assert_lost(ep.probe(VICTIM, OTHER), VICTIM);
            assert_lost(ep.recv_view::<u8>(VICTIM, DATA), VICTIM);
            Ok(())
        },
    );
}

#[apply(on_each_transport)]
fn in_the_middle_of_its_large_send(job: Job) {
    kill_after(
        job,
        |ep, to| {
            post(ep, to, DATA, payload(0, LONG));
            cue::poll_until(ep, "it has asked for the payload")?;
            std::thread::sleep(MOMENT);
            ep.progress()?;
            cue::give("the victim is dying");
            Ok(())
        },
        |ep| {
            let mut buffer = vec![0u8; LONG];
            ep.probe(VICTIM, DATA)?;
            let outcome = ep.scope(|s| {
                s.recv(VICTIM, DATA, &mut buffer)?;
                cue::give("it has asked for the payload");
                cue::take("the victim is dying");
                Ok(())
            });
            assert_lost(outcome, VICTIM);
            Ok(())
        },
    );
}

#[apply(on_each_transport)]
fn in_the_middle_of_its_large_receive(job: Job) {
    kill_after(
        job,
        |ep, from| {
            ep.probe(from, DATA)?;
            std::mem::forget(ep.start_recv_vec::<u8>(from, DATA));
            cue::take("the payload is on its way");
            Ok(())
        },
        |ep| {
            let mut send = ep.start_send(VICTIM, DATA, payload(0, LONG));
            while ep.snapshot()?.pending[0].activity != nearwire::Activity::Sending {
                ep.wait_timeout(&mut send, MOMENT)?;
            }
            cue::give("the payload is on its way");
            assert_lost(ep.wait(&mut send), VICTIM);
            assert_payload(send.buffer().unwrap(), 0, LONG);
            Ok(())
        },
    );
}

#[apply(on_each_transport)]
fn holding_a_loan_and_having_made_one(job: Job) {
    kill_after(
        job.set("NEARWIRE_LOAN_POOL", "1MiB"),
        |ep, peer| {
            let mut loan = ep.loan(MIB)?;
            loan.copy_from_slice(&payload(0, MIB));
            ep.send_loan(peer, DATA, loan)?;
            ep.recv_view::<u8>(peer, DATA).map(std::mem::forget)?;
            hear(ep, peer)
        },
        |ep| {
            let view = ep.recv_view(VICTIM, DATA)?;
            let whole_pool = ep.loan::<u8>(MIB)?;
            ep.send_loan(VICTIM, DATA, whole_pool)?;
            post(ep, VICTIM, SIGNAL, Vec::new());
            ep.loan::<u8>(MIB)?;
            assert_lost(ep.probe(VICTIM, OTHER), VICTIM);
            assert_payload(&view, 0, MIB);
            Ok(())
        },
    );
}
