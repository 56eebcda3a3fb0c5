//! However a rank waits or polls, it learns of a death within 1 s on its node, and 5 s beyond.

use std::sync::mpsc::channel;
use std::thread;
use std::time::Instant;

use crate::prelude::*;
use crate::victim::{Victim, assert_lost, await_death};

const PEER: Rank = Rank(1);

/// Kills [`PEER`] while rank 0 is in `notice`, which must then fail.
fn in_time(job: Job, notice: impl FnOnce(&mut Endpoint) -> Result<()>) {
    let limit = Duration::from_secs(if job.is_local() { 1 } else { 5 });
    job.run(2, &[PEER.0], |mut ep| {
        let victim = Victim::all(&mut ep)?.remove(PEER.index());
        if ep.rank() == PEER {
            return await_death(&mut ep);
        }
        let killer = thread::spawn(move || {
            thread::sleep(5 * MOMENT);
            victim.kill();
            Instant::now()
        });
        assert_lost(notice(&mut ep), PEER);
        let delay = Instant::now() - killer.join().unwrap();
        assert!(delay < limit, "it took {delay:?}");
        Ok(())
    });
}

/// Calls `poll` until it fails, as a program would between pieces of work.
fn polling<T>(mut poll: impl FnMut() -> Result<T>) -> Result<()> {
    loop {
        poll()?;
        thread::sleep(MOMENT);
    }
}

#[apply(on_each_transport)]
fn in_a_receive(job: Job) {
    in_time(job, |ep| ep.recv(PEER, DATA, &mut 0u8).map(drop));
}

#[apply(on_each_transport)]
fn in_a_wildcard_receive(job: Job) {
    in_time(job, |ep| ep.recv(Source::Any, DATA, &mut 0u8).map(drop));
}

#[apply(on_each_transport)]
fn in_a_large_send(job: Job) {
    in_time(job, |ep| ep.send(PEER, DATA, &payload(0, LARGE)));
}

#[apply(on_each_transport)]
fn in_a_barrier(job: Job) {
    in_time(job, |ep| ep.barrier(&ep.world()));
}

#[apply(on_each_transport)]
fn by_testing_a_request(job: Job) {
    in_time(job, |ep| {
        let mut receive = ep.start_recv_vec::<u8>(PEER, DATA);
        polling(|| ep.test(&mut receive))
    });
}

#[apply(on_each_transport)]
fn by_probing(job: Job) {
    in_time(job, |ep| polling(|| ep.try_probe(PEER, DATA)));
}

#[apply(on_each_transport)]
fn by_sending_and_polling(job: Job) {
    in_time(job, |ep| polling(|| ep.progress().and_then(|_| ep.send(PEER, DATA, b"short"))));
}

#[apply(on_each_transport)]
fn in_a_callback(job: Job) {
    in_time(job, |ep| {
        let (tell, heard) = channel();
        let receive = ep.start_recv_vec::<u8>(PEER, DATA);
        ep.on_complete(receive, move |_, outcome, _| tell.send(outcome).unwrap())?;
        polling(|| ep.progress().and_then(|_| heard.try_recv().ok().transpose()))
    });
}

#[apply(on_each_transport)]
fn by_asking_who_has_failed(job: Job) {
    in_time(job, |ep| {
        polling(|| ep.failures()?.pop().map_or(Ok(()), |it| Err(Error::PeerFailed(it.into()))))
    });
}
