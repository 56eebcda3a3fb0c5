//! Shrinks that wait for themselves by way of other ranks, and some that only seem to.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::scenario::{check, poll_for};
use crate::{Endpoint, Error, Rank, op};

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

#[test]
fn a_member_is_freed_that_waits_for_a_shrinking_one_by_way_of_an_outsider() {
    check(2, (5, 5), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        let work = ep.split(&world, (me / 4).into(), 0)?;
        let chain =
            ep.split(&world, matches!(me, 2 | 3).into(), (me == 1) as u64 * 9 + u64::from(me))?;
        poll_for(&mut ep, 100)?;
        if me == 3 {
            return Ok(ep.abort()?);
        } else if matches!(me, 1 | 4) {
            let outcome = ep.scan(&chain, &[1u32], &mut [0], op::sum);
            ensure!(matches!(outcome, Err(Error::PeerFailed(_))), "{outcome:?}");
        }
        ensure!(me == 4 || ep.shrink(&work)?.size() == 3);
        poll_for(&mut ep, if me == 4 { 8000 } else { 0 })
    });
}

#[test]
fn a_member_is_freed_though_the_loss_is_not_in_the_group_that_is_shrinking() {
    check(4, (4, 4), |mut ep, seed| {
        let (world, me) = (ep.world(), ep.rank().0);
        let lines = [ep.split(&world, (me / 2).into(), 0)?, ep.split(&world, (me % 2).into(), 0)?];
        poll_for(&mut ep, 100)?;
        if me == 3 {
            return Ok(ep.abort()?);
        }
        let root = Rank(seed as u32 % 2);
        let solved =
            ep.barrier(&lines[0]).and_then(|()| ep.gather(&world, root, &[me], &mut [0; 4]));
        ensure!(solved.is_err() == (me == 2 || me == root.0), "{solved:?}");
        for line in &lines {
            let lost = line.members().contains(&Rank(3));
            ensure!(ep.shrink(line)?.size() == 2 - u32::from(lost));
        }
        Ok(())
    });
}

#[test]
fn a_call_that_is_no_longer_waited_for_closes_no_circle() {
    check(2, (4, 4), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        let mut among = |members: &[u32]| {
            let group = ep.split(&world, members.contains(&me).into(), 0);
            members.contains(&me).then_some(group).transpose()
        };
        let (first, second, pair) = (among(&[0, 1, 3])?, among(&[1, 2])?, among(&[0, 2])?);
        poll_for(&mut ep, if me == 3 { 7000 } else { 0 })?;
        let mut started = pair.as_ref().filter(|_| me == 0).map(|it| ep.start_barrier(it));
        if let Some(started) = &mut started {
            ensure!(ep.wait_timeout(started, Duration::from_millis(10))?.is_none());
        }
        first.iter().chain(&second).try_for_each(|it| ep.shrink(it).map(drop))?;
        match (&mut started, &pair) {
            (Some(started), _) => ep.wait(started).map(drop)?,
            (None, pair) => pair.iter().try_for_each(|it| ep.barrier(it))?,
        }
        Ok(())
    });
}

#[test]
fn a_shrinking_rank_is_not_waited_for_in_a_group_that_it_has_forgotten() {
    check(1, (2, 1), |mut ep, _| {
        let world = ep.world();
        let kept = Some(ep.duplicate(&world)?).filter(|_| ep.rank() == Rank(1));
        (0..200).try_for_each(|_| ep.duplicate(&world).map(drop))?;
        if let Some(kept) = kept {
            ensure!(ep.shrink(&kept)?.size() == 1);
        }
        ensure!(ep.shrink(&world)?.size() == 2);
        Ok(())
    });
}
