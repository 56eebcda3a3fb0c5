//! Shrinks beside calls in groups that are not of their family.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use anyhow::{Result, ensure};
use futures_lite::future::zip;

use super::network::Accident;
use super::scenario::{TAG, check, poll_for, sleep};
use super::thread;
use crate::{Endpoint, Error, Group, Rank, op};

/// Rank 4 dies, and the others shrink a duplicate. Rank 2 is `hindered` as it passes the decision to
/// rank 3, which rank 0 therefore finds still shrinking when it goes on in a group of another family.
fn reduce_after_a_shrink(mut ep: Endpoint, hinder: impl FnOnce(&mut Endpoint)) -> Result<()> {
    let (world, me) = (ep.world(), ep.rank().0);
    let (work, pair) = (ep.duplicate(&world)?, ep.split(&world, (me % 3 == 0).into(), 0)?);
    poll_for(&mut ep, 200)?;
    if me == 4 {
        return Ok(ep.abort()?);
    }
    poll_for(&mut ep, 200)?;
    if me == 2 {
        hinder(&mut ep);
        return ep.shrink(&work).map(drop).or(Ok(()));
    }
    ep.shrink(&work)?;
    for step in [1u32, 100].into_iter().filter(|_| me % 3 == 0) {
        let mut sum = [step];
        ep.allreduce(&pair, &mut sum, op::sum)?;
        ensure!(sum == [2 * step]);
    }
    poll_for(&mut ep, 1000)
}

#[test]
fn a_member_that_is_late_to_decide_gives_up_no_call_of_one_that_has_gone_on() {
    check(3, (5, 5), |ep, _| {
        reduce_after_a_shrink(ep, |ep| {
            ep.set_wait_hook(|_| {
                sleep(400);
                Ok(())
            })
        })
    });
    check(16, (5, 5), |ep, seed| {
        reduce_after_a_shrink(ep, |_| thread::arrange(Accident::Crash, 4 + seed as usize % 8))
    });
}

/// Rank 3 dies, and all but rank 4 shrink `work`, for which rank 1 first waits in vain in `other`.
/// Then they broadcast there from rank 2, which has had no part in that call.
fn wait_outside_the_family(ep: &mut Endpoint, other: &Group) -> Result<Vec<crate::Result<()>>> {
    let (world, me) = (ep.world(), ep.rank().0);
    let work = ep.split(&world, (me / 4).into(), 0)?;
    poll_for(ep, 100)?;
    if me == 3 {
        return Ok(Vec::new());
    } else if me == 1 {
        let outcome = ep.broadcast(other, Rank(0), &mut [0u32]);
        ensure!(matches!(outcome, Err(Error::PeerFailed(_))), "{outcome:?}");
    }
    ensure!(ep.shrink(&work)?.size() == 3);
    Ok([10, 20].map(|value| broadcast_from_third(ep, other, value)).to_vec())
}

fn broadcast_from_third(ep: &mut Endpoint, group: &Group, value: u32) -> crate::Result<()> {
    let mut data = [if group.rank() == Rank(2) { value } else { 0 }];
    ep.broadcast(group, Rank(2), &mut data).map(|()| assert_eq!(data, [value]))
}

#[test]
fn a_member_that_waits_in_another_family_is_freed_and_that_group_counts_afresh() {
    check(6, (4, 2), |mut ep, seed| {
        let (world, me) = (ep.world(), ep.rank().0);
        // Only some have asked for their node's group by the time that the world starts afresh.
        let early = (me == 0).then(|| ep.node()).transpose()?;
        let other = if seed % 2 == 0 { ep.split(&world, (me / 3).into(), 0)? } else { world };
        let outcomes = wait_outside_the_family(&mut ep, &other)?;
        if me == 3 {
            return Ok(ep.abort()?);
        }
        ensure!(outcomes == [Ok(()), Ok(())], "{outcomes:?}");
        let node = early.map_or_else(|| ep.node(), Ok)?;
        ensure!(node.members().contains(&Rank(3)) || ep.barrier(&node).is_ok());
        Ok(())
    });
}

