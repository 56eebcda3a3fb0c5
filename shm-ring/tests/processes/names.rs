//! Meeting by name in any order, and how long a name lasts.

use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process;

use shm_ring::{Mpmc, Options, RecvError, Ring};

use crate::child::{self, Child, PATIENCE, wait_until};

/// The ring that a test and its children know by this name.
fn open(name: &str) -> Ring<u64, Mpmc> {
    let test =
        if child::role().is_some() { std::os::unix::process::parent_id() } else { process::id() };
    Ring::open(&format!("{name}-{test}"), Options::new(16), PATIENCE).unwrap()
}

/// Starts a child, and returns once it has called `report`.
fn start_and_await(role: u64) -> (Child, UnixStream) {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(PATIENCE).unwrap();
    let child = Child::start(role, &[theirs.as_fd()]);
    ours.read_exact(&mut [0]).unwrap();
    (child, ours)
}

fn report() -> UnixStream {
    let parent = UnixStream::from(child::inherit());
    rustix::io::write(&parent, &[0]).unwrap();
    parent
}

fn drain(ring: &Ring<u64, Mpmc>) -> Vec<u64> {
    let mut consumer = ring.consumer().unwrap();
    std::iter::from_fn(|| consumer.try_recv().ok().map(|item| *item)).collect()
}

#[test]
fn programs_that_start_at_once_all_get_the_same_ring() {
    if let Some(role) = child::role() {
        let mut producer = open("race").producer().unwrap();
        producer.try_send(&role).unwrap();
        child::linger();
    }
    let _children: Vec<_> = (0..8).map(|role| Child::start(role, &[])).collect();
    let mut consumer = open("race").consumer().unwrap();
    let mut roles = [(); 8].map(|()| *consumer.recv(PATIENCE).unwrap());
    roles.sort_unstable();
    assert_eq!(roles, [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn a_name_lasts_exactly_as_long_as_any_member() {
    if let Some(role) = child::role() {
        let mut producer = open("relay").producer().unwrap();
        producer.try_send(&role).unwrap();
        report();
        child::linger();
    }
    let mut member = start_and_await(0).0;
    for role in 1..4 {
        // Each is let in by the one before, who is then killed.
        member = start_and_await(role).0;
    }
    let mut stopped = start_and_await(4).0;
    stopped.stop();
    assert_eq!(drain(&open("relay")), [0, 1, 2, 3, 4]);
    member.kill();
    stopped.kill();
    let fresh = open("relay").consumer().unwrap().try_recv().err();
    assert_eq!(fresh, Some(RecvError::Empty), "it has had no producer");
}

#[test]
fn a_forked_child_keeps_a_name_only_if_it_makes_an_end() {
    if let Some(makes_an_end) = child::role() {
        let ring = open("forked");
        ring.producer().unwrap().try_send(&7).unwrap();
        // SAFETY: the other threads only wait, for this one or for a caller, and hold no lock.
        if unsafe { libc::fork() } == 0 {
            let _end = (makes_an_end == 1).then(|| ring.producer().unwrap());
            // Outlives its parent, until the test closes the socket.
            let _ = report().read(&mut [0]);
            process::exit(0);
        }
        child::linger();
    }
    for (makes_an_end, expected) in [(0, &[][..]), (1, &[7])] {
        let (mut parent, leash) = start_and_await(makes_an_end);
        parent.kill();
        assert_eq!(drain(&open("forked")), expected);
        leash.shutdown(std::net::Shutdown::Write).unwrap();
        wait_until("the child ends", || matches!((&leash).read(&mut [0]), Ok(0)));
    }
}
