//! Hosts that lack or refuse things, settings that are wrong, and what a killed job leaves behind.

use std::fs;

use nearwire::TransportKind;
use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior};

use crate::busy::impatient;
use crate::harness::job::rank;
use crate::prelude::*;
use crate::seccomp;
use crate::victim::{Victim, assert_lost, await_death};

/// Passes messages of every length, and a loan, around a ring.
fn pass_around(ep: &mut Endpoint) -> Result<()> {
    let (me, size) = (ep.rank().0, ep.size());
    let (to, from) = (Rank((me + 1) % size), Rank((me + size - 1) % size));
    for len in LENGTHS {
        // Long enough for the others to fall asleep.
        std::thread::sleep(MOMENT / 3 * u32::from(me == 0));
        post(ep, to, DATA, payload(len, len));
        expect(ep, from, DATA, len, len)?;
    }
    let mut loan = ep.loan(LARGE)?;
    loan.copy_from_slice(&payload(0, LARGE));
    ep.send_loan(to, DATA, loan)?;
    expect(ep, from, DATA, 0, LARGE)?;
    ep.barrier(&ep.world())
}

fn works_with_shared_memory(mut ep: Endpoint) -> Result<()> {
    assert!(ep.rank() != Rank(0) || ep.transport(Rank(1))? == Some(TransportKind::Shm));
    pass_around(&mut ep)
}

