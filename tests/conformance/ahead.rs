//! Long messages between ranks that have exchanged some before. On an adapter that holds unexpected
//! messages, their payloads are then sent ahead of the match.

use nearwire::Scatter;

use crate::prelude::*;
use crate::scopes::{Exit, leave_early};

/// Long on every provider, and one message on each.
const LEN: usize = 300 * KIB;

/// Gives the provider time to connect the endpoints for payloads.
fn warm_up(ep: &mut Endpoint, peer: Rank) -> Result<()> {
    (0..10).try_for_each(|nth| {
        post(ep, peer, OTHER, payload(nth, LEN));
        expect(ep, peer, OTHER, nth, LEN)?;
        ep.flush()?;
        std::thread::sleep(MOMENT);
        Ok(())
    })
}

fn warmed_pair(
    job: Job,
    sender: impl FnOnce(&mut Endpoint, Rank) -> Result<()>,
    mut receiver: impl FnMut(&mut Endpoint, Rank) -> Result<()>,
) {
    job.pair(
        |ep, to| warm_up(ep, to).and_then(|()| sender(ep, to)),
        |ep, from| warm_up(ep, from).and_then(|()| receiver(ep, from)),
    );
}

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
    cue::give("it is withdrawn");
    std::hint::black_box(data)
}

/// It may still arrive as it was sent, if the provider had taken all of it.
fn expect_withdrawn(ep: &mut Endpoint, from: Rank) {
    if let failed @ Err(_) = expect(ep, from, DATA, 0, LEN) {
        assert_fails!(failed, Error::Withdrawn { .. });
    }
}

#[apply(on_each_transport)]
fn many_are_received_in_reverse_and_each_tag_in_order(job: Job) {
    let tag = |nth: usize| Tag(100 + nth as u64 / 2);
    warmed_pair(
        job,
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
    warmed_pair(
        job,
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
    warmed_pair(
        job,
        |ep, to| {
            let _kept = withdraw(ep, to, 0);
            ep.send(to, DATA, &payload(1, LEN))
        },
        |ep, from| {
            ep.probe(from, DATA)?;
            cue::give("it has arrived");
            cue::poll_until(ep, "it is withdrawn")?;
            expect_withdrawn(ep, from);
            expect(ep, from, DATA, 1, LEN)
        },
    );
}

/// The receiver matches it before hearing of that, behind a backlog of other messages.
#[apply(on_each_transport)]
fn one_is_withdrawn_from_a_busy_rank_and_another_still_arrives(job: Job) {
    warmed_pair(
        job,
        |ep, to| {
            post(ep, to, OTHER, payload(2, LEN));
            let _kept = withdraw(ep, to, 100);
            ep.send(to, DATA, &payload(1, LEN)).and_then(|()| ep.flush())
        },
        |ep, from| {
            ep.probe(from, DATA)?;
            // Meanwhile the provider hears of the payload too.
            let mut never = ep.start_recv_vec::<u8>(ep.rank(), OTHER);
            assert_eq!(ep.wait_timeout(&mut never, 10 * MOMENT)?, None);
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
        warm_up(&mut ep, peer)?;
        (0..3).for_each(|nth| post(&mut ep, peer, DATA, payload(nth, LEN)));
        if ep.rank() == Rank(1) {
            ep.probe(peer, DATA)?;
            (0..2).try_for_each(|nth| expect(&mut ep, peer, DATA, nth, LEN))?;
        }
        assert!(matches!(ep.close(), Ok(()) | Err(Error::Undelivered { .. })));
        Ok(())
    });
}
