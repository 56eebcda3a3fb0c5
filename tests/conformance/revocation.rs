//! What `revoke` and `shrink` end and what they spare, with every member alive.

use nearwire::op;

use crate::prelude::*;

#[track_caller]
fn assert_revoked(outcome: Result<impl std::fmt::Debug>) {
    assert_fails!(outcome, Error::Revoked { rank: Rank(0) }, "rank 0 has revoked the group");
}

#[apply(everywhere)]
fn a_revocation_ends_what_waits_in_the_group_and_its_descendants_and_nothing_else(job: Job) {
    job.all(4, |ep| {
        let (world, me) = (ep.world(), ep.rank());
        let (group, sibling) = (ep.duplicate(&world)?, ep.duplicate(&world)?);
        let child = ep.duplicate(&group)?;
        let mut spared = ep.start_recv_vec::<u8>(sibling.at(me), DATA);
        ep.barrier(&world)?;
        match me.0 {
            0 => (std::thread::sleep(MOMENT), ep.revoke(&group)?).1,
            1 => assert_revoked(ep.recv_vec::<u8>(child.any(), DATA)),
            2 => assert_revoked(ep.ssend(group.at(Rank(1)), DATA, &payload(0, LARGE))),
            _ => assert_revoked(ep.reduce(&child, me, &[1], &mut [0], op::sum)),
        }
        for revoked in [&group, &child] {
            assert_revoked(ep.send(revoked.at(Rank(1)), DATA, b"short"));
            assert_revoked(ep.try_probe(revoked.any(), Tags::ANY));
            assert_revoked(ep.reduce(revoked, Rank(0), &[1], &mut [0], op::sum));
            assert_revoked(ep.duplicate(revoked));
        }
        assert_revoked(ep.shrink(&child));
        ep.send(sibling.at(me), DATA, b"spared")?;
        assert_eq!(ep.wait(&mut spared)?.len, 6);
        ep.barrier(&sibling)
    });
}

#[apply(everywhere)]
fn a_shrink_ends_the_revocation_and_only_later_messages_are_received(job: Job) {
    job.all(3, |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        let (child, next, previous) =
            (ep.duplicate(&world)?, Rank((me + 1) % 3), Rank((me + 2) % 3));
        for round in 0..5 {
            // A barrier would not do: a revocation could end it on a member that is slower to leave it.
            ep.shrink(&world)?;
            let mut stale = [1, LARGE].map(|len| ep.start_send(next, DATA, payload(9, len)));
            // The members make different numbers of calls.
            (0..me).for_each(|_| _ = ep.broadcast(&child, Rank(me), &mut [9]));
            if me == round % 3 {
                ep.revoke(&world)?;
            }
            assert_eq!(ep.shrink(&world)?.size(), 3);
            assert_fails!(ep.wait(&mut stale[1]), Error::Revoked { .. });

            let mut fresh = ep.start_send(next, DATA, payload(round as usize, 10));
            expect(ep, previous, DATA, round as usize, 10)?;
            ep.wait(&mut fresh)?;
            assert_eq!(ep.allgather(&child, &[me + round])?, [round, round + 1, round + 2]);
        }
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_shrink_with_nothing_wrong_interrupts_nobody_and_keeps_plain_messages(job: Job) {
    job.all(3, |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        let child = ep.duplicate(&world)?;
        let mut kept = ep.start_send(Rank((me + 1) % 3), DATA, payload(0, 10));
        // Rank 0 has long been in the `shrink` when rank 2 gets rank 1's block.
        if me == 1 {
            std::thread::sleep(15 * MOMENT);
        }
        let mut all = [0; 3];
        ep.gatherv(&child, Rank(2), &[me], &mut all, &[1; 3])?;
        assert!(ep.shrink(&world)?.size() == 3 && (me != 2 || all == [0, 1, 2]));
        expect(ep, Rank((me + 2) % 3), DATA, 0, 10)?;
        ep.wait(&mut kept).map(drop)
    });
}

#[apply(on_each_transport)]
fn a_member_that_waits_for_one_that_shrinks_is_freed(job: Job) {
    job.all(3, |ep| {
        let world = ep.world();
        let child = ep.duplicate(&world)?;
        ep.shrink(&world)?;
        if ep.rank() != Rank(0) {
            assert_revoked(ep.allreduce(&child, &mut [1], op::sum));
        }
        assert_eq!(ep.shrink(&world)?.size(), 3);
        ep.barrier(&child)
    });
}

#[apply(on_each_transport)]
fn a_revocation_goes_round_the_members_that_have_dropped_the_group(job: Job) {
    job.all(8, |ep| {
        let world = ep.world();
        // Rank 3 is at no power of two from rank 0, either way round.
        let group = Some(ep.split(&world, 0, 0)?).filter(|_| [0, 3].contains(&ep.rank().0));
        ep.barrier(&world)?;
        match group {
            Some(group) if ep.rank() == Rank(0) => {
                ep.revoke(&group).and_then(|()| hear(ep, Rank(3)))
            }
            Some(group) => {
                assert_revoked(ep.recv_vec::<u8>(group.at(Rank(0)), DATA));
                signal(ep, Rank(0))
            }
            None => Ok(()),
        }
    });
}