#[test]
fn such_a_group_stays_revoked_if_it_has_members_that_are_not_shrinking() {
    check(3, (5, 5), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        let other = ep.split(&world, (me == 3).into(), 0)?;
        // Rank 4 has once been left out of a group, which says nothing of whether it lives.
        if let Some(dropped) = Some(ep.duplicate(&world)?).filter(|_| me != 4) {
            ep.shrink(&dropped)?;
        }
        ep.barrier(&world)?;
        if me == 4 {
            ep.split(&world, 1, 0)?;
            poll_for(&mut ep, 2000)?;
        } else if me == 3 {
            return wait_outside_the_family(&mut ep, &other).and_then(|_| Ok(ep.abort()?));
        } else {
            let outcomes = wait_outside_the_family(&mut ep, &other)?;
            let has_failed = |it: &_| matches!(it, Err(Error::PeerFailed(_)));
            ensure!(me == 2 || outcomes.iter().all(has_failed), "{outcomes:?}");
        }
        ensure!(ep.shrink(&other)?.size() == 4);
        Ok(broadcast_from_third(&mut ep, &other, 30)?)
    });
}

/// Polls until `future` is ready.
fn finish<T>(ep: &mut Endpoint, mut future: Pin<&mut impl Future<Output = T>>) -> Result<T> {
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => return Ok(outcome),
            Poll::Pending => poll_for(ep, 10)?,
        }
    }
}

#[test]
fn a_child_of_such_a_group_has_one_epoch_whenever_its_members_collect_it() {
    check(2, (4, 4), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        if me == 3 {
            let _child = ep.duplicate(&world)?;
            return wait_outside_the_family(&mut ep, &world).and_then(|_| Ok(ep.abort()?));
        }
        let (tasks, _driver) = ep.into_async()?;
        let mut ep = tasks.share()?;
        let mut making = pin!(tasks.duplicate(&world));
        let early = (me == 0).then(|| finish(&mut ep, making.as_mut())).transpose()?;
        wait_outside_the_family(&mut ep, &world)?;
        let child = early.map_or_else(|| finish(&mut ep, making), Ok)??;
        Ok(broadcast_from_third(&mut ep, &child, 30)?)
    });
}

#[test]
fn two_shrinks_at_once_give_such_a_group_one_new_epoch() {
    check(3, (4, 4), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        let (first, second) = (ep.duplicate(&world)?, ep.duplicate(&world)?);
        let trio = ep.split(&world, (me / 3).into(), 0)?;
        poll_for(&mut ep, 100)?;
        match me {
            3 => return Ok(ep.abort()?),
            1 => ensure!(ep.broadcast(&trio, Rank(0), &mut [0u32]).is_err()),
            _ => {}
        }
        let (tasks, _driver) = ep.into_async()?;
        let mut ep = tasks.share()?;
        let both = pin!(zip(tasks.shrink(&first), tasks.shrink(&second)));
        let (first, second) = finish(&mut ep, both)?;
        ensure!([first?.size(), second?.size()] == [3, 3]);
        Ok(broadcast_from_third(&mut ep, &trio, 30)?)
    });
}

#[test]
fn a_solver_that_waits_in_its_node_s_group_survives_a_second_failure() {
    check(4, (6, 2), |mut ep, seed| {
        let (world, node, me) = (ep.world(), ep.node()?, ep.rank().0);
        let is_near = node.members().contains(&Rank(0));
        let far = (0..6).filter(|&it| node.members().contains(&Rank(it)) != is_near);
        let (mut group, mut victims) = (world.clone(), far.rev());
        for pass in 0..3 {
            poll_for(&mut ep, 100)?;
            if pass < 2 && victims.next() == Some(me) {
                return Ok(ep.abort()?);
            }
            // The loss makes the first of the intact node skip the call in which the others wait.
            let solved = if is_near && (pass == 2 || node.rank() != Rank(0)) {
                ep.barrier(&node)
            } else {
                Ok(())
            };
            group = ep.shrink(if seed % 2 == 0 { &group } else { &world })?;
            ensure!(group.size() == [5, 4, 4][pass] && (pass < 2 || solved.is_ok()), "{solved:?}");
        }
        Ok(())
    });
}

/// Rank 3 dies, and ranks 0 and 1 shrink `work`, for which rank 1 first waits in vain in `trio`. Rank 2
/// has dropped `work`.
fn leave_the_third_out(ep: &mut Endpoint, trio: &Group) -> Result<()> {
    let me = ep.rank().0;
    let work = Some(ep.duplicate(&ep.world())?).filter(|_| me != 2);
    poll_for(ep, 100)?;
    ensure!(me != 1 || ep.broadcast(trio, Rank(0), &mut [0u32]).is_err());
    match work {
        Some(work) if me < 2 => ensure!(ep.shrink(&work)?.size() == 2),
        Some(_) => {}
        None => poll_for(ep, 1000)?,
    }
    Ok(())
}

