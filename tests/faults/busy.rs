//! Busy is not dead: a peer that does not poll, for longer than every timeout, causes no error.

use std::thread;

use rustix::process::Signal;

use crate::prelude::*;
use crate::victim::Victim;

/// Longer than the timeouts below, and than the fabric waits for a missing packet.
const ABSENCE: Duration = Duration::from_secs(6);

pub fn impatient(job: Job) -> Job {
    job.set("NEARWIRE_HOST_TIMEOUT", "1s")
        .set("NEARWIRE_CONNECT_TIMEOUT", "300ms")
        .set("NEARWIRE_CONNECT_RETRIES", "1")
}

/// More than the rings and sockets hold, in both directions.
fn swap(ep: &mut Endpoint, meanwhile: impl FnOnce()) -> Result<()> {
    let peer = Rank(1 - ep.rank().0);
    let lengths = || LENGTHS.repeat(20).into_iter().chain([32 * MIB]).enumerate();
    let mut receives: Vec<_> = lengths().map(|_| ep.start_recv_vec(Source::Any, DATA)).collect();
    let mut sends: Vec<_> =
        lengths().map(|(nth, len)| ep.start_send(peer, DATA, payload(nth, len))).collect();
    ep.wait(&mut receives[LENGTHS.len()])?;
    meanwhile();
    ep.wait_all(&mut sends, None)?;
    ep.wait_all(&mut receives, None)?;
    lengths().for_each(|(nth, len)| assert_payload(receives[nth].buffer().unwrap(), nth, len));
    assert_eq!(ep.failures()?, []);
    Ok(())
}

#[apply(on_each_transport)]
fn a_peer_that_computes_before_first_contact(job: Job) {
    impatient(job).all(2, |ep| {
        thread::sleep(ABSENCE * ep.rank().0);
        swap(ep, || {})
    });
}

#[apply(on_each_transport)]
fn a_peer_that_is_stopped_in_the_middle_of_transfers(job: Job) {
    impatient(job).all(2, |ep| {
        let peer = Victim::all(ep)?.remove(1);
        if ep.rank() == Rank(1) {
            return swap(ep, || {});
        }
        swap(ep, || {
            peer.signal(Signal::STOP);
            thread::spawn(move || {
                thread::sleep(ABSENCE);
                peer.signal(Signal::CONT);
            });
        })
    });
}

#[apply(on_each_transport)]
fn a_peer_that_computes_while_its_sender_closes(job: Job) {
    impatient(job).run(2, &[], |mut ep| {
        if ep.rank() == Rank(0) {
            (0..100).try_for_each(|nth| ep.send(Rank(1), DATA, &payload(nth, 100)))?;
        } else {
            ep.probe(Rank(0), DATA)?;
            thread::sleep(ABSENCE);
            (0..100).try_for_each(|nth| expect(&mut ep, Rank(0), DATA, nth, 100))?;
        }
        ep.close()
    });
}

/// The sender makes no call between starting its sends and hearing that they have arrived.
#[test]
fn long_messages_arrive_from_a_local_sender_that_computes() {
    const LONG: usize = 9 * MIB + 1;
    Job::new(Layout::Shm).pair(
        |ep, to| {
            let mut sends =
                [LARGE, LONG, LARGE].map(|len| ep.start_send(to, DATA, payload(len, len)));
            cue::take("they have arrived");
            ep.wait_all(&mut sends, None).map(drop)
        },
        |ep, from| {
            expect(ep, from, DATA, LARGE, LARGE)?;
            let (mut head, mut tail) = (vec![0u8; 1000], vec![0u8; LONG - 1000]);
            ep.recv(from, DATA, &mut nearwire::Scatter::new().and(&mut head).and(&mut tail))?;
            assert_payload(&[head, tail].concat(), LONG, LONG);
            let mut polled = ep.start_recv_vec(from, DATA);
            while ep.test(&mut polled)?.is_none() {}
            assert_payload(polled.buffer().unwrap(), LARGE, LARGE);
            cue::give("they have arrived");
            Ok(())
        },
    );
}

#[test]
fn a_send_that_was_withdrawn_is_not_read_while_its_sender_computes() {
    Job::new(Layout::Shm).pair(
        |ep, to| {
            let mut data = payload(0, LARGE);
            let gives_up =
                |s: &mut nearwire::Scope<'_, '_>| s.progress().and(Err::<(), _>(Error::Cancelled));
            assert_fails!(
                ep.scope(|s| s.send(to, DATA, &data).and_then(|_| gives_up(s))),
                Error::Cancelled
            );
            data.fill(0);
            cue::give("it is withdrawn");
            cue::take("the receiver has waited");
            Ok(())
        },
        |ep, from| {
            cue::take("it is withdrawn");
            let mut receive = ep.start_recv_vec::<u8>(from, DATA);
            assert_eq!(ep.wait_timeout(&mut receive, 10 * MOMENT)?, None);
            cue::give("the receiver has waited");
            assert_fails!(ep.wait(&mut receive), Error::Withdrawn { .. });
            Ok(())
        },
    );
}

/// After the first few, the payload goes with its announcement.
#[test]
fn a_long_send_that_has_been_received_completes_though_later_ones_wait_for_the_receiver() {
    const LEN: usize = 70 * KIB;
    Job::new(Layout::Fabric).pair(
        |ep, to| {
            for _ in 0..20 {
                hear(ep, to)?;
                ep.send(to, DATA, &payload(0, LEN))?;
            }
            hear(ep, to)?;
            let mut send = ep.start_send(to, DATA, payload(0, LEN));
            (0..200).for_each(|nth| post(ep, to, OTHER, payload(nth, 50 * KIB)));
            cue::give("all are started");
            ep.wait(&mut send)?;
            cue::give("it is complete");
            ep.flush()
        },
        |ep, from| {
            for nth in 0..=20 {
                let mut receive = ep.start_recv(from, DATA, vec![0u8; LEN]);
                signal(ep, from)?;
                if nth == 20 {
                    cue::take("all are started");
                }
                ep.wait(&mut receive)?;
            }
            cue::take("it is complete");
            (0..200).try_for_each(|nth| expect(ep, from, OTHER, nth, 50 * KIB))
        },
    );
}
