//! The manual's recovery loop ends, with one group and nothing left over, whatever the solver does.

use nearwire::{Group, op};

use crate::prelude::*;
use crate::victim::die;

fn recover(
    ep: &mut Endpoint,
    mut solve: impl FnMut(&mut Endpoint, &Group) -> Result<()>,
) -> Result<Group> {
    let mut group = ep.world();
    loop {
        match solve(ep, &group) {
            Err(Error::PeerFailed(_) | Error::PeerClosed { .. }) => group = ep.shrink(&group)?,
            solved => return solved.and_then(|()| ep.barrier(&group)).map(|()| group),
        }
    }
}

#[apply(on_each_transport)]
fn a_group_that_only_some_survivors_have_made_holds_nobody(job: Job) {
    job.run(4, &[0], |mut ep| {
        ep.barrier(&ep.world())?;
        match ep.rank().0 {
            0 => drop(std::thread::spawn(|| {
                std::thread::sleep(10 * MOMENT);
                die()
            })),
            1 => std::thread::sleep(20 * MOMENT),
            _ => {}
        }
        let group = recover(&mut ep, |ep, group| {
            let own = ep.duplicate(group)?;
            ep.allreduce(&own, &mut [1.0], op::sum)
        })?;
        assert_eq!(group.members(), [1, 2, 3].map(Rank));
        Ok(())
    });
}

/// Rank 3 leaves once it has its row and column. Its row's other rank then drops its column.
fn solve_on_a_grid(job: Job, leave: fn(Endpoint) -> Result<()>, doomed: &[u32]) {
    job.run(4, doomed, |mut ep| {
        let split = |ep: &mut Endpoint, group: &Group| {
            let me = u64::from(group.rank().0);
            Ok([ep.split(group, me / 2, 0)?, ep.split(group, me % 2, 0)?])
        };
        if ep.rank() == Rank(3) {
            let world = ep.world();
            return split(&mut ep, &world).and_then(|_| leave(ep));
        }
        let group = recover(&mut ep, |ep, group| {
            split(ep, group)?.iter().try_for_each(|line| ep.allreduce(line, &mut [1], op::sum))
        })?;
        assert_eq!(group.members(), [0, 1, 2].map(Rank));
        Ok(())
    });
}

#[apply(on_each_transport)]
fn every_survivor_of_a_grid_learns_of_a_death_and_not_of_a_withdrawal(job: Job) {
    solve_on_a_grid(job, |_| die(), &[3]);
}

#[apply(on_each_transport)]
fn the_survivors_of_a_grid_go_on_after_a_close(job: Job) {
    solve_on_a_grid(job, Endpoint::close, &[]);
}

#[apply(on_each_transport)]
fn a_shrink_ends_the_collectives_of_members_that_have_lost_nobody(job: Job) {
    job.run(4, &[3], |mut ep| {
        let group = recover(&mut ep, |ep, group| {
            let row = ep.split(group, (group.rank().0 / 2).into(), 0)?;
            while group.size() == 4 {
                ep.barrier(&row)?;
                if ep.rank() == Rank(3) {
                    die();
                }
            }
            Ok(())
        })?;
        assert_eq!(group.size(), 3);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn what_was_sent_in_the_old_group_is_gone_when_the_shrink_returns(job: Job) {
    job.set("NEARWIRE_UNEXPECTED_BUDGET", "1MiB").run(3, &[2], |mut ep| {
        let (part, mut sum) = (vec![1f64; 1000], vec![0.0; 1000]);
        let group = recover(&mut ep, |ep, group| {
            if ep.rank() == Rank(2) {
                die();
            } else if group.size() < 3 {
                assert!(ep.snapshot()?.unexpected_count <= 1);
                return ep.barrier(group);
            }
            // Rank 0 fails in the first, and rank 1 would need 0.2 s for each that has no credit.
            (0..6000).try_for_each(|_| ep.reduce(group, Rank(0), &part, &mut sum, op::sum))?;
            ep.barrier(group)
        })?;
        assert_eq!(group.size(), 2);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_revocation_frees_ranks_that_wait_for_each_other_in_plain_receives(job: Job) {
    job.run(5, &[0], |mut ep| {
        let me = ep.rank().0;
        let group = recover(&mut ep, |ep, group| {
            // A token goes down the line, by the job's ranks. Only rank 1 waits for the dead.
            let (members, place) = (group.members(), group.rank().index());
            let mut token = [group.size()];
            let mut pass = || {
                match me {
                    0 => die(),
                    _ if place > 0 => _ = ep.recv(members[place - 1], DATA, &mut token)?,
                    _ => {}
                }
                members.get(place + 1).map_or(Ok(()), |&next| ep.send(next, DATA, &token))
            };
            pass().inspect_err(|_| ep.revoke(group).unwrap())?;
            assert_eq!(token, [4]);
            Ok(())
        })?;
        assert_eq!(group.size(), 4);
        Ok(())
    });
}

#[test]
fn a_revocation_and_a_shrink_open_few_connections_besides_those_that_every_rank_has() {
    Job::new(Layout::Fabric).set("NEARWIRE_PROVIDER", "none").all(40, |ep| {
        let (world, open) = (ep.world(), || std::fs::read_dir("/proc/self/fd").unwrap().count());
        for _ in 0..3 {
            ep.allreduce(&world, &mut [1], op::sum)?;
            std::thread::sleep(5 * MOMENT);
        }
        let before = open();
        ep.shrink(&world)?;
        if ep.rank() == Rank(0) {
            ep.revoke(&world)?;
        }
        assert_eq!(ep.shrink(&world)?.size(), 40);
        assert!(open() <= before + 6, "{before} descriptors have become {}", open());
        Ok(())
    });
}
