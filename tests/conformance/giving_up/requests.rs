//! Requests that are given up before, during and after their transfer.

use std::sync::mpsc::channel;

use super::*;

#[apply(everywhere)]
fn a_receive_that_is_given_up_before_its_message_comes_takes_none(job: Job) {
    for_each(
        job,
        &pairings(),
        |ep, to, (message, _)| hear(ep, to).and_then(|()| post_all(ep, to, message, &[DATA; 2])),
        |ep, from, (message, way)| {
            let unwanted = way.start(ep, from, DATA, message.len())?;
            signal(ep, from)?;
            unwanted.give_up(ep)?;
            ep.probe(from, DATA)?;
            (0..2).try_for_each(|seed| expect(ep, from, DATA, seed, message.len()))?;
            hear(ep, from)
        },
    );
}

#[apply(everywhere)]
fn a_receive_that_timed_out_and_finished_unseen_leaves_its_message_first_in_line(job: Job) {
    for_each(
        job,
        &pairings(),
        |ep, to, (message, _)| hear(ep, to).and_then(|()| post_all(ep, to, message, &[DATA; 2])),
        |ep, from, (message, way)| {
            let unwanted = way.start(ep, from, DATA, message.len())?;
            assert_eq!(ep.wait_any(&[&unwanted], Some(Duration::from_micros(100)))?, None);
            signal(ep, from)?;
            hear(ep, from)?;
            let_finish(ep, &unwanted)?;
            assert_eq!(ep.cancel(&unwanted), Ok(false));
            unwanted.give_up(ep)?;
            (0..2).try_for_each(|seed| expect(ep, from, DATA, seed, message.len()))
        },
    );
}

#[apply(everywhere)]
fn a_message_returns_to_its_place_between_older_and_younger_ones(job: Job) {
    const TAGS: [Tag; 3] = [DATA, OTHER, DATA];
    for_each(
        job,
        &pairings(),
        |ep, to, (message, _)| post_all(ep, to, message, &TAGS),
        |ep, from, (message, way)| {
            hear(ep, from)?;
            way.start(ep, from, OTHER, message.len())?.give_up(ep)?;
            for (seed, tag) in TAGS.into_iter().enumerate() {
                let (bytes, status) = ep.recv_vec(from, either_tag())?;
                assert_eq!(status.tag, tag, "the tag of message {seed}");
                assert_payload(&bytes, seed, message.len());
            }
            Ok(())
        },
    );
}

#[apply(on_each_transport)]
fn a_message_returns_to_its_place_among_those_of_other_sources(job: Job) {
    for_each(
        job,
        &pairings(),
        |ep, to, (message, _)| hear(ep, to).and_then(|()| post_all(ep, to, message, &[DATA])),
        |ep, from, (message, way)| {
            let me = ep.rank();
            ep.send(me, DATA, b"older")?;
            signal(ep, from)?;
            hear(ep, from)?;
            ep.send(me, DATA, b"younger")?;
            way.start(ep, from, DATA, message.len())?.give_up(ep)?;
            let expected = [b"older".to_vec(), payload(0, message.len()), b"younger".to_vec()];
            for (nth, bytes) in expected.into_iter().enumerate() {
                assert!(ep.recv_vec::<u8>(Source::Any, DATA)?.0 == bytes, "message {nth} differs");
            }
            Ok(())
        },
    );
}

/// The sender polls for some turns and then stops, so the transfers stand still wherever they are.
/// The messages fill a ring, which leaves one of them half sent.
#[apply(everywhere)]
fn receives_are_given_up_in_mid_transfer_without_their_senders_help(job: Job) {
    let stages = [(60 * KIB, 20, 1), (LARGE, 1, 0), (LARGE, 1, 2)];
    let cases: Vec<_> = stages.into_iter().flat_map(|it| WAYS.map(|way| (it, way))).collect();
    for_each(
        job,
        &cases,
        |ep, to, ((len, count, turns), _)| {
            hear(ep, to)?;
            cue::poll_until(ep, "the receiver has stopped")?;
            (0..count).for_each(|seed| post(ep, to, DATA, payload(seed, len)));
            for _ in 0..turns {
                cue::give("the receiver's turn");
                cue::take("the sender's turn");
                ep.progress()?;
            }
            cue::give("the receiver's turn");
            cue::take("the receives are given up");
            Ok(())
        },
        |ep, from, ((len, count, turns), way)| {
            let unwanted: Vec<_> =
                (0..count).map(|_| way.start(ep, from, DATA, len)).collect::<Result<_>>()?;
            signal(ep, from)?;
            cue::give("the receiver has stopped");
            for turn in 0..=turns {
                cue::take("the receiver's turn");
                (0..4).try_for_each(|_| ep.progress().map(drop))?;
                if turn < turns {
                    cue::give("the sender's turn");
                }
            }
            unwanted.into_iter().rev().try_for_each(|it| it.give_up(ep))?;
            cue::give("the receives are given up");
            (0..count).try_for_each(|seed| expect(ep, from, DATA, seed, len))
        },
    );
}

