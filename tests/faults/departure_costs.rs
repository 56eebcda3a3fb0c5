//! A departure costs no more for operations that do not concern it.
//!
//! The kernel counts the pages that a rank touches. A walk over its operations would touch them all.

use crate::prelude::*;
use crate::victim::die;

const MANY: u64 = 200_000;

/// Rank 0 has many receives from rank 2, which stays, while it learns that rank 1 has gone.
fn beside_many_receives(job: Job, dies: bool) {
    job.run(3, if dies { &[1] } else { &[] }, |mut ep| {
        usage::forbid_huge_pages();
        ep.barrier(&ep.world())?;
        match ep.rank() {
            Rank(0) => {}
            Rank(1) => {
                cue::poll_until(&mut ep, "the count has begun")?;
                return if dies { die() } else { ep.close() };
            }
            _ => return hear(&mut ep, Rank(0)),
        }
        let _unrelated: Vec<_> =
            (0..MANY).map(|_| ep.start_recv(Rank(2), DATA, Vec::<u8>::new())).collect();
        let mut concerned = ep.start_recv_vec::<u8>(Rank(1), DATA);
        ep.progress()?;

        let touched = usage::memory_touched_by(|| {
            cue::give("the count has begun");
            assert_fails!(ep.wait(&mut concerned), Error::PeerFailed(_) | Error::PeerClosed { .. });
        });
        assert!(touched < 2 * MIB, "the departure touched {} KiB", touched / KIB);
        signal(&mut ep, Rank(2))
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
