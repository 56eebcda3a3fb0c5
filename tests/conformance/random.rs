//! A few long [random programs](random_programs), on real transports. The simulation runs many more.

#[path = "../random_programs/mod.rs"]
mod random_programs;

use nearwire::{self as api, Settings};

use self::random_programs::{Program, RANKS};
use crate::harness::payload;
use crate::prelude::*;

const SEEDS: std::ops::Range<u64> = 0..4;
const MOST_STEPS: usize = 300;

mod system {
    use std::os::fd::{BorrowedFd, RawFd};
    pub use std::thread::spawn;
    use std::time::Duration;

    use rustix::event::{PollFd, PollFlags};

    /// Sleeps until one of `descriptors` is readable, or for `limit`.
    pub fn poll<const N: usize>(descriptors: [RawFd; N], limit: Duration) {
        // SAFETY: the programs keep a descriptor open while they sleep on it.
        let descriptors = descriptors.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let mut watched = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = rustix::event::poll(&mut watched, Some(&limit.try_into().unwrap()));
    }
}

/// A job for each seed. One that fails or hangs shows its transcript, which is on its stderr.
fn run_programs(layout: Layout) {
    for seed in random_programs::seeds(SEEDS) {
        let program = Program::new(seed, MOST_STEPS);
        let job = Job::new(layout).set(random_programs::SEEDS, seed.to_string());
        eprintln!("seed {seed}");
        job.keep_going().run_unjoined(RANKS, &[], || {
            let ep = Endpoint::new(program.configure(Settings::from_env()?))?;
            let outcome = random_programs::run(&program, ep, |line| eprintln!("{line}"));
            outcome.unwrap_or_else(|fault| panic!("seed {seed} fails: {fault}"));
            Ok(())
        });
    }
}

mod random_programs_get_the_messages_that_the_reference_gives {
    use super::*;

    #[test]
    fn shm_only() {
        run_programs(Layout::Shm);
    }

    #[test]
    fn fabric_only() {
        run_programs(Layout::Fabric);
    }

    #[test]
    fn mixed() {
        run_programs(Layout::Mixed);
    }
}
