//! What the other ranks see of a rank that fails, and how they go on.

use std::sync::mpsc::channel;

use libc::{SYS_accept4, SYS_connect, SYS_epoll_ctl, SYS_memfd_create, SYS_recvmsg, SYS_sendmsg};

use crate::harness::job::{has_passed, rank};
use crate::prelude::*;
use crate::seccomp;
use crate::victim::{Victim, assert_lost, die};

/// Ranks 2 and 3 die, each on its cue. Rank 1 sends to rank 0 when it is told to.
fn with_two_deaths(job: Job, rank_0: impl FnOnce(&mut Endpoint) -> Result<()>) {
    job.run(4, &[2, 3], |mut ep| match ep.rank() {
        Rank(0) => rank_0(&mut ep),
        Rank(1) => hear(&mut ep, Rank(0)).and_then(|()| ep.ssend(Rank(0), DATA, b"alive")),
        doomed => {
            cue::take(&format!("die, {doomed}"));
            die()
        }
    });
}

fn condemn(rank: u32) -> Rank {
    cue::give(&format!("die, {rank}"));
    Rank(rank)
}

#[apply(on_each_transport)]
fn a_pending_wildcard_reports_each_failure_once_and_then_its_message(job: Job) {
    with_two_deaths(job, |ep| {
        let mut wildcard = [ep.start_recv_vec::<u8>(Source::Any, DATA)];
        for doomed in [2, 3].into_iter().map(condemn) {
            assert_eq!(ep.wait_any(&wildcard, None)?, Some(0));
            assert_lost(ep.wait(&mut wildcard[0]), doomed);
            assert_eq!(ep.wait_timeout(&mut wildcard[0], MOMENT)?, None);
        }
        signal(ep, Rank(1))?;
        assert_eq!(ep.wait(&mut wildcard[0])?.source, Rank(1));
        assert!(ep.failures()?.iter().map(|failure| failure.rank.0).eq([2, 3]));
        Ok(())
    });
}

