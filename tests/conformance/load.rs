//! Floods: memory stays bounded, and nobody starves.

use crate::prelude::*;

/// The default of `NEARWIRE_UNEXPECTED_BUDGET`.
const BUDGET: usize = 64 * MIB;
/// What docs/guarantees.md allows for each unexpected message.
const ENVELOPE: usize = 256;
/// For what else a rank may allocate meanwhile, in libfabric too.
const SLACK: usize = 8 * MIB;
const PIECE: usize = 64 * KIB;

/// Polls until nothing has come for a while.
fn drain(ep: &mut Endpoint) -> Result<()> {
    let mut never = ep.start_recv_vec::<u8>(ep.rank(), OTHER);
    let mut seen = None;
    while seen.replace(ep.snapshot()?.unexpected_count) != Some(ep.snapshot()?.unexpected_count) {
        ep.wait_timeout(&mut never, 3 * MOMENT)?;
    }
    Ok(())
}

#[track_caller]
fn assert_grew_by_at_most(before: usize, now: usize, limit: usize) {
    assert!(now <= before + limit, "memory grew by {} bytes, over {limit}", now - before);
}

#[apply(everywhere)]
fn a_blocking_sender_far_ahead_is_slowed_and_loses_nothing(job: Job) {
    const COUNT: usize = 3 * BUDGET / PIECE;
    job.pair(
        |ep, to| (0..COUNT).try_for_each(|nth| ep.send(to, DATA, &payload(nth, PIECE))),
        |ep, from| {
            let before = usage::private_memory();
            for nth in 0..COUNT {
                if nth % (COUNT / 2) == 0 {
                    ep.probe(from, DATA)?;
                    drain(ep)?;
                    assert_grew_by_at_most(before, usage::private_memory(), BUDGET + SLACK);
                }
                expect(ep, from, DATA, nth, PIECE)?;
            }
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn the_wanted_message_gets_past_ten_budgets_of_unwanted_ones(job: Job) {
    const COUNT: usize = 10 * BUDGET / PIECE;
    job.pair(
        |ep, to| {
            let pieces: Vec<_> = (0..7).map(|nth| payload(nth, PIECE)).collect();
            ep.scope(|s| {
                (0..COUNT).try_for_each(|nth| s.send(to, DATA, &pieces[nth % 7]).map(drop))?;
                s.send(to, SIGNAL, b"").map(drop)
            })
        },
        |ep, from| {
            let before = usage::private_memory();
            hear(ep, from)?;
            assert_eq!(ep.snapshot()?.unexpected_count, COUNT);
            let limit = BUDGET + COUNT * ENVELOPE + SLACK;
            assert_grew_by_at_most(before, usage::private_memory(), limit);
            (0..COUNT).try_for_each(|nth| expect(ep, from, DATA, nth % 7, PIECE))
        },
    );
}

#[apply(everywhere)]
fn tiny_unexpected_messages_take_little_memory(job: Job) {
    const COUNT: usize = 30_000;
    job.pair(
        |ep, to| {
            (0..COUNT).for_each(|nth| post(ep, to, DATA, payload(nth, nth % 32)));
            signal(ep, to)
        },
        |ep, from| {
            let before = usage::heap();
            hear(ep, from)?;
            assert_grew_by_at_most(before, usage::heap(), COUNT * ENVELOPE);
            let mut receives: Vec<_> = (0..COUNT).map(|_| ep.start_recv_vec(from, DATA)).collect();
            ep.wait_all(&mut receives, None)?;
            for (nth, receive) in receives.iter().enumerate() {
                assert_payload(receive.buffer().unwrap(), nth, nth % 32);
            }
            Ok(())
        },
    );
}

#[apply(on_each_transport)]
fn one_rank_s_flood_leaves_another_its_allowance(job: Job) {
    job.all(3, |ep| match ep.rank() {
        Rank(0) => {
            hear(ep, Rank(1))?;
            assert_eq!(ep.snapshot()?.full_here, [Rank(1)]);
            signal(ep, Rank(2))?;
            hear(ep, Rank(2))?;
            expect(ep, Rank(2), DATA, 0, PIECE)?;
            (0..BUDGET / PIECE).try_for_each(|_| ep.recv_vec::<u8>(Rank(1), DATA).map(drop))
        }
        Rank(1) => {
            (0..BUDGET / PIECE).for_each(|_| post(ep, Rank(0), DATA, vec![0; PIECE]));
            signal(ep, Rank(0))
        }
        _ => {
            hear(ep, Rank(0))?;
            ep.send(Rank(0), DATA, &payload(0, PIECE))?;
            signal(ep, Rank(0))
        }
    });
}

/// Floods rank 0 until it says to stop, and ends with an empty message.
fn flood(ep: &mut Endpoint) -> Result<()> {
    while ep.try_probe(Rank(0), SIGNAL)?.is_none() {
        (0..100).try_for_each(|_| ep.send(Rank(0), DATA, &1u64))?;
    }
    hear(ep, Rank(0))?;
    ep.send(Rank(0), DATA, b"")
}

fn end_flood(ep: &mut Endpoint, flooder: Rank) -> Result<()> {
    post(ep, flooder, SIGNAL, Vec::new());
    while ep.recv(flooder, DATA, &mut 0u64)?.len > 0 {}
    Ok(())
}

/// The flood ends only once the last rank, which in a mixed job is remote, has been served.
#[apply(everywhere)]
fn floods_do_not_starve_a_rank_s_conversation_with_another(job: Job) {
    job.all(5, |ep| match ep.rank() {
        Rank(0) => {
            let mut asked = ep.start_recv_vec::<u8>(Rank(4), DATA);
            for round in 0..10 {
                post(ep, Rank(4), SIGNAL, Vec::new());
                while ep.test(&mut asked)?.is_none() {
                    ep.recv(Rank(1), DATA, &mut 0u64)?;
                    ep.recv(Rank(2), DATA, &mut 0u64)?;
                }
                assert_payload(asked.buffer().unwrap(), round, 100_000);
                asked = ep.start_recv_vec(Rank(4), DATA);
            }
            end_flood(ep, Rank(1)).and(end_flood(ep, Rank(2)))
        }
        Rank(1 | 2) => flood(ep),
        Rank(3) => Ok(()),
        _ => (0..10).try_for_each(|round| {
            hear(ep, Rank(0))?;
            ep.send(Rank(0), DATA, &payload(round, 100_000))
        }),
    });
}

/// The floods end only once every rank has been heard many times.
#[apply(everywhere)]
fn a_wildcard_that_all_ranks_flood_hears_each(job: Job) {
    job.all(5, |ep| {
        if ep.rank() != Rank(0) {
            return flood(ep);
        }
        let mut heard = [0; 4];
        while heard.iter().any(|&count| count < 500) {
            heard[ep.recv(Source::Any, DATA, &mut 0u64)?.source.index() - 1] += 1;
        }
        others(ep).try_for_each(|flooder| end_flood(ep, flooder))
    });
}

#[apply(everywhere)]
fn two_ranks_that_wait_only_for_their_own_large_sends_both_finish(job: Job) {
    let both = |ep: &mut Endpoint, peer| {
        let mut receive = ep.start_recv(peer, DATA, vec![0u8; 32 * MIB]);
        ep.send(peer, DATA, &payload(0, 32 * MIB))?;
        ep.wait(&mut receive)?;
        assert_payload(receive.buffer().unwrap(), 0, 32 * MIB);
        Ok(())
    };
    job.pair(both, both);
}
