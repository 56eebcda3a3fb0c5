//! Shrinks beside calls in groups that are not of their family.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use anyhow::{Result, ensure};
use futures_lite::future::zip;

use super::network::Accident;
use super::scenario::{check, poll_for, sleep};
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

/// Each of the first `len` ranks shares a group with the next, and with the ranks from `len` on whose
/// turn it is. It shrinks that first, and then the group of the one before.
fn shrink_round_a_circle(mut ep: Endpoint, len: u32, first_is_late: bool) -> Result<()> {
    let (world, me) = (ep.world(), ep.rank().0);
    let mut groups = Vec::new();
    for nth in 0..len {
        let is_member = me % len == nth || me == (nth + 1) % len;
        groups.push(ep.split(&world, is_member.into(), (me < len).into())?);
    }
    poll_for(&mut ep, if first_is_late && me == 0 { 5000 } else { 0 })?;
    let mut is_told = false;
    for nth in [me % len].into_iter().chain((me < len).then_some((me + len - 1) % len)) {
        match ep.shrink(&groups[nth as usize]) {
            Err(Error::Invalid(_)) => is_told = true,
            // One that has been told goes on to shrink the world.
            Err(Error::Revoked { .. }) => {}
            outcome => drop(outcome?),
        }
    }
    let all = ep.shrink(&world)?;
    ensure!(ep.allgather(&all, &[u8::from(is_told)])?.contains(&1));
    Ok(())
}

#[test]
fn members_that_shrink_groups_round_a_circle_are_told() {
    check(2, (2, 1), |ep, seed| shrink_round_a_circle(ep, 2, seed == 1));
    check(2, (3, 3), |ep, seed| shrink_round_a_circle(ep, 3, seed == 1));
    check(2, (12, 2), |ep, seed| shrink_round_a_circle(ep, 4, seed == 1));
}

#[test]
fn members_that_shrink_rows_and_then_columns_wait_for_one_that_is_late() {
    check(2, (6, 2), |mut ep, seed| {
        let (world, me) = (ep.world(), ep.rank().0);
        let lines = [ep.split(&world, (me / 3).into(), 0)?, ep.split(&world, (me % 3).into(), 0)?];
        poll_for(&mut ep, if u64::from(me) == 4 * seed { 7000 } else { 0 })?;
        ensure!([ep.shrink(&lines[0])?.size(), ep.shrink(&lines[1])?.size()] == [3, 2]);
        Ok(())
    });
}
