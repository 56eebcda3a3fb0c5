//! Revocations and shrinks beside groups that are dropped, made late or unrelated, and requests that outlive them.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::network::Accident;
use super::{Cluster, thread};
use crate::{Endpoint, Error, Group, Rank, Settings, Tag, op};

const TAG: Tag = Tag(0);

/// Each rank is given the seed too.
fn check(seeds: u64, (ranks, nodes): (u32, u32), body: fn(Endpoint, u64) -> Result<()>) {
    check_with(Settings::default(), seeds, (ranks, nodes), body);
}

fn check_with(
    settings: Settings,
    seeds: u64,
    (ranks, nodes): (u32, u32),
    body: fn(Endpoint, u64) -> Result<()>,
) {
    for seed in 0..seeds {
        let (settings, limit) = (settings.clone(), Duration::from_secs(30));
        let run = Cluster { seed, ranks, nodes, settings, limit }.run(move |ep| body(ep, seed));
        run.unwrap_or_else(|error| panic!("seed {seed}: {error:#}"));
    }
}

fn sleep(millis: u64) {
    thread::poll([], Duration::from_millis(millis));
}

fn poll_for(ep: &mut Endpoint, millis: u64) -> Result<()> {
    for _ in 0..millis / 10 {
        sleep(10);
        (0..10).try_for_each(|_| ep.progress().map(drop))?;
    }
    Ok(())
}

fn other(ep: &Endpoint) -> Rank {
    Rank(1 - ep.rank().0)
}

#[test]
fn a_revocation_ends_the_operations_of_a_descendant_that_has_been_dropped() {
    check(3, (2, 1), |mut ep, seed| {
        let world = ep.world();
        let own = ep.duplicate(&world)?;
        let mut receive = ep.start_recv_vec::<u8>(own.at(other(&ep)), Tag(1));
        drop((ep.start_send(own.at(other(&ep)), TAG, vec![0u8; 1 << 20]), own));
        // Enough other groups to have the dropped ones forgotten.
        (0..100 * seed).try_for_each(|_| ep.duplicate(&world).map(drop))?;
        poll_for(&mut ep, 50)?;
        ep.revoke(&world)?;
        ensure!(matches!(ep.wait(&mut receive), Err(Error::Revoked { .. })));
        ep.shrink(&world)?;
        Ok(ep.close()?)
    });
}

#[test]
fn a_revocation_reaches_a_member_that_has_kept_only_a_grandchild() {
    check(1, (2, 1), |mut ep, _| {
        let world = ep.world();
        let outer = ep.duplicate(&world)?;
        let inner = ep.duplicate(&outer).and_then(|middle| ep.duplicate(&middle))?;
        let outer = Some(outer).filter(|_| ep.rank() == Rank(0));
        (0..200).try_for_each(|_| ep.duplicate(&world).map(drop))?;
        outer.iter().try_for_each(|outer| ep.revoke(outer))?;
        let outcome = ep.recv_vec::<u8>(inner.at(Rank(0)), TAG);
        ensure!(matches!(outcome, Err(Error::Revoked { .. })), "{outcome:?}");
        Ok(ep.barrier(&world)?)
    });
}

#[test]
fn the_revocation_of_one_node_spares_the_others() {
    check(3, (4, 2), |mut ep, _| {
        let (world, node) = (ep.world(), ep.node()?);
        match ep.rank().0 {
            0 => ep.revoke(&node)?,
            1 => ep.send(node.at(Rank(1)), TAG, &7u32)?,
            _ => {}
        }
        ep.shrink(&world)?;
        ensure!(ep.rank().0 != 3 || ep.try_probe(node.at(Rank(0)), TAG)?.is_some());
        Ok(())
    });
}

/// Rank 0's part: it sends 1 in `group`, revokes and shrinks the world, and sends 2.
fn send_in_both_epochs(mut ep: Endpoint, group: &Group) -> Result<()> {
    ep.send(group.at(Rank(1)), TAG, &1u32)?;
    poll_for(&mut ep, 100)?;
    ep.revoke(&ep.world())?;
    ep.shrink(&ep.world())?;
    Ok(ep.send(group.at(Rank(1)), TAG, &2u32)?)
}

fn expect_second(ep: &mut Endpoint, group: &Group) -> Result<()> {
    let got = ep.recv_vec::<u32>(group.at(Rank(0)), TAG)?.0;
    ensure!(got == [2], "{got:?} is from the old epoch");
    Ok(())
}

