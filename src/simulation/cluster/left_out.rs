//! Live members that a shrink leaves out.

use anyhow::ensure;

use super::network::Accident;
use super::scenario::{TAG, check, check_with, other, poll_for, sleep};
use super::thread;
use crate::{Error, Rank, Settings};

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