#[test]
#[ignore = "needs root"]
fn a_dev_shm_that_is_tiny_read_only_or_absent_changes_nothing() {
    let absent = "mount -t tmpfs none /dev && mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9";
    for mount in
        ["mount -t tmpfs -o size=1M none /dev/shm", "mount -rt tmpfs none /dev/shm", absent]
    {
        let wrapper = ["unshare", "--mount", "sh", "-c", &format!(r#"{mount} && exec "$@""#), "sh"];
        Job::new(Layout::Mixed).under(&wrapper).run(3, &[], works_with_shared_memory);
    }
}

#[test]
fn a_host_that_forbids_ptrace_and_membarrier_changes_nothing() {
    Job::new(Layout::Mixed).run_unjoined(3, &[], || {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        let reading = [libc::SYS_ptrace, libc::SYS_process_vm_readv, libc::SYS_pidfd_getfd];
        reading.into_iter().for_each(|call| seccomp::refuse(call, libc::EPERM));
        seccomp::refuse(libc::SYS_membarrier, libc::EPERM);
        works_with_shared_memory(Endpoint::from_env()?)
    });
}

#[test]
fn memory_refused_at_the_start_fails_every_rank_with_the_bytes_needed() {
    Job::new(Layout::Shm).run_unjoined(3, &[], || {
        seccomp::refuse(libc::SYS_fallocate, libc::ENOMEM);
        assert_fails!(Endpoint::from_env(), Error::Startup(_), " bytes of shared memory");
        Ok(())
    });
}

#[test]
fn memory_refused_for_a_ring_or_a_loan_fails_that_call_with_the_bytes_needed() {
    Job::new(Layout::Shm).run(3, &[], |mut ep| match ep.rank() {
        Rank(0) => {
            signal(&mut ep, Rank(1))?;
            seccomp::refuse(libc::SYS_fallocate, libc::ENOMEM);
            let words = " bytes of shared memory";
            assert_fails!(ep.send(Rank(2), DATA, b""), Error::System(_), words);
            assert_fails!(ep.loan::<u8>(MIB), Error::System(_), words);
            cue::give("done");
            ep.send(Rank(1), DATA, &payload(0, LARGE))
        }
        Rank(1) => expect(&mut ep, Rank(0), DATA, 0, LARGE),
        _ => cue::poll_until(&mut ep, "done"),
    });
}

#[test]
fn a_rank_that_is_refused_the_memory_to_answer_leaves_nobody_waiting() {
    Job::new(Layout::Shm).run(2, &[], |mut ep| {
        if ep.rank() == Rank(0) {
            seccomp::refuse(libc::SYS_fallocate, libc::ENOMEM);
            assert_fails!(ep.recv_vec::<u8>(Rank(1), DATA), _, " bytes of shared memory");
            cue::poll_until(&mut ep, "the sender has its error")
        } else {
            assert_lost(ep.send(Rank(0), DATA, &payload(0, LARGE)), Rank(0));
            cue::give("the sender has its error");
            Ok(())
        }
    });
}

#[test]
fn a_rank_that_has_run_out_of_descriptors_blames_no_peer() {
    impatient(Job::new(Layout::Fabric)).run(2, &[], |mut ep| {
        if ep.rank() == Rank(0) {
            seccomp::refuse(libc::SYS_socket, libc::EMFILE);
            cue::give("starved");
            hear(&mut ep, Rank(1))?;
        } else {
            cue::take("starved");
            std::thread::sleep(std::time::Duration::from_secs(2));
            signal(&mut ep, Rank(0))?;
        }
        ep.close()
    });
}

#[test]
#[ignore = "needs root"]
fn a_kernel_backlog_that_cannot_hold_the_job_is_reported() {
    let script = r#"ip link set lo up && echo 1 >/proc/sys/net/core/somaxconn && exec "$@""#;
    // A rank has at most 16 listeners.
    for ranks in [16, 17] {
        let job = Job::new(Layout::Fabric).under(&["unshare", "--net", "sh", "-c", script, "sh"]);
        job.run(ranks, &[], |mut ep| {
            let reported = ep.notices()?.concat().contains("net.core.somaxconn");
            assert_eq!(reported, ep.size() > 16);
            Ok(())
        });
    }
}

fn without_libfabric(job: Job, provider: &str) -> Job {
    let libraries = job.directory();
    fs::write(libraries.join("libfabric.so.1"), "").unwrap();
    job.set("LD_LIBRARY_PATH", libraries).set("FI_PROVIDER", "").set("NEARWIRE_PROVIDER", provider)
}

#[test]
fn a_job_of_several_nodes_needs_no_libfabric() {
    without_libfabric(Job::new(Layout::Mixed), "").run(3, &[], |mut ep| {
        assert_eq!(ep.provider()?.as_deref(), Some("none"));
        works_with_shared_memory(ep)
    });
}

/// A one-node job runs, and a larger one fails with advice.
fn needs_no_provider_on_one_node(job: Job) {
    let local = job.is_local();
    job.run_unjoined(2, &[], || {
        if local {
            return works_with_shared_memory(Endpoint::from_env()?);
        }
        assert_fails!(Endpoint::from_env(), Error::Startup(_), "install libfabric");
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_named_provider_without_libfabric_fails_only_a_job_of_several_nodes(job: Job) {
    needs_no_provider_on_one_node(without_libfabric(job, "tcp"));
}

#[apply(on_each_transport)]
fn without_a_provider_only_a_job_of_several_nodes_fails(job: Job) {
    needs_no_provider_on_one_node(job.set("FI_PROVIDER", "absent").set("NEARWIRE_PROVIDER", ""));
}

#[test]
fn a_misspelt_or_impossible_setting_fails_every_rank_with_the_valid_choices() {
    for (name, value) in [("NEARWIRE_TRANSPORT", "shm"), ("NEARWIRE_TRANSPORTS", "tcp")] {
        Job::new(Layout::Shm).set(name, value).run_unjoined(2, &[], || {
            let misspelt = std::env::var_os("NEARWIRE_TRANSPORT").is_some();
            let choice = if misspelt { "NEARWIRE_TRANSPORTS" } else { "fabric" };
            assert_fails!(Endpoint::from_env(), Error::Setting(_), choice);
            Ok(())
        });
    }
}

#[test]
fn ranks_whose_settings_must_agree_and_do_not_all_fail_naming_the_setting() {
    Job::new(Layout::Shm).run_unjoined(2, &[], || {
        let settings = nearwire::Settings::from_env()?.job_key(rank().unwrap().to_string());
        assert_fails!(Endpoint::new(settings), Error::Startup(_), "NEARWIRE_JOB_KEY differs");
        Ok(())
    });
}

/// Whatever has no name in a file system is freed with the last process that holds it.
fn assert_holds_no_named_memory() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let writable_and_shared = maps.lines().filter(|line| line.contains(" rw-s "));
    assert!(writable_and_shared.clone().count() > 0);
    writable_and_shared.for_each(|line| assert!(line.contains("/memfd:"), "{line}"));
    assert!(usage::descriptors().all(|(_, file)| !file.starts_with("/dev/shm")));
}

#[test]
fn nothing_is_left_when_every_rank_or_the_launcher_is_killed() {
    for launcher in [false, true] {
        let job = Job::new(Layout::Mixed);
        let temporary = job.directory();
        let job = job.set("TMPDIR", &temporary);
        let running = job.start(4, || {
            let mut ep = Endpoint::from_env()?;
            pass_around(&mut ep)?;
            assert_holds_no_named_memory();
            Victim::report(ep.rank());
            await_death(&mut ep)
        });
        let ranks = Victim::all_of(&running, 4);
        if launcher {
            nix::sys::signal::kill(running.id(), nix::sys::signal::SIGKILL).unwrap();
        } else {
            ranks.iter().for_each(|rank| rank.signal(Signal::KILL));
        }
        ranks.iter().for_each(Victim::await_end);
        let ended = running.finish();
        assert!(!ended.stderr.contains("panicked"), "{}", ended.stderr);
        assert_eq!(temporary.read_dir().unwrap().count(), 0);
    }
}