#[apply(everywhere)]
fn a_long_message_survives_receives_that_are_given_up_again_and_again(job: Job) {
    for_each(
        job,
        &WAYS,
        |ep, to, _| post_all(ep, to, Message::Standard(LARGE), &[DATA; 2]),
        |ep, from, way| {
            hear(ep, from)?;
            for polls in [0, 1, 2, 4, 8, 16, 64, 256] {
                let unwanted = way.start(ep, from, DATA, LARGE)?;
                (0..polls).try_for_each(|_| ep.progress().map(drop))?;
                unwanted.give_up(ep)?;
            }
            (0..2).try_for_each(|seed| expect(ep, from, DATA, seed, LARGE))
        },
    );
}

#[apply(everywhere)]
fn a_matched_send_completes_though_its_receive_is_given_up(job: Job) {
    let cases: Vec<_> = [8, LARGE].into_iter().flat_map(|it| WAYS.map(|way| (it, way))).collect();
    for_each(
        job,
        &cases,
        |ep, to, (len, _)| ep.ssend(to, DATA, &payload(0, len)).and_then(|()| signal(ep, to)),
        |ep, from, (len, way)| {
            ep.probe(from, DATA)?;
            way.start(ep, from, DATA, len)?.give_up(ep)?;
            hear(ep, from)?;
            expect(ep, from, DATA, 0, len)
        },
    );
}

#[apply(on_each_transport)]
fn a_claimed_message_stays_with_its_claim(job: Job) {
    for_each(
        job,
        &MESSAGES,
        |ep, to, message| post_all(ep, to, message, &[DATA; 2]),
        |ep, from, message| {
            hear(ep, from)?;
            let claim = ep.claim(from, DATA)?;
            let unwanted = ep.start_recv(&claim, DATA, vec![0u8; message.len()]);
            let_finish(ep, &unwanted)?;
            drop(unwanted);
            expect(ep, from, DATA, 1, message.len())?;
            assert_payload(&ep.recv_vec(&claim, DATA)?.0, 0, message.len());
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_truncated_message_cannot_be_put_back(job: Job) {
    for_each(
        job,
        &MESSAGES[1..],
        |ep, to, message| post_all(ep, to, message, &[DATA; 2]),
        |ep, from, message| {
            let mut short = ep.start_recv(from, DATA, vec![0u8; 4]);
            let_finish(ep, &short)?;
            assert_eq!(ep.put_back(&mut short), Ok(false));
            assert_fails!(ep.wait(&mut short), Error::Truncated { capacity: 4, .. });
            expect(ep, from, DATA, 1, message.len())?;
            hear(ep, from)
        },
    );
}

/// The callback is given the buffer and frees it, and other vectors take its memory.
#[apply(on_each_transport)]
fn a_message_that_is_put_back_outlives_the_buffer_that_a_callback_frees(job: Job) {
    for_each(
        job,
        &MESSAGES,
        |ep, to, message| post_all(ep, to, message, &[DATA]),
        |ep, from, message| {
            hear(ep, from)?;
            let (len, (report, reported)) = (message.len(), channel());
            let mut spare = ep.start_recv(from, OTHER, vec![0u8]);
            let mut receive = ep.start_recv(from, DATA, vec![0u8; len]);
            assert!(ep.put_back(&mut receive)?);
            ep.on_complete(receive, move |_, outcome, _| report.send(outcome).unwrap())?;
            ep.progress()?;
            assert_eq!(reported.try_recv(), Ok(Err(Error::Cancelled)));

            let _others = std::hint::black_box([vec![0x55u8; len], vec![0x55; len]]);
            assert!(ep.cancel(&spare)?);
            assert_eq!(ep.wait(&mut spare), Err(Error::Cancelled));
            expect(ep, from, DATA, 0, len)
        },
    );
}

#[test]
fn receives_that_are_given_up_again_and_again_take_no_memory() {
    Job::new(Layout::Shm).all(1, |ep| {
        let me = ep.rank();
        ep.send(me, DATA, &payload(0, 1000))?;
        let mut rounds = |count| {
            let mut ways = WAYS.into_iter().cycle().take(count);
            ways.try_for_each(|way| way.start(ep, me, DATA, 1000)?.give_up(ep))
        };
        rounds(100)?;
        let before = usage::heap();
        rounds(10_000)?;
        assert!(usage::heap() < before + 64 * KIB);
        assert_eq!(ep.snapshot()?.unexpected_count, 1);
        expect(ep, me, DATA, 0, 1000)
    });
}