#[test]
fn the_group_of_a_node_has_no_old_message_though_it_is_first_asked_for_later() {
    check(2, (2, 1), |mut ep, _| {
        if ep.rank() == Rank(0) {
            return ep.node().map_err(Into::into).and_then(|node| send_in_both_epochs(ep, &node));
        }
        ep.shrink(&ep.world())?;
        let node = ep.node()?;
        expect_second(&mut ep, &node)
    });
}

#[test]
fn a_group_has_no_old_message_though_its_future_is_first_polled_later() {
    check(2, (2, 1), |mut ep, _| {
        let world = ep.world();
        if ep.rank() == Rank(0) {
            let own = ep.duplicate(&world)?;
            return send_in_both_epochs(ep, &own);
        }
        let (tasks, _driver) = ep.into_async()?;
        let (mut ep, own) = (tasks.share()?, std::pin::pin!(tasks.duplicate(&world)));
        poll_for(&mut ep, 50)?;
        ep.shrink(&world)?;
        let Poll::Ready(own) = own.poll(&mut Context::from_waker(Waker::noop())) else {
            bail!("the group is still being made")
        };
        expect_second(&mut ep, &own?)
    });
}

#[test]
fn a_receive_that_is_given_up_later_puts_no_old_message_back() {
    check(2, (2, 1), |mut ep, _| {
        let world = ep.world();
        if ep.rank() == Rank(0) {
            return send_in_both_epochs(ep, &world);
        }
        let request = ep.start_recv_vec::<u32>(Rank(0), TAG);
        ep.shrink(&world)?;
        drop(request);
        expect_second(&mut ep, &world)
    });
}

#[test]
fn an_old_receive_takes_no_new_message_though_the_agreement_overtakes_the_revocation() {
    check(3, (8, 8), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        // These two are no neighbours in the world's collectives, or in its agreement.
        let pair = ep.split(&world, matches!(me, 1 | 2).into(), 0)?;
        poll_for(&mut ep, 100)?;
        let mut old = (me == 2).then(|| ep.start_recv_vec::<u32>(pair.at(Rank(0)), TAG));
        if me == 1 {
            thread::arrange(Accident::Stall(Rank(2)), 0);
            ep.revoke(&pair)?;
        }
        ep.shrink(&world)?;
        if me == 1 {
            ep.send(pair.at(Rank(1)), TAG, &2u32)?;
        } else if let Some(old) = &mut old {
            ensure!(matches!(ep.wait(old), Err(Error::Revoked { .. })));
            expect_second(&mut ep, &pair)?;
        }
        Ok(())
    });
}

#[test]
fn a_raw_receive_fails_in_a_revoked_group_though_its_message_is_there() {
    check(1, (2, 1), |mut ep, _| {
        let world = ep.world();
        if ep.rank() == Rank(0) {
            sleep(20);
            ep.send(Rank(1), TAG, &1u32)?;
        } else {
            poll_for(&mut ep, 10)?;
            ep.revoke(&world)?;
            poll_for(&mut ep, 30)?;
            let mut into = [0u32];
            // SAFETY: it is waited for.
            let mut request = unsafe { ep.start_raw_recv(Rank(0), TAG, &mut into[..])? };
            let outcome = ep.wait(&mut request);
            ensure!(matches!(outcome, Err(Error::Revoked { .. })), "{outcome:?}");
        }
        Ok(ep.shrink(&world).map(drop)?)
    });
}

#[test]
fn a_shrink_ends_when_the_last_other_member_closes() {
    check(6, (2, 1), |mut ep, seed| {
        match ep.rank().0 {
            0 => sleep(20 + 37 * seed),
            _ => ensure!(ep.shrink(&ep.world())?.size() == 1),
        }
        Ok(())
    });
}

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
        ensure!(matches!(ep.broadcast(other, Rank(0), &mut [0u32]), Err(Error::PeerFailed(_))));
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

#[test]
fn members_that_shrink_two_groups_in_different_orders_are_told() {
    check(3, (2, 1), |mut ep, _| {
        let world = ep.world();
        let groups = [ep.duplicate(&world)?, ep.duplicate(&world)?];
        let is_told = matches!(ep.shrink(&groups[ep.rank().index()]), Err(Error::Invalid(_)));
        let all = ep.shrink(&world)?;
        ensure!(ep.allgather(&all, &[u8::from(is_told)])?.contains(&1));
        Ok(())
    });
}

