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