#[test]
fn a_member_that_is_left_out_of_such_a_group_does_not_reach_its_epoch_by_another_shrink() {
    check(3, (4, 4), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        let (trio, second) = (ep.split(&world, (me / 3).into(), 0)?, ep.duplicate(&world)?);
        leave_the_third_out(&mut ep, &trio)?;
        if me == 3 {
            return Ok(ep.abort()?);
        }
        ensure!(ep.broadcast(&trio, Rank(0), &mut [0u32]).is_ok() == (me != 2));
        let all = ep.shrink(&second)?;
        ensure!([10, 20].into_iter().all(|it| broadcast_from_third(&mut ep, &trio, it).is_err()));
        Ok(ep.barrier(&all)?)
    });
}

#[test]
fn nor_does_one_that_has_dropped_the_ancestor_whose_shrink_has_left_it_out() {
    check(3, (4, 4), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        let (others, work) =
            (ep.split(&world, (me == 2).into(), 0)?, ep.split(&world, (me / 3).into(), 0)?);
        let (trio, second) = (ep.duplicate(&work)?, ep.duplicate(&world)?);
        poll_for(&mut ep, 100)?;
        match me {
            3 => return Ok(ep.abort()?),
            2 => {
                drop(work);
                poll_for(&mut ep, 3000)?;
            }
            _ => {
                ensure!(me != 1 || ep.broadcast(&trio, Rank(0), &mut [0u32]).is_err());
                ensure!([ep.shrink(&others)?.size(), ep.shrink(&work)?.size()] == [2, 2]);
                ep.broadcast(&trio, Rank(0), &mut [0u32])?;
            }
        }
        let all = ep.shrink(&second)?;
        ensure!([10, 20].into_iter().all(|it| broadcast_from_third(&mut ep, &trio, it).is_err()));
        Ok(ep.barrier(&all)?)
    });
}

#[test]
fn such_a_member_is_taken_back_by_an_ancestor_of_the_group() {
    check(3, (4, 4), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        let parent = ep.duplicate(&world)?;
        let trio = ep.split(&parent, (me / 3).into(), 0)?;
        leave_the_third_out(&mut ep, &trio)?;
        if me == 3 {
            return Ok(ep.abort()?);
        }
        let all = ep.shrink(&parent)?;
        // Its message waits for several ticks.
        poll_for(&mut ep, if me == 2 { 0 } else { 500 })?;
        broadcast_from_third(&mut ep, &trio, 10)?;
        Ok(ep.barrier(&all)?)
    });
}

#[test]
fn the_program_s_revocation_of_such_a_group_outlasts_the_shrink() {
    check(3, (4, 4), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        let (trio, work) = (ep.split(&world, (me / 3).into(), 0)?, ep.duplicate(&world)?);
        poll_for(&mut ep, if me == 2 { 1000 } else { 100 })?;
        if me == 3 {
            return Ok(ep.abort()?);
        } else if me == 1 {
            ensure!(ep.broadcast(&trio, Rank(0), &mut [0u32]).is_err());
            poll_for(&mut ep, 1500)?;
            ep.revoke(&trio)?;
        }
        ep.shrink(&work)?;
        ensure!(me != 0 || ep.recv_vec::<u8>(trio.at(Rank(1)), TAG).is_err());
        ensure!(ep.shrink(&trio)?.size() == 3);
        Ok(broadcast_from_third(&mut ep, &trio, 10)?)
    });
}

#[test]
fn such_a_group_has_one_epoch_though_a_member_collects_it_after_the_shrink() {
    check(3, (4, 4), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        if me == 3 {
            let _groups = [ep.split(&world, 1, 0)?, ep.duplicate(&world)?];
            return poll_for(&mut ep, 100).and_then(|()| Ok(ep.abort()?));
        }
        let (tasks, _driver) = ep.into_async()?;
        let mut ep = tasks.share()?;
        let mut making = pin!(tasks.split(&world, 0, 0));
        let early = (me != 2).then(|| finish(&mut ep, making.as_mut())).transpose()?.transpose()?;
        let work = ep.duplicate(&world)?;
        poll_for(&mut ep, 100)?;
        if let Some(trio) = early.as_ref().filter(|_| me == 1) {
            ensure!(ep.broadcast(trio, Rank(0), &mut [0u32]).is_err());
        }
        ep.shrink(&work)?;
        let trio = early.map_or_else(|| Ok::<_, anyhow::Error>(finish(&mut ep, making)??), Ok)?;
        Ok(broadcast_from_third(&mut ep, &trio, 10)?)
    });
}
