//! Names, forks, limits, users and namespaces.

use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;
use std::{process, thread};

use rustix::process::{Resource, Rlimit, Uid, setrlimit};
use shm_ring::{Error, Mpmc, Options, RecvError, Ring, Segment, SendError, Spsc};

use crate::child::{self, Child, PATIENCE, wait_until};
use crate::death::outlive_a_producer;

#[test]
fn processes_meet_by_name_and_stream_bytes() {
    let message = |i: usize| vec![i as u8; i * 7 % 3000];
    if let Some(parent) = child::role() {
        let ring = Ring::<[u8], Spsc>::join(&format!("stream-{parent}"), PATIENCE).unwrap();
        let mut producer = ring.producer().unwrap();
        return (0..5000).for_each(|i| producer.send(&message(i), PATIENCE).unwrap());
    }
    let producer = Child::start(process::id().into(), &[]);
    let ring = Ring::<[u8], Spsc>::with_max_len(4, 3000).unwrap();
    ring.offer(&format!("stream-{}", process::id())).unwrap().admit(PATIENCE).unwrap();
    let mut consumer = ring.consumer().unwrap();
    (0..5000).for_each(|i| assert_eq!(*consumer.recv(PATIENCE).unwrap(), message(i)));
    assert_eq!(consumer.recv(PATIENCE).err(), Some(RecvError::Gone));
    producer.expect_success();
}

#[test]
fn a_forked_child_neither_uses_nor_ends_nor_prolongs_its_parents_seat() {
    if child::role().is_some() {
        let ring = Ring::<u64, Mpmc>::from_fd(child::inherit()).unwrap();
        let mut inherited = ring.producer().unwrap();
        let mut report = Ring::<u8, Spsc>::from_fd(child::inherit()).unwrap().producer();
        // SAFETY: the harness's other thread only waits for this one, and holds no lock.
        if unsafe { libc::fork() } == 0 {
            let refused = inherited.try_send(&0) == Err(SendError::Forked);
            drop(inherited);
            ring.producer().unwrap().try_send(&refused.into()).unwrap();
            // Outlives its parent, with a copy of `report`, until the test closes the socket.
            let _ = UnixStream::from(child::inherit()).read(&mut [0]);
            process::exit(0);
        }
        report.as_mut().unwrap().try_send(&0).unwrap();
        child::linger();
    }
    let (ring, report) = (Ring::<u64, Mpmc>::new(4).unwrap(), Ring::<u8, Spsc>::new(1).unwrap());
    let (_until_the_end, leash) = UnixStream::pair().unwrap();
    let mut parent = Child::start(0, &[ring.as_fd(), report.as_fd(), leash.as_fd()]);
    let (mut consumer, mut report) = (ring.consumer().unwrap(), report.consumer().unwrap());
    report.recv(PATIENCE).unwrap();
    assert_eq!(*consumer.recv(PATIENCE).unwrap(), 1);
    assert_eq!(consumer.recv(Some(Duration::from_millis(100))).err(), Some(RecvError::Empty));
    parent.kill();
    assert_eq!(report.recv(PATIENCE).err(), Some(RecvError::Gone));
}

#[test]
fn limits_on_memory_are_errors_that_give_the_bytes() {
    if child::role().is_none() {
        return Child::start(0, &[]).expect_success();
    }
    let limit = |resource, bytes| setrlimit(resource, Rlimit { current: bytes, maximum: bytes });
    limit(Resource::As, Some(1 << 32)).unwrap();
    let refusal = Segment::create("test", 1 << 33).unwrap().map(0, 1 << 33);
    assert!(matches!(refusal, Err(Error::Memory { bytes: 0x2_0000_0000, .. })));
    limit(Resource::Fsize, Some(4096)).unwrap();
    let refusal = Segment::create("test", 4097);
    assert!(matches!(refusal, Err(Error::FileSizeLimit { bytes: 4097, limit: 4096 })));
}

#[test]
#[ignore = "needs root; scripts/checks/full/ring-privileged runs it"]
fn life_and_death_are_seen_across_pid_namespaces() {
    outlive_a_producer::<Mpmc>(&["unshare", "--pid", "--kill-child"]);
}

#[test]
#[ignore = "needs root; scripts/checks/full/ring-privileged runs it"]
fn a_name_is_neither_served_to_another_user_nor_taken_from_one() {
    let (ours, theirs) = (format!("ours-{}", process::id()), format!("theirs-{}", process::id()));
    let offer = Ring::<u64, Spsc>::new(4).unwrap().offer(&ours).unwrap();
    let (mut visitor, _squatter) = visit_and_squat(&ours, &theirs);
    assert!(offer.admit(Some(Duration::ZERO)).is_err());
    visitor.set_nonblocking(true).unwrap();
    wait_until("the visitor is turned away", || matches!(visitor.read(&mut [0]), Ok(0)));
    let Err(Error::Name { source, .. }) = Ring::<u64, Spsc>::join(&theirs, PATIENCE) else {
        panic!("joined another user's ring");
    };
    assert_eq!(source.kind(), ErrorKind::PermissionDenied);
}

#[test]
#[ignore = "needs root; scripts/checks/full/ring-privileged runs it"]
fn an_open_name_is_neither_served_to_another_user_nor_taken_from_one() {
    let open = |name: &str| Ring::<u64, Spsc>::open(name, Options::new(4), PATIENCE);
    let [ours, theirs] = ["kept", "squatted"].map(|name| format!("{name}-{}", process::id()));
    let _ring = open(&ours).unwrap();
    let (mut visitor, _squatter) = visit_and_squat(&ours, &theirs);
    visitor.set_read_timeout(PATIENCE).unwrap();
    assert_eq!(visitor.read(&mut [0]).unwrap(), 0);
    let Err(Error::Name { source, .. }) = open(&theirs) else { panic!("opened another's ring") };
    assert_eq!(source.kind(), ErrorKind::PermissionDenied);
}

/// As another user, calls at one of root's names and binds another.
fn visit_and_squat(visited: &str, squatted: &str) -> (UnixStream, UnixListener) {
    let address = |name| SocketAddr::from_abstract_name(format!("shm-ring/0/{name}")).unwrap();
    thread::scope(|scope| {
        let stranger = scope.spawn(|| {
            rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
            let visitor = UnixStream::connect_addr(&address(visited)).unwrap();
            (visitor, UnixListener::bind_addr(&address(squatted)).unwrap())
        });
        stranger.join().unwrap()
    })
}