#[test]
fn a_member_that_has_dropped_the_group_is_left_out_until_an_ancestor_shrinks() {
    for settings in [Settings::default(), Settings::default().eager_limit(0)] {
        check_with(settings, 2, (2, 1), |mut ep, _| {
            let world = ep.world();
            let outer = ep.duplicate(&world)?;
            let inner = ep.duplicate(&outer)?;
            if ep.rank() == Rank(0) {
                ensure!(ep.shrink(&outer)?.size() == 1);
                ep.send(Rank(1), TAG, &1u8)?;
                sleep(500);
            } else {
                drop(outer);
                ep.recv_vec::<u8>(Rank(0), TAG)?;
                poll_for(&mut ep, 200)?;
                ensure!(ep.snapshot()?.unexpected_count == 0);
            }
            ep.shrink(&world)?;
            if ep.rank() == Rank(0) {
                poll_for(&mut ep, 150)?;
            }
            Ok(ep.barrier(&inner)?)
        });
    }
}

#[test]
fn nobody_waits_in_a_descendant_for_a_member_that_has_dropped_the_shrunk_group() {
    check(8, (2, 1), |mut ep, seed| {
        let (world, dropper) = (ep.world(), Rank(seed as u32 / 4));
        let outer = ep.duplicate(&world)?;
        let inner = ep.duplicate(&outer)?;
        if ep.rank() != dropper {
            ensure!(ep.shrink(&outer)?.size() == 1);
            ep.send(dropper, TAG, &1u8)?;
            // In some runs the other has gone on to the world's shrink by the time that it is asked.
            poll_for(&mut ep, seed / 2 % 2 * 500)?;
            match seed % 2 {
                0 => ensure!(ep.barrier(&inner) == Err(Error::Withdrawn { rank: dropper })),
                _ => ensure!(ep.shrink(&inner)?.size() == 1),
            }
        } else {
            drop(outer);
            ep.recv_vec::<u8>(other(&ep), TAG)?;
            ensure!(ep.barrier(&inner).is_err());
        }
        ensure!(ep.shrink(&world)?.size() == 2);
        Ok(ep.barrier(&inner)?)
    });
}

#[test]
fn nobody_waits_in_a_descendant_for_a_live_member_that_is_left_out() {
    check(3, (4, 4), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        let outer = ep.duplicate(&world)?;
        let row = ep.split(&outer, (me / 2).into(), 0)?;
        if me == 1 {
            thread::arrange(Accident::Reset(Rank(3)), 0);
            ep.send(Rank(0), TAG, &1u8)?;
        }
        poll_for(&mut ep, 100)?;
        ensure!(ep.shrink(&outer).is_ok() == (me != 3));
        match me {
            2 => ensure!(ep.barrier(&row) == Err(Error::Withdrawn { rank: Rank(3) })),
            3 => ensure!(matches!(ep.probe(Rank(2), TAG), Err(Error::PeerClosed { .. }))),
            _ => ep.barrier(&row)?,
        }
        Ok(())
    });
}

#[test]
fn those_that_wait_for_a_rank_that_gives_way_hear_of_the_loss_and_not_of_its_close() {
    check(3, (3, 3), |mut ep, _| {
        let (world, me) = (ep.world(), ep.rank().0);
        match me {
            0 => {
                let outcome = ep.broadcast(&world, Rank(2), &mut [0u8]);
                ensure!(matches!(outcome, Err(Error::PeerFailed(_))), "{outcome:?}");
            }
            1 => poll_for(&mut ep, 1000)?,
            _ => {
                thread::arrange(Accident::Reset(Rank(1)), 0);
                ep.send(Rank(0), TAG, &1u8)?;
                poll_for(&mut ep, 50)?;
            }
        }
        ensure!(ep.shrink(&world).is_ok() == (me != 2));
        Ok(())
    });
}

#[test]
fn a_rank_that_is_left_out_is_told_though_the_survivors_close_at_once() {
    check(8, (3, 3), |mut ep, seed| {
        let (world, loser) = (ep.world(), Rank(seed as u32 % 2));
        let own = if seed < 4 { ep.duplicate(&world)? } else { world };
        let other = Rank(1 - loser.0);
        if ep.rank() == loser {
            thread::arrange(Accident::Forsake(Rank(2)), 0);
            ep.send(other, TAG, &1u8)?;
        } else if ep.rank() == Rank(2) {
            // It never notices the reset itself. The survivors have closed by the time it shrinks.
            ensure!(matches!(ep.probe(other, TAG), Err(Error::PeerClosed { .. })));
            ensure!(matches!(ep.shrink(&own), Err(Error::System(_))));
            return Ok(());
        }
        ensure!(ep.shrink(&own)?.size() == 2);
        Ok(())
    });
}
