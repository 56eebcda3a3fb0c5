//! A rank's forked child neither harms its traffic nor hides its death.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use crate::prelude::*;
use crate::victim::{assert_lost, die};

/// Forks. The child runs `body` with its copy of the endpoint, and exits.
fn in_child(ep: Endpoint, body: impl FnOnce(Endpoint)) -> (Endpoint, Pid) {
    // SAFETY: the only other thread is the test runner's, which is waiting and holds no lock.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => (ep, child),
        ForkResult::Child => {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(ep)));
            std::process::exit(outcome.is_err().into())
        }
    }
}

#[apply(on_each_transport)]
fn children_that_exit_exec_use_or_drop_the_endpoint_leave_the_parent_unharmed(job: Job) {
    let children: [fn(Endpoint); 4] = [
        |_held| std::process::exit(0),
        |_held| panic!("{}", Command::new("true").exec()),
        drop,
        |mut ep| {
            let peer = Rank(1 - ep.rank().0);
            assert_fails!(ep.send(peer, DATA, b"stray"), Error::Forked, "forked child");
            assert_fails!(ep.recv(peer, DATA, &mut 0u8), Error::Forked);
            assert_fails!(ep.progress(), Error::Forked);
            assert_fails!(ep.close(), Error::Forked);
        },
    ];
    job.run(2, &[], |mut ep| {
        let peer = Rank(1 - ep.rank().0);
        for body in children.repeat(2) {
            LENGTHS.into_iter().for_each(|len| post(&mut ep, peer, DATA, payload(len, len)));
            let child;
            (ep, child) = in_child(ep, body);
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
            LENGTHS.into_iter().try_for_each(|len| expect(&mut ep, peer, DATA, len, len))?;
        }
        // Long enough for a mistaken death to be noticed.
        let mut nothing = ep.start_recv_vec::<u8>(peer, OTHER);
        assert_eq!(ep.wait_timeout(&mut nothing, Duration::from_secs(1))?, None);
        ep.barrier(&ep.world())
    });
}

#[apply(on_each_transport)]
fn a_child_that_outlives_its_rank_does_not_hide_the_death(job: Job) {
    job.run(2, &[1], |mut ep| {
        if ep.rank() == Rank(1) {
            ep.ssend(Rank(0), DATA, &payload(0, LARGE))?;
            // By now the peer is watching this rank, through whatever the child inherits.
            cue::poll_until(&mut ep, "fork")?;
            let _parent = in_child(ep, |_held| {
                cue::take("the death was seen");
                cue::give("the child was still there");
            });
            die();
        }
        expect(&mut ep, Rank(1), DATA, 0, LARGE)?;
        let mut receive = ep.start_recv_vec::<u8>(Rank(1), DATA);
        ep.wait_timeout(&mut receive, 15 * MOMENT)?;
        cue::give("fork");
        assert_lost(ep.wait(&mut receive), Rank(1));
        cue::give("the death was seen");
        cue::take("the child was still there");
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_child_that_outlives_its_rank_does_not_hide_a_close(job: Job) {
    job.run(2, &[], |mut ep| {
        if ep.rank() == Rank(1) {
            let (ep, child) = in_child(ep, |_held| cue::take("the close was seen"));
            ep.close()?;
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        } else {
            assert_fails!(ep.probe(Rank(1), DATA), Error::PeerClosed { .. });
            cue::give("the close was seen");
        }
        Ok(())
    });
}
