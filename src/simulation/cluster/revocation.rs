//! Revocations and shrinks beside groups that are dropped or made late, and requests that outlive them.

use std::task::{Context, Poll, Waker};

use anyhow::{Result, bail, ensure};

use super::network::Accident;
use super::scenario::{TAG, check, other, poll_for, sleep};
use super::thread;
use crate::{Endpoint, Error, Group, Rank, Tag};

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
