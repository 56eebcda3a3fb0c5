//! No wait, probe, cancel or match costs more for entries that do not concern it.
//!
//! Each test makes as many calls as there are such entries. If a call walked them, that would be
//! billions of steps, and the rank would be killed for its use of CPU time.

use crate::prelude::*;

const MANY: u64 = 60_000;

/// No rank needs more than two seconds, in a debug build.
fn job() -> Job {
    Job::new(Layout::Shm).under(&["prlimit", "--cpu=10"])
}

fn alone(body: impl FnOnce(&mut Endpoint) -> Result<()>) {
    job().all(1, body);
}

/// A pattern of each shape for the `nth` of many messages, whose tags are `nth << 8`.
fn shapes(nth: u64) -> [(Source<'static>, Tags); 4] {
    let (exact, masked) = (Tag(nth << 8).into(), Tags::masked(Tag(nth << 8), !0xf0));
    [(Rank(0).into(), exact), (Source::Any, exact), (Rank(0).into(), masked), (Source::Any, masked)]
}

#[test]
fn probes_of_any_shape_do_not_walk_other_messages() {
    alone(|ep| {
        let group = ep.duplicate(&ep.world())?;
        for nth in 0..MANY {
            ep.send(Rank(0), DATA, &nth)?;
            for (source, tags) in shapes(1).into_iter().chain([(group.any(), Tags::ANY)]) {
                assert_eq!(ep.try_probe(source, tags)?, None);
            }
        }
        Ok(())
    });
}

#[test]
fn a_probe_that_waits_does_not_walk_the_messages_that_come_meanwhile() {
    job().pair(
        |ep, to| {
            (0..5 * MANY).try_for_each(|nth| ep.send(to, DATA, &nth)).and_then(|()| signal(ep, to))
        },
        |ep, from| {
            assert_eq!(ep.probe(Source::Any, Tags::masked(SIGNAL, 0xff))?.tag, SIGNAL);
            hear(ep, from)
        },
    );
}

#[test]
fn a_message_does_not_walk_the_wildcards_that_it_does_not_match() {
    alone(|ep| {
        let start = |nth| {
            let (source, tags) = shapes(nth)[nth as usize % 4];
            ep.start_recv(source, tags, vec![0u64])
        };
        let mut receives: Vec<_> = (0..MANY).map(start).collect();
        (0..MANY).rev().try_for_each(|nth| ep.send(Rank(0), Tag(nth << 8), &nth))?;
        ep.wait_all(&mut receives, None)?;
        assert!(receives.iter().map(|it| it.buffer().unwrap()[0]).eq(0..MANY));
        Ok(())
    });
}

#[test]
fn cancels_do_not_walk_other_operations() {
    job().pair(
        |ep, to| {
            let me = ep.rank();
            let _receives: Vec<_> =
                (0..MANY).map(|tag| ep.start_recv_vec::<u8>(me, Tag(MANY + tag))).collect();
            let looped: Vec<_> = (0..MANY).map(|_| ep.start_ssend(me, DATA, vec![0u8])).collect();
            looped.iter().rev().for_each(|send| assert_eq!(ep.cancel(send), Ok(true)));
            (0..MANY).for_each(|tag| assert_eq!(ep.cancel_receives(me, Tag(MANY + tag)), Ok(1)));

            cue::take("the receiver has stopped polling");
            (0..2000).for_each(|_| post(ep, to, DATA, vec![0; 1000]));
            let queued: Vec<_> =
                (0..2 * MANY).map(|_| ep.start_send(to, DATA, vec![0u8])).collect();
            queued.iter().for_each(|send| assert_eq!(ep.cancel(send), Ok(true)));
            cue::give("all are cancelled");
            signal(ep, to)
        },
        |ep, from| {
            cue::give("the receiver has stopped polling");
            cue::take("all are cancelled");
            hear(ep, from)?;
            assert_eq!(ep.snapshot()?.unexpected_count, 2000);
            Ok(())
        },
    );
}

#[test]
fn a_wait_for_any_does_not_walk_its_requests_when_others_finish() {
    job().pair(
        |ep, to| {
            hear(ep, to)?;
            (0..MANY)
                .try_for_each(|_| ep.ssend(to, DATA, b""))
                .and_then(|()| ep.send(to, OTHER, b""))
        },
        |ep, from| {
            let _others: Vec<_> = (0..MANY).map(|_| ep.start_recv(from, DATA, vec![0u8])).collect();
            let awaited: Vec<_> =
                (0..MANY).map(|_| ep.start_recv(from, OTHER, vec![0u8])).collect();
            signal(ep, from)?;
            assert_eq!(ep.wait_any(&awaited, None)?, Some(0));
            Ok(())
        },
    );
}

#[test]
fn flushes_and_cancels_by_source_do_not_walk_the_receives_of_other_groups() {
    alone(|ep| {
        let group = ep.duplicate(&ep.world())?;
        let _others: Vec<_> =
            (0..MANY).map(|tag| ep.start_recv(group.at(Rank(0)), Tag(tag), vec![0u8])).collect();
        for nth in 0..MANY {
            let (source, tags) = shapes(nth)[nth as usize % 4];
            let _own = ep.start_recv(source, tags, vec![0u8]);
            let is_covered = nth.is_multiple_of(2);
            assert_eq!(ep.cancel_receives(Rank(0), Tags::ANY), Ok(is_covered.into()));
            assert_eq!(ep.cancel_receives(Source::Any, Tags::ANY), Ok((!is_covered).into()));
            ep.flush()?;
        }
        Ok(())
    });
}

#[test]
fn a_loop_that_cancels_and_drops_matched_receives_moves_each_message_once() {
    alone(|ep| {
        let receives: Vec<_> =
            (0..MANY).map(|_| ep.start_recv(Rank(0), DATA, vec![0u64])).collect();
        (0..MANY).try_for_each(|nth| ep.send(Rank(0), DATA, &nth))?;
        for receive in receives {
            assert!(!ep.cancel(&receive)?);
        }
        (0..MANY)
            .try_for_each(|nth| ep.recv_vec::<u64>(Rank(0), DATA).map(|it| assert_eq!(it.0, [nth])))
    });
}

#[test]
fn a_withdrawn_send_does_not_walk_those_that_were_withdrawn_before() {
    job().pair(
        |ep, to| {
            let mut other = ep.share()?;
            let failed = ep.scope(|scope| {
                (0..MANY).try_for_each(|_| scope.ssend(to, DATA, &1u8).map(drop))?;
                signal(&mut other, to)?;
                Err::<(), _>(Error::Cancelled)
            });
            assert_eq!(failed, Err(Error::Cancelled));
            signal(ep, to)
        },
        |ep, from| {
            (0..2).try_for_each(|_| hear(ep, from))?;
            assert_fails!(ep.recv(from, DATA, &mut 0u8), Error::Withdrawn { .. });
            Ok(())
        },
    );
}

#[test]
fn a_scope_that_fails_ends_each_collective_without_walking_the_others() {
    job().pair(
        |ep, to| {
            let group = ep.duplicate(&ep.world())?;
            let failed = ep.scope(|scope| {
                (0..MANY).try_for_each(|_| scope.barrier(&group).map(drop))?;
                Err::<(), _>(Error::Cancelled)
            });
            assert_eq!(failed, Err(Error::Cancelled));
            signal(ep, to)
        },
        |ep, from| ep.duplicate(&ep.world()).and_then(|_group| hear(ep, from)),
    );
}

/// Collectives that have waited for a while ask their peers whether they are still to come.
#[test]
fn a_question_about_a_collective_does_not_walk_the_others() {
    job().all(3, |ep| {
        let world = ep.world();
        if ep.rank() == Rank(2) {
            std::thread::sleep(Duration::from_secs(2));
        }
        ep.scope(|scope| (0..MANY / 3).try_for_each(|_| scope.barrier(&world).map(drop)))
    });
}

#[test]
fn a_revocation_does_not_walk_the_groups_once_for_each_earlier_one() {
    alone(|ep| {
        let world = ep.world();
        let groups = (0..1000).map(|_| ep.duplicate(&world)).collect::<Result<Vec<_>>>()?;
        groups.iter().try_for_each(|group| ep.revoke(group))?;
        assert!(groups.iter().all(|group| ep.barrier(group).is_err()));
        Ok(())
    });
}

#[test]
fn a_new_group_does_not_walk_the_others_while_an_unrelated_one_is_revoked() {
    alone(|ep| {
        let (world, revoked) = (ep.world(), ep.duplicate(&ep.world())?);
        ep.revoke(&revoked)?;
        let groups = (0..MANY).map(|_| ep.duplicate(&world)).collect::<Result<Vec<_>>>()?;
        assert!(ep.barrier(&revoked).is_err());
        groups.iter().try_for_each(|group| ep.barrier(group))
    });
}

#[test]
fn many_collectives_may_wait_for_a_late_member() {
    job().all(2, |ep| {
        let (world, mut sums) = (ep.world(), vec![[1u64]; MANY as usize]);
        if ep.rank() == Rank(0) {
            std::thread::sleep(30 * MOMENT);
        }
        let add = nearwire::op::sum;
        ep.scope(|s| sums.iter_mut().try_for_each(|it| s.allreduce(&world, it, add).map(drop)))?;
        assert!(sums.iter().all(|sum| *sum == [2]));
        Ok(())
    });
}

#[test]
fn a_sparse_exchange_of_far_more_than_the_budget_takes_each_message_as_it_comes() {
    job().set("NEARWIRE_UNEXPECTED_BUDGET", "8MiB").all(9, |ep| {
        let (world, items) = (ep.world(), (0..MANY * 3).map(|nth| [nth]).collect::<Vec<_>>());
        let messages = items.iter().map(|it| (Rank(it[0] as u32 % 9), it));
        let (got, me) = (ep.sparse_exchange::<u64, _>(&world, messages)?, ep.rank().0);
        let from_each = || (0..MANY * 3).filter(|nth| nth % 9 == u64::from(me));
        let expected = (0..9).flat_map(|from| from_each().map(move |it| (Rank(from), vec![it])));
        assert!(got.into_iter().eq(expected));
        Ok(())
    });
}

#[test]
fn a_revocation_or_a_shrink_does_not_walk_other_groups() {
    alone(|ep| {
        let world = ep.world();
        let groups: Vec<_> = (0..MANY / 6).map(|_| ep.duplicate(&world)).collect::<Result<_>>()?;
        groups.iter().try_for_each(|group| ep.revoke(group))?;
        for group in &groups {
            assert!(matches!(ep.barrier(group), Err(Error::Revoked { .. })));
            ep.shrink(group)?;
            ep.barrier(group)?;
        }
        Ok(())
    });
}
