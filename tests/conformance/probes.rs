//! Looking at a message before receiving it.

use crate::prelude::*;

#[apply(everywhere)]
fn a_loop_of_probes_finds_a_huge_message_and_a_claim_hides_it(job: Job) {
    const HUGE: usize = 48 * MIB;
    job.pair(
        |ep, to| {
            post(ep, to, DATA, payload(1, HUGE));
            hear(ep, to)?;
            ep.send(to, DATA, &payload(2, 8))
        },
        |ep, from| {
            let status = loop {
                if let Some(status) = ep.try_probe(Source::Any, Tags::ANY)? {
                    break status;
                }
            };
            assert_eq!(status, Status { source: from, tag: DATA, len: HUGE });
            let claim = ep.try_claim(Source::Any, Tags::ANY)?.unwrap();
            assert_eq!(claim.status(), status);
            assert_eq!(ep.try_probe(Source::Any, Tags::ANY)?, None);
            assert!(ep.try_claim(from, DATA)?.is_none());

            signal(ep, from)?;
            expect(ep, from, DATA, 2, 8)?;
            let (bytes, received) = ep.recv_vec(&claim, Tags::ANY)?;
            assert_eq!(received, status);
            assert_payload(&bytes, 1, HUGE);
            assert_fails!(ep.recv_vec::<u8>(&claim, DATA), Error::Invalid(_), "already received");
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn claimed_messages_are_received_in_any_order_without_blocking(job: Job) {
    job.pair(
        |ep, to| {
            LENGTHS.into_iter().for_each(|len| post(ep, to, DATA, payload(len, len)));
            Ok(())
        },
        |ep, from| {
            let claims: Vec<_> =
                LENGTHS.iter().map(|_| ep.claim(from, DATA)).collect::<Result<_>>()?;
            assert!(claims.iter().map(|claim| claim.status().len).eq(LENGTHS));
            let mut receives: Vec<_> =
                claims.iter().rev().map(|claim| ep.start_recv_vec::<u8>(claim, DATA)).collect();
            ep.wait_all(&mut receives, None)?;
            for (receive, len) in receives.iter().rev().zip(LENGTHS) {
                assert_payload(receive.buffer().unwrap(), len, len);
            }
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_peek_copies_the_start_and_leaves_the_message_queued(job: Job) {
    let peek_at_each = |ep: &mut Endpoint, from| {
        for len in LENGTHS {
            for room in [0, 16, 100_000] {
                let mut start = vec![0u8; room];
                let status = ep.peek(from, DATA, &mut start)?;
                assert_eq!(status, Status { source: from, tag: DATA, len });
                assert_payload(&start[..room.min(len)], len, room.min(len));
            }
            expect(ep, from, DATA, len, len)?;
        }
        Ok(())
    };
    job.pair(
        |ep, to| {
            let me = ep.rank();
            LENGTHS.into_iter().for_each(|len| post(ep, me, DATA, payload(len, len)));
            peek_at_each(ep, me)?;
            LENGTHS.into_iter().try_for_each(|len| ep.send(to, DATA, &payload(len, len)))
        },
        peek_at_each,
    );
}

/// The message is longer than the sender's first credit, so the budget fetches it.
#[test]
fn a_peek_sees_a_message_that_the_budget_is_fetching() {
    const LEN: usize = 40 * KIB;
    Job::new(Layout::Shm).set("NEARWIRE_UNEXPECTED_BUDGET", (200 * KIB).to_string()).pair(
        |ep, to| {
            let mut request = ep.start_send(to, DATA, payload(0, LEN));
            cue::take("it is requested");
            (0..50).try_for_each(|_| ep.progress().map(drop))?;
            cue::give("it is streamed");
            while !cue::is_given("peeking") {}
            std::thread::sleep(Duration::from_millis(2));
            ep.wait(&mut request).map(drop)
        },
        |ep, from| {
            ep.probe(from, DATA)?;
            cue::give("it is requested");
            cue::take("it is streamed");
            cue::give("peeking");
            ep.peek(from, DATA, &mut [0u8; 8])?;
            expect(ep, from, DATA, 0, LEN)
        },
    );
}

/// The messages are there when the probe is made, and no other call has been since the drop.
#[apply(on_each_transport)]
fn a_probe_after_a_dropped_receive_finds_the_first_message(job: Job) {
    job.pair(
        |ep, to| {
            hear(ep, to)?;
            signal(ep, to)?;
            cue::poll_until(ep, "the receive is dropped")?;
            (0..2).try_for_each(|nth| ep.send(to, DATA, &payload(nth, 8)))?;
            cue::give("both are sent");
            Ok(())
        },
        |ep, from| {
            signal(ep, from).and_then(|()| hear(ep, from))?;
            drop(ep.start_recv(from, DATA, vec![0u8; 8]));
            cue::give("the receive is dropped");
            cue::take("both are sent");
            ep.probe(from, DATA)?;
            (0..2).try_for_each(|nth| expect(ep, from, DATA, nth, 8))
        },
    );
}
