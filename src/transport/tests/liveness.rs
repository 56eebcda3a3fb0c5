//! Busy is not dead, and closed is not failed.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::{Member, introduce, loopback, on_every_network, run, run_for, start, start_with};
use crate::Rank;
use crate::transport::Departure;
use crate::transport::wire::hello;
use crate::transport::wire::record::Control;

on_every_network!(
    what_a_rank_sent_before_it_closed_arrives,
    ranks_that_close_together_all_settle,
    a_death_is_reported_once_with_host_addresses_and_provider,
    a_busy_peer_outlasts_every_timeout,
);

fn departure(members: &mut [Member]) -> (Rank, Departure) {
    run(members, |all| !all[0].log.departed.is_empty());
    let (rank, host, how) = members[0].log.departed[0].clone();
    assert_eq!(*host, format!("host{rank}"));
    (rank, how)
}

fn close_last(job: &mut Vec<Member>) {
    run(job, |job| job.last_mut().unwrap().wire().settled());
    job.pop().unwrap().wire().close();
}

fn what_a_rank_sent_before_it_closed_arrives(provider: &str) {
    let mut job = start(provider, 2);
    assert!((0..12).all(|index| job[1].send(0, &[index; 100])));
    run_for(&mut job[1..], Duration::from_millis(100));
    // Only a provider's packets wait for the receiver to report them.
    assert_eq!(job[1].wire().settled(), provider == "none");
    close_last(&mut job);
    assert_eq!(departure(&mut job), (Rank(1), Departure::Closed));
    assert_eq!(job[0].log.frames.len(), 12);
}

fn ranks_that_close_together_all_settle(provider: &str) {
    let mut job = start(provider, 3);
    for (from, to) in [(0, 1), (1, 0), (1, 2), (2, 0)] {
        assert!(job[from].send(to, b"last words"));
    }
    while !job.is_empty() {
        close_last(&mut job);
    }
}

fn a_death_is_reported_once_with_host_addresses_and_provider(provider: &str) {
    let mut job = start(provider, 4);
    introduce(&mut job, 0, 3);
    job[0].awaited.ranks = vec![Rank(3)];
    run_for(&mut job, Duration::from_millis(100));
    job.truncate(2);
    // A provider may take it, or find at once that the connection has ended.
    job[0].send(3, b"anybody there?");
    // Rank 2 died before first contact, and may be reported first.
    run(&mut job, |job| job[0].log.departed.iter().any(|gone| gone.0 == Rank(3)));
    job[0].awaited.anyone = true;
    run(&mut job, |job| job[0].log.departed.len() > 1);
    introduce(&mut job, 0, 1);
    run_for(&mut job, Duration::from_millis(100));

    job[0].log.departed.sort_by_key(|gone| gone.0);
    let [(Rank(2), _, Departure::Failed(_)), (Rank(3), host, Departure::Failed(cause))] =
        &job[0].log.departed[..]
    else {
        panic!("{:?}", job[0].log.departed)
    };
    assert_eq!(&**host, "host3");
    assert!(cause.contains("from 127.0.0.1 to 127.0.0.1:") && cause.contains(provider), "{cause}");
}

fn a_busy_peer_outlasts_every_timeout(provider: &str) {
    let (second, instant) = (Duration::from_secs(1), Duration::from_millis(10));
    let hasty = loopback(provider).host_timeout(second).connect_timeout(instant).connect_retries(0);
    let mut job = start_with(hasty, 2);
    job[0].awaited.anyone = true;
    assert!(job[0].send(1, b"no hurry"));
    run_for(&mut job[..1], 3 * second);
    run(&mut job, |job| !job[1].log.frames.is_empty());
    assert!(job.iter().all(|member| member.log.departed.is_empty()));
}

#[test]
fn a_close_before_first_contact_is_no_failure() {
    let mut job = start("none", 2);
    assert!(job[1].wire().settled());
    job.pop().unwrap().wire().close();
    job[0].awaited.ranks = vec![Rank(1)];
    assert_eq!(departure(&mut job), (Rank(1), Departure::Closed));
}

#[test]
fn a_first_frame_to_a_rank_that_is_leaving_does_not_hold_up_a_close() {
    let mut job = start("tcp", 2);
    job.pop();
    run(&mut job, |job| job[0].with_tcp(|tcp| !tcp.is_present(Rank(1))));
    job[0].send(1, b"too late");
    run(&mut job, |job| job[0].wire().settled());
}

#[test]
fn a_goodbye_completes_the_frames_that_arrived() {
    let mut job = start("sockets", 2);
    introduce(&mut job, 0, 1);
    assert!(job[0].send(1, b"last"));
    run(&mut job[1..], |receiver| !receiver[0].log.frames.is_empty());
    job.pop().unwrap().wire().close();
    run(&mut job, |job| job[0].wire().settled());
    assert_eq!(job[0].wire().in_flight(Rank(1)), 0);
}

