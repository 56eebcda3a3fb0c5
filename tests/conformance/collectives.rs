//! The collectives, in real processes. `src/collective/tests` tries many more shapes.

use nearwire::{Group, op};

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

/// Makes a call as it is, or starts it in a scope.
macro_rules! either {
    ($started:expr, $ep:ident.$call:ident($($argument:expr),*)) => {
        if $started { $ep.scope(|s| s.$call($($argument),*).map(drop)) } else { $ep.$call($($argument),*) }
    };
}

/// The item that `from` has at position `nth` of its block for `to`.
fn block(from: usize, to: usize, len: usize) -> impl Iterator<Item = u64> {
    (0..len).map(move |nth| (from * 1_000_003 + to * 1009 + nth) as u64)
}

#[apply(everywhere)]
fn blocks_reach_their_places_whether_a_call_blocks_or_is_started(job: Job) {
    on_every_size(job, |ep, group| {
        let (me, ranks) = (group.rank().index(), 0..group.size() as usize);
        for (len, started) in [(0, false), (3, false), (3, true), (9000, false), (9000, true)] {
            let root = Rank(len as u32 / 2 % group.size());
            let at_root = |all: Vec<u64>| if root == group.rank() { all } else { vec![] };
            let own: Vec<_> = block(me, 0, len).collect();
            let all: Vec<_> = ranks.clone().flat_map(|from| block(from, 0, len)).collect();
            let (mut gathered, mut out) = (at_root(vec![0; all.len()]), vec![0; len]);
            either!(started, ep.gather(group, root, &own, &mut gathered))?;
            either!(started, ep.scatter(group, root, &gathered, &mut out))?;
            assert!(gathered == at_root(all.clone()) && out == own);

            let counts: Vec<_> = ranks.clone().map(|rank| len * (rank % 3) / 2).collect();
            let own = &own[..counts[me]];
            let all: Vec<_> = ranks.clone().flat_map(|from| block(from, 0, counts[from])).collect();
            let (mut gathered, mut out) = (at_root(vec![0; all.len()]), vec![0; own.len()]);
            let mut everywhere = vec![0; all.len()];
            either!(started, ep.gatherv(group, root, own, &mut gathered, &counts))?;
            either!(started, ep.scatterv(group, root, &gathered, &counts, &mut out))?;
            either!(started, ep.allgatherv(group, own, &mut everywhere, &counts))?;
            assert!(gathered == at_root(all.clone()) && out == own && everywhere == all);

            let sent: Vec<_> = ranks.clone().flat_map(|to| block(me, to, len)).collect();
            let mut got = vec![0; sent.len()];
            either!(started, ep.alltoall(group, &sent, &mut got))?;
            assert!(ranks.clone().flat_map(|from| block(from, me, len)).eq(got));

            let sent: Vec<_> = ranks.clone().flat_map(|to| block(me, to, counts[to])).collect();
            let (mut got, from_each) =
                (vec![0; ranks.len() * own.len()], vec![own.len(); ranks.len()]);
            either!(started, ep.alltoallv(group, &sent, &counts, &mut got, &from_each))?;
            assert!(ranks.clone().flat_map(|from| block(from, me, own.len())).eq(got));
        }
        Ok(())
    });
}

#[apply(everywhere)]
fn reductions_are_right_whether_a_call_blocks_or_is_started(job: Job) {
    on_every_size(job, |ep, group| {
        let (me, size) = (group.rank().index(), group.size() as usize);
        for (len, started) in [(0, false), (3, false), (3, true), (5000, false), (5000, true)] {
            let own: Vec<_> = block(me, 0, len * size).collect();
            let sum = |ranks: usize| {
                (0..own.len())
                    .map(move |nth| (nth * ranks + (0..ranks).sum::<usize>() * 1_000_003) as u64)
            };
            let (root, mut out) = (Rank(group.size() / 2), vec![0; own.len()]);
            either!(started, ep.exclusive_scan(group, &own, &mut out, op::sum))?;
            assert!(sum(me).eq(out.iter().copied()));
            either!(started, ep.scan(group, &own, &mut out, op::sum))?;
            assert!(sum(me + 1).eq(out.iter().copied()));
            either!(started, ep.reduce(group, root, &own, &mut out, op::max))?;
            assert!(root != group.rank() || block(size - 1, 0, own.len()).eq(out.iter().copied()));
            either!(started, ep.allreduce_into(group, &own, &mut out, op::sum))?;
            assert!(sum(size).eq(out.iter().copied()));
            let mut part = vec![0; len];
            either!(started, ep.reduce_scatter(group, &own, &mut part, op::sum))?;
            assert!(part == out[me * len..][..len]);
        }
        Ok(())
    });
}

