//! A departure costs no more for operations that do not concern it.
//!
//! The kernel counts the pages that a rank touches. A walk over its operations would touch them all.

use crate::prelude::*;
use crate::victim::die;

/// Enough that the megabyte or two which a provider touches by itself is small beside them.
const MANY: usize = 600_000;

/// Rank 0 has many receives from rank 1, which stays, while ranks 2 and 3 go one after the other.
/// Sorting an operation under its peer may be left to the first departure, so the second is counted.
fn beside_many_receives(job: Job, dies: bool) {
    job.run(4, if dies { &[2, 3] } else { &[] }, |mut ep| {
        usage::forbid_huge_pages();
        ep.barrier(&ep.world())?;
        match ep.rank() {
            Rank(0) => {}
            Rank(1) => return hear(&mut ep, Rank(0)),
            me => {
                cue::poll_until(&mut ep, &format!("rank {me} may go"))?;
                return if dies { die() } else { ep.close() };
            }
        }
        let _unrelated: Vec<_> =
            (0..MANY).map(|_| ep.start_recv(Rank(1), DATA, Vec::<u8>::new())).collect();
        let mut see_off = |rank| {
            let mut concerned = ep.start_recv_vec::<u8>(rank, DATA);
            cue::give(&format!("rank {rank} may go"));
            assert_fails!(ep.wait(&mut concerned), Error::PeerFailed(_) | Error::PeerClosed { .. });
        };
        see_off(Rank(2));
        let touched = usage::memory_touched_by(|| see_off(Rank(3)));
        assert!(touched < 10 * MANY, "the departure touched {} KiB", touched / KIB);
        signal(&mut ep, Rank(1))
    });
}

#[apply(on_each_transport)]
fn a_close_does_not_walk_the_operations_with_other_ranks(job: Job) {
    beside_many_receives(job, false);
}

#[apply(on_each_transport)]
fn a_death_does_not_walk_the_operations_with_other_ranks(job: Job) {
    beside_many_receives(job, true);
}