#[apply(on_each_transport)]
fn blocking_wildcards_report_each_failure_once_between_them(job: Job) {
    with_two_deaths(job, |ep| {
        let doomed = condemn(2);
        assert_lost(ep.recv_vec::<u8>(Source::Any, DATA), doomed);
        let doomed = condemn(3);
        assert_lost(ep.probe(Source::Any, DATA), doomed);
        signal(ep, Rank(1))?;
        assert_eq!(ep.recv_vec::<u8>(Source::Any, DATA)?.0, b"alive");
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_persistent_wildcard_hears_of_each_failure_once_and_goes_on(job: Job) {
    with_two_deaths(job, |ep| {
        let (tell, heard) = channel();
        ep.subscribe::<u8>(Source::Any, DATA, move |_, message| {
            tell.send(message).unwrap();
            cue::give("the handler has run");
        })?;
        let next = |ep: &mut Endpoint| {
            cue::poll_until(ep, "the handler has run").and_then(|()| heard.recv().unwrap())
        };
        [2, 3].into_iter().map(condemn).for_each(|doomed| assert_lost(next(ep), doomed));
        signal(ep, Rank(1))?;
        assert_eq!(*next(ep)?, *b"alive");
        Ok(())
    });
}

#[apply(on_each_transport)]
fn collectives_fail_on_every_survivor_and_a_group_of_survivors_works(job: Job) {
    const DOOMED: Rank = Rank(3);
    job.run(6, &[DOOMED.0], |mut ep| {
        let world = ep.world();
        let rest = ep.split(&world, (ep.rank() == DOOMED).into(), 0)?;
        cue::give(&format!("{} has its group", ep.rank()));
        if ep.rank() == DOOMED {
            others(&ep)
                .try_for_each(|it| cue::poll_until(&mut ep, &format!("{it} has its group")))?;
            die();
        }
        assert_lost(ep.barrier(&world), DOOMED);
        assert_lost(ep.broadcast(&world, DOOMED, &mut payload(0, LARGE)), DOOMED);
        assert_lost(ep.allreduce(&world, &mut payload(0, 100_000), u8::max), DOOMED);
        assert_lost(ep.allgather(&world, &[0u8]), DOOMED);
        assert_lost(ep.duplicate(&world), DOOMED);
        assert_eq!(ep.try_probe(rest.any(), Tags::ANY)?, None);
        assert_eq!(ep.allgather(&rest, &[ep.rank().0])?, [0, 1, 2, 4, 5]);
        Ok(())
    });
}

/// Rank 1 has sent a message that rank 0, which is busy, has not taken in. Only for the sake of one in
/// a libfabric provider does it stay.
fn ends_without_waiting(job: Job, status: i32, end: fn()) {
    let ended = job.run(2, &[1], |mut ep| {
        let processes = Victim::all(&mut ep)?;
        if ep.rank() == Rank(1) {
            cue::poll_until(&mut ep, "rank 0 is busy")?;
            ep.send(Rank(0), OTHER, b"unread")?;
            post(&mut ep, Rank(0), OTHER, payload(0, LARGE));
            end();
        }
        cue::give("rank 0 is busy");
        if uses_libfabric(&mut ep)? {
            std::thread::sleep(10 * MOMENT);
        } else {
            processes[1].await_end();
        }
        assert_lost(ep.recv_vec::<u8>(Rank(1), DATA), Rank(1));
        assert_eq!(ep.recv_vec::<u8>(Rank(1), OTHER)?.0, b"unread");
        Ok(())
    });
    assert_eq!(ended.code, Some(status));
}

#[apply(on_each_transport)]
fn a_rank_that_panics_waits_for_nobody_and_fails_the_job(job: Job) {
    ends_without_waiting(job, 101, || panic!("on purpose"));
}

#[apply(on_each_transport)]
fn a_rank_that_exits_waits_for_nobody_and_fails_the_job(job: Job) {
    ends_without_waiting(job, 3, || std::process::exit(3));
}

#[apply(on_each_transport)]
fn a_rank_that_panics_before_it_joins_fails_the_others_start(job: Job) {
    job.run_unjoined(3, &[1], || {
        assert_ne!(rank(), Some(Rank(1)), "on purpose");
        assert_fails!(Endpoint::from_env(), Error::Startup(_), "rank 1");
        Ok(())
    });
}

#[test]
fn a_rank_that_dies_at_any_step_of_the_start_fails_the_others() {
    const CALL: &str = "NW_TEST_FATAL_CALL";
    // Only the rank that makes a node's segment makes the first three calls, and only its guest the
    // next two. The last is made as the fabric opens.
    let meeting = [SYS_accept4, SYS_memfd_create, SYS_sendmsg, SYS_connect, SYS_recvmsg];
    let steps = meeting.map(|call| (Layout::Shm, call));
    for (layout, call) in steps.into_iter().chain([(Layout::Fabric, SYS_epoll_ctl)]) {
        let job = Job::new(layout).keep_going().set(CALL, call.to_string());
        let ended = job.start(2, || {
            let call = std::env::var(CALL).unwrap().parse().unwrap();
            if meeting.contains(&call) || rank() == Some(Rank(1)) {
                seccomp::kill_at(call);
            }
            assert_fails!(Endpoint::from_env(), Error::Startup(_));
            Ok(())
        });
        let ended = ended.finish();
        let passed = (0..2).filter(|&rank| has_passed(&ended, rank)).count();
        assert!(passed == 1 && ended.stderr.contains("SIGSYS"), "call {call}: {ended:#?}");
    }
}

#[apply(on_each_transport)]
fn a_wildcard_with_a_callback_ends_with_the_failure(job: Job) {
    with_two_deaths(job, |ep| {
        let (report, reports) = channel();
        let wildcard = ep.start_recv_vec::<u8>(Source::Any, DATA);
        ep.on_complete(wildcard, move |_, outcome, _| {
            report.send(outcome).unwrap();
            cue::give("called");
        })?;
        let doomed = condemn(2);
        cue::poll_until(ep, "called")?;
        assert_lost(reports.recv().unwrap(), doomed);
        condemn(3);
        signal(ep, Rank(1))?;
        ep.recv_vec::<u8>(Rank(1), DATA).map(drop)
    });
}