#[apply(everywhere)]
fn started_collectives_overlap_and_move_on_while_their_rank_waits_for_something_else(job: Job) {
    job.all(4, |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        let mut sums: Vec<_> = (0..20).map(|nth| vec![me + nth; 1 << (nth % 16)]).collect();
        let mut nothing = [0u8; 0];
        ep.scope(|s| {
            let start = |sum| s.allreduce(&world, sum, op::sum);
            let mut tickets =
                sums.iter_mut().map(Vec::as_mut_slice).map(start).collect::<Result<Vec<_>>>()?;
            tickets.push(s.barrier(&world)?);
            // Only polls for this receive can advance the collectives that rank 0 waits for first.
            if me > 0 {
                let ticket = s.recv(Rank(0), SIGNAL, &mut nothing)?;
                return s.wait(ticket).map(drop);
            }
            tickets.into_iter().rev().try_for_each(|ticket| s.wait(ticket).map(drop))?;
            (1..4).try_for_each(|to| s.send(Rank(to), SIGNAL, b"").map(drop))
        })?;
        assert!((0..).zip(&sums).all(|(nth, sum)| sum.iter().all(|&it| it == 6 + 4 * nth)));
        Ok(())
    });
}

#[apply(everywhere)]
fn a_sparse_exchange_tells_each_rank_who_sent_to_it(job: Job) {
    on_every_size(job, |ep, group| {
        let (me, ranks) = (group.rank().index(), 0..group.size() as usize);
        for turn in 0..6 {
            let sent = |from: usize, to: usize| {
                let message =
                    move |nth| block(from, to + turn, nth * from * 4000).collect::<Vec<_>>();
                (0..(from + 2 * to + turn) % 4).take(2).map(message)
            };
            let outgoing: Vec<_> =
                ranks.clone().flat_map(|to| sent(me, to).map(move |it| (to, it))).collect();
            let messages = outgoing.iter().map(|(to, items)| (Rank(*to as u32), &items[..]));
            let mut received = vec![(Rank(9), vec![9])];
            match turn % 2 {
                0 => received = ep.sparse_exchange(group, messages)?,
                _ => ep.scope(|s| s.sparse_exchange(group, messages, &mut received).map(drop))?,
            }
            let expected = ranks
                .clone()
                .flat_map(|from| sent(from, me).map(move |it| (Rank(from as u32), it)));
            assert!(expected.eq(received));
        }
        Ok(())
    });
}

