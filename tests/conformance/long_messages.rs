//! Long messages, whose heads come before their match over TCP, and whose payloads a provider places.

use nearwire::Scatter;

use crate::prelude::*;
use crate::scopes::{Exit, leave_early};

/// Long on every provider.
const LEN: usize = 300 * KIB;

/// Starts a send, and once that has arrived some short ones. Then withdraws it, and returns its
/// buffer overwritten.
fn withdraw(ep: &mut Endpoint, to: Rank, short_ones: usize) -> Vec<u8> {
    let mut data = payload(0, LEN);
    leave_early(ep, Exit::Panic, |s| {
        s.send(to, DATA, &data)?;
        while !cue::is_given("it has arrived") {
            s.progress()?;
        }
        (0..short_ones).try_for_each(|_| s.send(to, SIGNAL, b"").map(drop))
    });
    data.fill(0);
    std::hint::black_box(data)
}

/// It may still arrive as it was sent, if its head was all of it.
fn expect_withdrawn(ep: &mut Endpoint, from: Rank) {
    if let failed @ Err(_) = expect(ep, from, DATA, 0, LEN) {
        assert_fails!(failed, Error::Withdrawn { .. });
    }
}

#[apply(on_each_transport)]
fn many_are_received_in_reverse_and_each_tag_in_order(job: Job) {
    let tag = |nth: usize| Tag(100 + nth as u64 / 2);
    job.pair(
        |ep, to| {
            (0..80).for_each(|nth| post(ep, to, tag(nth), payload(nth, LEN)));
            signal(ep, to).and_then(|()| ep.flush())
        },
        |ep, from| {
            hear(ep, from)?;
            let mut order = (0..40).rev().flat_map(|pair| [2 * pair, 2 * pair + 1]);
            order.try_for_each(|nth| expect(ep, from, tag(nth), nth, LEN))
        },
    );
}

#[apply(on_each_transport)]
fn they_are_truncated_scattered_and_peeked_at(job: Job) {
    job.pair(
        |ep, to| (0..5).try_for_each(|nth| ep.send(to, DATA, &payload(nth, LEN))),
        |ep, from| {
            for (nth, room) in [0, 100, LEN - 1].into_iter().enumerate() {
                let mut buffer = vec![7u8; LEN];
                assert_fails!(ep.recv(from, DATA, &mut buffer[..room]), Error::Truncated { .. });
                assert_payload(&buffer[..room], nth, room);
                assert!(buffer[room..].iter().all(|&byte| byte == 7));
            }
            let (mut head, mut tail) = (vec![0u8; 1000], vec![0u8; LEN - 1000]);
            ep.recv(from, DATA, &mut Scatter::new().and(&mut head).and(&mut tail))?;
            assert_payload(&[head.as_slice(), &tail].concat(), 3, LEN);
            ep.peek(from, DATA, &mut head)?;
            assert_payload(&head, 4, 1000);
            expect(ep, from, DATA, 4, LEN)
        },
    );
}

#[apply(on_each_transport)]
fn one_is_withdrawn_from_a_rank_that_polls(job: Job) {
    job.pair(
        |ep, to| {
            let _kept = withdraw(ep, to, 0);
            signal(ep, to)?;
            ep.send(to, DATA, &payload(1, LEN))
        },
        |ep, from| {
            ep.probe(from, DATA)?;
            cue::give("it has arrived");
            hear(ep, from)?;
            assert_fails!(ep.recv_vec::<u8>(from, DATA), Error::Withdrawn { .. });
            expect(ep, from, DATA, 1, LEN)
        },
    );
}

/// The receiver matches it before hearing of that, behind a backlog of other messages.
#[apply(on_each_transport)]
fn one_is_withdrawn_from_a_busy_rank_and_another_still_arrives(job: Job) {
    job.pair(
        |ep, to| {
            post(ep, to, OTHER, payload(2, LEN));
            let _kept = withdraw(ep, to, 100);
            cue::give("it is withdrawn");
            ep.send(to, DATA, &payload(1, LEN)).and_then(|()| ep.flush())
        },
        |ep, from| {
            ep.probe(from, DATA)?;
            cue::give("it has arrived");
            cue::take("it is withdrawn");
            expect_withdrawn(ep, from);
            expect(ep, from, DATA, 1, LEN)?;
            expect(ep, from, OTHER, 2, LEN)
        },
    );
}

#[apply(on_each_transport)]
fn a_close_delivers_them_and_ranks_that_receive_none_still_end(job: Job) {
    job.run(2, &[], |mut ep| {
        let peer = Rank(1 - ep.rank().0);
        ep.barrier(&ep.world())?;
        (0..3).for_each(|nth| post(&mut ep, peer, DATA, payload(nth, LEN)));
        if ep.rank() == Rank(1) {
            ep.probe(peer, DATA)?;
            (0..2).try_for_each(|nth| expect(&mut ep, peer, DATA, nth, LEN))?;
        }
        assert!(matches!(ep.close(), Ok(()) | Err(Error::Undelivered { .. })));
        Ok(())
    });
}

#[apply(on_each_transport)]
fn their_sends_wait_for_the_match_and_their_heads_give_the_budget_back(job: Job) {
    const SHORTEST: usize = 64 * KIB + 1;
    job.pair(
        |ep, to| {
            for nth in 0..300 {
                let mut send = ep.start_send(to, DATA, payload(nth, SHORTEST));
                hear(ep, to)?;
                assert_eq!(ep.test(&mut send)?, None);
                signal(ep, to).and_then(|()| ep.wait(&mut send))?;
            }
            Ok(())
        },
        |ep, from| {
            for nth in 0..300 {
                ep.probe(from, DATA)?;
                signal(ep, from).and_then(|()| hear(ep, from))?;
                assert!(ep.snapshot()?.unexpected_bytes <= 2 * SHORTEST as u64);
                expect(ep, from, DATA, nth, SHORTEST)?;
            }
            Ok(())
        },
    );
}
