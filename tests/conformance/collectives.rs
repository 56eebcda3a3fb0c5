//! Barrier, broadcast, allreduce and allgather.

use nearwire::Group;

use crate::prelude::*;

/// Runs `check` on groups of 1 to 7 ranks, in the reverse of the job's order.
fn on_every_size(job: Job, check: impl Fn(&mut Endpoint, &Group) -> Result<()>) {
    job.all(7, |ep| {
        let me = u64::from(ep.rank().0);
        for boundary in 0..4 {
            let group = ep.split(&ep.world(), (me < boundary).into(), 7 - me)?;
            check(ep, &group)?;
        }
        Ok(())
    });
}

#[apply(everywhere)]
fn nobody_leaves_a_barrier_before_the_last_has_come(job: Job) {
    on_every_size(job, |ep, group| {
        for last in (0..group.size()).map(Rank) {
            let arrival = format!("rank {last} of {} has come", group.size());
            if group.rank() == last {
                std::thread::sleep(MOMENT / 3);
                cue::give(&arrival);
            }
            ep.barrier(group)?;
            assert!(cue::is_given(&arrival));
        }
        Ok(())
    });
}

#[apply(everywhere)]
fn a_broadcast_from_any_root_and_an_allgather_reach_everyone(job: Job) {
    on_every_size(job, |ep, group| {
        for len in [0, 8, 100_000] {
            let all: Vec<_> = (0..group.size() as usize).map(|rank| payload(rank, len)).collect();
            let own = &all[group.rank().index()];
            assert!(ep.allgather(group, own)? == all.concat());
            for root in (0..group.size()).map(Rank) {
                let mut data = own.clone();
                ep.broadcast(group, root, &mut data)?;
                assert_payload(&data, root.index(), len);
            }
        }
        Ok(())
    });
}

#[apply(everywhere)]
fn an_allreduce_combines_in_rank_order_and_gives_everyone_the_same_bits(job: Job) {
    on_every_size(job, |ep, group| {
        // Joining digits is associative, but shows any change of order.
        let join = |left: u32, right: u32| left * 10u32.pow(right.ilog10() + 1) + right;
        let mut digits = vec![group.rank().0 + 1; 20_000];
        ep.allreduce(group, &mut digits, join)?;
        assert!(digits == vec![(1..=group.size()).reduce(join).unwrap(); 20_000]);

        let term = |rank: u32| 0.1 * (-7.3f64).powi(rank as i32);
        let mut sum = [term(group.rank().0)];
        ep.allreduce(group, &mut sum, |a, b| a + b)?;
        assert!((sum[0] - (0..group.size()).map(term).sum::<f64>()).abs() < 1e-9);
        assert!(ep.allgather(group, &sum)?.iter().all(|it| it.to_bits() == sum[0].to_bits()));
        Ok(())
    });
}

#[apply(everywhere)]
fn ranks_that_disagree_on_a_length_are_told_so_and_can_go_on(job: Job) {
    job.all(3, |ep| {
        let (world, mut data) = (ep.world(), vec![1u8; 1 + ep.rank().index() / 2]);
        assert_fails!(ep.allreduce(&world, &mut data, u8::max), Error::Invalid(_), "disagree");
        assert_eq!(ep.allgather(&world, &[ep.rank().0])?, [0, 1, 2]);
        Ok(())
    });
}