#[apply(everywhere)]
fn ranks_that_follow_different_algorithms_are_told_so_and_can_go_on(job: Job) {
    job.all(5, |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        let mut data = vec![1u8; if me == 2 { 2 << 20 } else { 8 }];
        assert_fails!(ep.allreduce(&world, &mut data, u8::max), Error::Invalid(_), "disagree");
        let outcome =
            if me == 4 { ep.barrier(&world) } else { ep.allreduce(&world, &mut [0u8], u8::max) };
        assert_fails!(outcome, Error::Invalid(_), "disagree");
        // Each takes the next for the root, so nobody sends anything.
        assert_fails!(
            ep.broadcast(&world, Rank((me + 1) % 5), &mut [0u8]),
            Error::Invalid(_),
            "disagree"
        );
        assert_eq!(ep.allgather(&world, &[me])?, [0, 1, 2, 3, 4]);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_rank_whose_arguments_do_not_fit_is_told_why_and_the_others_do_not_wait(job: Job) {
    job.all(3, |ep| {
        let (world, is_wrong) = (ep.world(), ep.rank() == Rank(1));
        let words = |own| if is_wrong { own } else { "disagree" };
        let output = &mut [0u32; 4][..3 + usize::from(is_wrong)];
        assert_fails!(
            ep.allgather_into(&world, &[1], output),
            Error::Invalid(_),
            words("has 4 items")
        );
        let counts = &[1; 3][usize::from(is_wrong)..];
        assert_fails!(
            ep.allgatherv(&world, &[1], output, counts),
            Error::Invalid(_),
            words("2 counts")
        );
        let counts = [if is_wrong { usize::MAX } else { 1 }, 1, 1];
        let outcome = ep.alltoallv(&world, &[1; 3], &[1; 3], output, &counts);
        assert_fails!(outcome, Error::Invalid(_), words("add up to"));
        let outcome = ep.sparse_exchange(&world, [(Rank(2 + u32::from(is_wrong)), &[1u8][..])]);
        assert_fails!(
            outcome,
            Error::Invalid(_) | Error::RankOutOfRange { .. },
            words("rank 3 is")
        );
        assert_eq!(ep.allgather(&world, &[ep.rank().0])?, [0, 1, 2]);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_rank_whose_scope_fails_leaves_its_collective_and_the_others_are_told(job: Job) {
    job.all(4, |ep| {
        let (world, mut data) = (ep.world(), vec![1u32; 100_000]);
        if ep.rank() == Rank(3) {
            let outcome = ep.scope(|s| {
                s.allreduce(&world, &mut data, op::sum).and(Err::<(), _>(Error::Cancelled))
            });
            assert_fails!(outcome, Error::Cancelled);
        } else {
            assert_fails!(
                ep.allreduce(&world, &mut data, op::sum),
                Error::Withdrawn { rank: Rank(3) }
            );
        }
        assert_eq!(ep.allgather(&world, &[ep.rank().0])?, [0, 1, 2, 3]);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn an_operation_that_panics_unwinds_its_caller_and_leaves_the_endpoint_whole(job: Job) {
    job.all(2, |ep| {
        let world = ep.world();
        for len in [1, 5000] {
            let call = || {
                ep.allreduce(&world, &mut vec![1u32; len], |_, _| {
                    std::panic::resume_unwind(Box::new(7))
                })
            };
            let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(call));
            assert!(panic.is_err_and(|it| it.is::<i32>()));
        }
        assert_eq!(ep.allgather(&world, &[ep.rank().0])?, [0, 1]);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn threads_reduce_in_groups_of_their_own_and_each_operation_stays_on_its_thread(job: Job) {
    job.all(3, |ep| {
        let mut shares = Vec::new();
        for _ in 0..3 {
            shares.push((ep.share()?, ep.duplicate(&ep.world())?));
        }
        let reduce = |(mut ep, group): (Endpoint, Group)| {
            let own = std::thread::current().id();
            for len in [1, 3000, 40_000].repeat(5) {
                let mut sum = vec![1u32; len];
                ep.allreduce(&group, &mut sum, |a, b| {
                    a + b + u32::from(std::thread::current().id() != own)
                })?;
                assert!(sum == vec![3; len]);
            }
            Ok(())
        };
        let threads: Vec<_> =
            shares.into_iter().map(|it| std::thread::spawn(move || reduce(it))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    });
}

/// More calls than there are schedules kept, in an order that meets both kept and forgotten ones.
#[test]
fn calls_that_come_again_in_any_order_get_their_own_schedules() {
    Job::new(Layout::Shm).all(3, |ep| {
        let (me, world) = (ep.rank().0, ep.world());
        let backwards = ep.split(&world, 0, u64::from(2 - me))?;
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (group, root) = ([&world, &backwards][rng.usize(..2)], Rank(rng.u32(..3)));
            let mut data = vec![me; rng.usize(1..3)];
            ep.broadcast(group, root, &mut data)?;
            assert!(data.iter().all(|&it| it == group.members()[root.index()].0));
            let (mut counts, mut all) = ([1; 3], [0; 4]);
            counts[root.index()] = 2;
            ep.allgatherv(group, &[me; 2][..counts[group.rank().index()]], &mut all, &counts)?;
            let blocks =
                group.members().iter().zip(counts).flat_map(|(it, count)| vec![it.0; count]);
            assert!(blocks.eq(all));
        }
        Ok(())
    });
}

#[test]
fn between_two_nodes_only_one_rank_of_each_talks() {
    Job::new(Layout::Mixed).all(7, |ep| {
        let world = ep.world();
        for len in [1, 100_000] {
            ep.barrier(&world)?;
            ep.broadcast(&world, Rank(0), &mut vec![0u32; len])?;
            ep.allreduce(&world, &mut vec![0u32; len], op::sum)?;
            ep.allgather(&world, &vec![0u32; len])?;
        }
        assert_eq!(ep.snapshot()?.fabric.sent > 0, ep.node()?.rank() == Rank(0));
        Ok(())
    });
}
