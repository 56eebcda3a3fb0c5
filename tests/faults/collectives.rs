//! Collectives when members die, and going on without them.

use nearwire::{Grid, Halo, Stencil, op};

use crate::prelude::*;
use crate::victim::{assert_lost, die};

#[apply(on_each_transport)]
fn a_death_fails_only_the_members_whose_result_depends_on_it(job: Job) {
    const DOOMED: Rank = Rank(2);
    job.run(4, &[DOOMED.0], |mut ep| {
        let (world, me) = (ep.world(), ep.rank());
        if me == DOOMED {
            die();
        }
        assert_lost(ep.recv_vec::<u8>(DOOMED, DATA), DOOMED);
        for len in [1, LARGE] {
            let mut data = payload(me.index(), len);
            ep.broadcast(&world, Rank(0), &mut data)?;
            assert_payload(&data, 0, len);

            let (all, mut out) = (payload(0, len).repeat(4), vec![0; len]);
            ep.scatter(&world, Rank(1), &all, &mut out)?;
            assert_payload(&out, 0, len);

            let reduced = ep.reduce(&world, Rank(0), &data, &mut out, op::max);
            if me == Rank(0) {
                assert_lost(reduced, DOOMED)
            } else {
                reduced?
            }
            let scanned = ep.scan(&world, &data, &mut out, op::max);
            if me > DOOMED { assert_lost(scanned, DOOMED) } else { scanned? }
        }
        assert_lost(ep.sparse_exchange(&world, [(Rank(0), &[1u8][..])]), DOOMED);
        let rest = ep.shrink(&world)?;
        ep.barrier(&rest)
    });
}

#[apply(on_each_transport)]
fn survivors_that_have_made_different_calls_shrink_to_one_group(job: Job) {
    job.run(5, &[0, 3], |mut ep| {
        let (mut group, me) = (ep.world(), ep.rank().0);
        match me {
            3 => die(),
            // The others wait for this rank in a collective that it never calls.
            4 => assert_lost(ep.recv_vec::<u8>(Rank(3), DATA), Rank(3)),
            _ => assert_fails!(ep.allreduce(&group, &mut [1u8], op::sum), Error::PeerFailed(_)),
        }
        if me == 0 {
            // It dies once it has had time to greet the others, or to propose.
            std::thread::spawn(|| {
                std::thread::sleep(MOMENT);
                die()
            });
            group = ep.shrink(&group)?;
            ep.recv_vec::<u8>(group.any(), DATA)?;
        }
        let members = loop {
            group = ep.shrink(&group)?;
            match ep.allgather(&group, &[me]) {
                Err(Error::PeerFailed(_)) => {}
                members => break members?,
            }
        };
        assert_eq!(members, [1, 2, 4]);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_death_among_halo_exchanges_reaches_every_rank_and_they_go_on(job: Job) {
    job.run(4, &[0], |mut ep| {
        let world = ep.world();
        let mut halo = Halo::new(&Grid::new(&world, [40])?, Stencil::Star(1))?;
        let mut cells = ndarray::Array1::<f32>::zeros(halo.shape());
        (0..3).try_for_each(|_| ep.exchange_halo(&mut halo, &mut cells))?;
        if ep.rank() == Rank(0) {
            die();
        }
        // Rank 1 meets the death. The others only find that their neighbour has stopped.
        assert_lost((0..).try_for_each(|_: u64| ep.exchange_halo(&mut halo, &mut cells)), Rank(0));
        let rest = ep.shrink(&world)?;
        assert_eq!(rest.members(), [1, 2, 3].map(Rank));
        ep.barrier(&rest)
    });
}

#[apply(on_each_transport)]
fn a_shrink_frees_a_survivor_that_waits_in_another_group(job: Job) {
    job.run(4, &[3], |mut ep| {
        let (world, me) = (ep.world(), u64::from(ep.rank().0));
        let (row, column) = (ep.split(&world, me / 2, me)?, ep.split(&world, me % 2, me)?);
        if me == 3 {
            cue::take("rank 2 has its groups");
            die();
        } else if me == 2 {
            cue::give("rank 2 has its groups");
        }
        assert_fails!(ep.barrier(&row).and_then(|()| ep.barrier(&column)), Error::PeerFailed(_));
        assert_eq!(ep.shrink(&world)?.size(), 3);
        if me != 1 {
            assert_eq!(ep.allgather(&column, &[me])?, [0, 2]);
        }
        Ok(())
    });
}