#[test]
fn ranks_that_call_each_other_at_once_still_see_the_end() {
    for (dying, surviving) in [(0, 1), (1, 0)] {
        let mut job = start("none", 2);
        for (rank, peer) in [(0, 1), (1, 0)] {
            job[rank].wire().connect(Rank(peer)).unwrap();
            job[rank].with_tcp(|tcp| tcp.dial(Rank(peer), Duration::from_secs(1)));
        }
        run_for(&mut job, Duration::from_millis(600));
        assert!(job[surviving].log.departed.is_empty());
        job.remove(dying);
        assert!(matches!(departure(&mut job), (_, Departure::Failed(_))));
    }
}

#[test]
fn a_peer_that_is_left_out_is_never_reported() {
    let mut job = start("none", 3);
    job[0].with_tcp(|tcp| tcp.roster.strike_off(Rank(1)));
    job[0].awaited.anyone = true;
    job.truncate(1);
    assert_eq!(departure(&mut job).0, Rank(2));
    assert_eq!(job[0].log.departed.len(), 1);
}

#[test]
fn a_peer_that_is_disowned_counts_this_rank_as_failed() {
    let mut job = start("none", 2);
    introduce(&mut job, 0, 1);
    job[1].wire().disown(Rank(0));
    job[0].awaited.anyone = true;
    assert!(matches!(departure(&mut job), (Rank(1), Departure::Unreachable(_))));
}

#[test]
fn strangers_at_the_listener_are_turned_away() {
    let mut job = start("none", 2);
    let listener = job[0].with_tcp(|tcp| tcp.address().listeners[0]);
    let wrong = [(1, 1, 0), (0xfeed, 1, 1), (0xfeed, 0, 0), (0xfeed, 2, 0)];
    let wrong = wrong.map(|(key, from, to)| hello::encode(key, Rank(from), Rank(to)));
    for hello in wrong.into_iter().chain([vec![b'x'; hello::LEN]]) {
        let mut stranger = TcpStream::connect(listener).unwrap();
        stranger.write_all(&[&hello[..], &Control::Goodbye.record()].concat()).unwrap();
        stranger.set_nonblocking(true).unwrap();
        let open = |error: std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
        run(&mut job, |_| !stranger.read(&mut [0]).is_err_and(open));
    }
    introduce(&mut job, 0, 1);
    run_for(&mut job, Duration::from_millis(100));
    assert!(job[0].log.departed.is_empty());
}

#[test]
fn a_forked_child_does_not_hide_a_death() {
    let mut job = start("none", 2);
    job[0].awaited.anyone = true;
    run_for(&mut job, Duration::from_millis(100));
    // SAFETY: the child only sleeps and exits.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(100);
            libc::_exit(0);
        }
        child
    };
    let child = rustix::process::Pid::from_raw(child).unwrap();
    job.pop();
    let seen = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| departure(&mut job)));
    rustix::process::kill_process(child, rustix::process::Signal::KILL).unwrap();
    rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty()).unwrap();
    assert!(matches!(seen, Ok((Rank(1), Departure::Failed(_)))));
}

/// In a job of 40, these are none of rank 0's witnesses.
const FAR: [Rank; 2] = [Rank(21), Rank(20)];

#[test]
fn in_a_large_job_a_wildcard_tells_a_death_from_a_close_without_any_contact() {
    let mut job = start("none", 40);
    job.remove(FAR[0].index()).wire().close();
    job[0].awaited.anyone = true;
    run(&mut job, |job| !job[0].log.departed.is_empty());
    assert!(!job[0].with_tcp(|tcp| tcp.is_open(FAR[1])));
    job.remove(FAR[1].index());
    run(&mut job, |job| job[0].log.departed.len() > 1);
    let [(closed, _, Departure::Closed), (dead, _, Departure::Failed(_))] = job[0].log.departed[..]
    else {
        panic!("{:?}", job[0].log.departed)
    };
    assert_eq!([closed, dead], FAR);
}

#[test]
fn a_rank_that_gives_a_live_peer_up_tells_nobody_that_it_died() {
    let mut job = start("none", 3);
    introduce(&mut job, 0, 1);
    job[1].wire().disown(Rank(0));
    assert!(matches!(departure(&mut job), (Rank(1), Departure::Unreachable(_))));
    run_for(&mut job, Duration::from_secs(1));
    assert!(job[2].log.departed.is_empty());
}

#[test]
fn a_busy_peer_with_a_full_window_outlasts_the_host_timeout() {
    let mut job = start_with(loopback("none").host_timeout(Duration::from_secs(1)), 2);
    let mut sent = 0;
    while job[0].send(1, &[7; 60_000]) {
        sent += 1;
    }
    run_for(&mut job[..1], Duration::from_secs(4));
    run(&mut job, |job| job[1].log.frames.len() == sent);
    assert!(job.iter().all(|member| member.log.departed.is_empty()));
}
