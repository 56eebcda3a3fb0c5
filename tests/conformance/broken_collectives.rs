//! A member that takes no part in a collective leaves nobody waiting, and nothing behind.

use nearwire::op;

use crate::prelude::*;

#[apply(on_each_transport)]
fn a_member_that_drops_the_group_has_left_its_calls(job: Job) {
    job.all(2, |ep| {
        let group = ep.duplicate(&ep.world())?;
        if ep.rank() == Rank(0) {
            assert_fails!(ep.barrier(&group), Error::Withdrawn { rank: Rank(1) });
        }
        drop(group);
        ep.barrier(&ep.world())
    });
}

#[apply(on_each_transport)]
fn a_refused_call_counts_and_what_comes_for_it_is_dropped(job: Job) {
    job.all(2, |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        if me == 0 {
            cue::take("it is refused");
            ep.broadcast(&world, Rank(0), &mut [1u32])?;
        } else {
            assert_fails!(ep.broadcast(&world, Rank(2), &mut [0u32]), Error::RankOutOfRange { .. });
            cue::give("it is refused");
        }
        let mut value = [2 - me];
        ep.broadcast(&world, Rank(0), &mut value)?;
        assert_eq!(value, [2]);
        if me == 0 {
            return hear(ep, Rank(1));
        }
        while ep.snapshot()?.unexpected_count > 0 {
            ep.progress()?;
            std::thread::sleep(MOMENT);
        }
        signal(ep, Rank(0))
    });
}

#[test]
fn an_operation_whose_drop_panics_does_not_unwind_through_a_poll() {
    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }

    Job::new(Layout::Shm).all(2, |ep| {
        let (world, mut data, bomb) = (ep.world(), [1u8], Bomb);
        let add = move |left, right| (&bomb, op::sum(left, right)).1;
        ep.scope(|s| s.allreduce(&world, &mut data, add).map(drop))?;
        assert_eq!(data, [2]);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_call_whose_arguments_panic_still_counts(job: Job) {
    job.all(2, |ep| {
        let world = ep.world();
        for is_started in [false, true] {
            if ep.rank() == Rank(0) {
                let outcome = ep.sparse_exchange(&world, [(Rank(1), &[1u8][..])]);
                assert_fails!(outcome, Error::Invalid(_));
            } else {
                let messages = std::iter::from_fn(|| -> Option<(Rank, &[u8])> {
                    std::panic::resume_unwind(Box::new(()))
                });
                let mut received = Vec::new();
                let call = || match is_started {
                    true => {
                        ep.scope(|s| s.sparse_exchange(&world, messages, &mut received).map(drop))
                    }
                    false => ep.sparse_exchange(&world, messages).map(drop),
                };
                assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).is_err());
            }
            assert_eq!(ep.allgather(&world, &[ep.rank().0])?, [0, 1]);
        }
        Ok(())
    });
}
