//! The library is a guest in its process: the program's signals and environment stay its own.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs, thread};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::prelude::*;
use crate::victim::{Victim, await_death};

static CAUGHT: AtomicUsize = AtomicUsize::new(0);

extern "C" fn catch(_: i32) {
    CAUGHT.fetch_add(1, Relaxed);
}

const OURS: SigHandler = SigHandler::Handler(catch);

/// Returns whether `signal` had this handler already. Without `SA_RESTART`, it ends system calls.
fn handle(signal: Signal, handler: SigHandler) -> bool {
    let action = SigAction::new(handler, SaFlags::empty(), SigSet::empty());
    // SAFETY: the only handler given here does one atomic addition.
    libc::sigaction::from(unsafe { sigaction(signal, &action) }.unwrap()).sa_sigaction
        == libc::sigaction::from(action).sa_sigaction
}

fn exchange(ep: &mut Endpoint) -> Result<()> {
    let peer = Rank(1 - ep.rank().0);
    for len in LENGTHS.into_iter().chain([32 * MIB]) {
        thread::sleep(MOMENT / 3 * ep.rank().0);
        post(ep, peer, DATA, payload(len, len));
        expect(ep, peer, DATA, len, len)?;
    }
    ep.barrier(&ep.world())
}

#[apply(on_each_transport)]
fn handlers_and_the_environment_stay_as_they_were_and_no_thread_starts(job: Job) {
    use Signal::*;
    let signals = [SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGFPE, SIGPIPE, SIGCHLD];
    // The sockets provider always has threads of its own.
    let counts = env::var("NEARWIRE_PROVIDER").as_deref() != Ok("sockets");
    let threads = || counts.then(|| fs::read_dir("/proc/self/task").unwrap().count());
    // That provider has a thread of its own, unless it is told not to.
    job.set("PSM3_RCVTHREAD", "0").run_unjoined(2, &[], || {
        signals.into_iter().for_each(|signal| _ = handle(signal, OURS));
        let before = (env::vars_os().collect::<Vec<_>>(), threads());
        let unchanged = || {
            signals.into_iter().for_each(|signal| assert!(handle(signal, OURS), "{signal}"));
            let now = (env::vars_os().collect::<Vec<_>>(), threads());
            let added: Vec<_> = now.0.iter().filter(|it| !before.0.contains(it)).collect();
            assert!(now == before, "added: {added:?}; threads: {:?}, then {:?}", before.1, now.1);
        };
        let mut ep = Endpoint::from_env()?;
        exchange(&mut ep)?;
        unchanged();
        ep.close()?;
        unchanged();
        assert_eq!(CAUGHT.load(Relaxed), 0);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_storm_of_signals_ends_no_wait_from_start_to_close(job: Job) {
    job.run_unjoined(2, &[], || {
        handle(Signal::SIGUSR1, OURS);
        // SAFETY: it has no preconditions.
        let this_thread = unsafe { libc::pthread_self() };
        thread::spawn(move || {
            // SAFETY: that thread lasts until it ends the process.
            while unsafe { libc::pthread_kill(this_thread, libc::SIGUSR1) } == 0 {
                thread::sleep(Duration::from_micros(200));
            }
        });
        let mut ep = Endpoint::from_env()?;
        exchange(&mut ep)?;

        let (caught, started) = (CAUGHT.load(Relaxed), std::time::Instant::now());
        let mut nothing = ep.start_recv_vec::<u8>(Source::Any, OTHER);
        assert_eq!(ep.wait_timeout(&mut nothing, 10 * MOMENT)?, None);
        assert!(started.elapsed() >= 10 * MOMENT && CAUGHT.load(Relaxed) > caught);
        ep.close()
    });
}

/// A C program has not necessarily ignored it, as Rust's start-up code has.
#[apply(on_each_transport)]
fn sending_to_a_dead_peer_raises_no_sigpipe(job: Job) {
    job.run(2, &[1], |mut ep| {
        handle(Signal::SIGPIPE, SigHandler::SigDfl);
        let processes = Victim::all(&mut ep)?;
        if ep.rank() == Rank(1) {
            return await_death(&mut ep);
        }
        processes[1].kill();
        while ep.send(Rank(1), DATA, &payload(0, 20_000)).is_ok() {}
        Ok(())
    });
}
