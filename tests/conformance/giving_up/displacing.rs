//! A message that comes back displaces later matches, unless the program has collected them.

use std::sync::mpsc::channel;

use futures_lite::future::{block_on, poll_once};
use nearwire::View;

use super::*;

#[apply(everywhere)]
fn later_receives_that_have_finished_unseen_each_take_the_message_before(job: Job) {
    for_each(
        job,
        &pairings(),
        |ep, to, (message, _)| post_all(ep, to, message, &[DATA; 3]),
        |ep, from, (message, way)| {
            let len = message.len();
            let unwanted = way.start(ep, from, DATA, len)?;
            let second = ep.start_recv(from, DATA, vec![0u8; len]);
            let third = ep.start_recv_vec(Source::Any, DATA);
            hear(ep, from)?;
            let_finish(ep, &second)?;
            let_finish(ep, &third)?;
            unwanted.give_up(ep)?;
            assert_gets(ep, third, 1, len)?;
            assert_gets(ep, second, 0, len)?;
            expect(ep, from, DATA, 2, len)
        },
    );
}

/// Each receive first matches a message of another protocol than the one that it ends with.
#[apply(everywhere)]
fn later_receives_are_displaced_in_mid_transfer(job: Job) {
    const LENGTHS: [usize; 5] = [MIB, 8, MIB + 1, 60 * KIB, MIB + 2];
    let cases: Vec<_> = [0, 3, 30].into_iter().flat_map(|it| WAYS.map(|way| (it, way))).collect();
    for_each(
        job,
        &cases,
        |ep, to, _| {
            for (seed, len) in LENGTHS.into_iter().enumerate() {
                post(ep, to, DATA, payload(seed, len));
            }
            signal(ep, to)
        },
        |ep, from, (polls, way)| {
            hear(ep, from)?;
            let unwanted = way.start(ep, from, DATA, 2 * MIB)?;
            let later = LENGTHS.map(|_| ep.start_recv(from, DATA, vec![0u8; 2 * MIB]));
            (0..polls).try_for_each(|_| ep.progress().map(drop))?;
            unwanted.give_up(ep)?;
            let mut later = later.into_iter().enumerate();
            later.try_for_each(|(seed, receive)| assert_gets(ep, receive, seed, LENGTHS[seed]))
        },
    );
}

#[apply(everywhere)]
fn a_later_receive_that_has_been_collected_keeps_its_message(job: Job) {
    for_each(
        job,
        &pairings(),
        |ep, to, (message, _)| post_all(ep, to, message, &[DATA; 3]),
        |ep, from, (message, way)| {
            let len = message.len();
            let unwanted = way.start(ep, from, DATA, len)?;
            let [mut second, third] = [(); 2].map(|()| ep.start_recv(from, DATA, vec![0u8; len]));
            hear(ep, from)?;
            ep.wait(&mut second)?;
            unwanted.give_up(ep)?;
            assert_gets(ep, second, 1, len)?;
            assert_gets(ep, third, 0, len)?;
            expect(ep, from, DATA, 2, len)
        },
    );
}

#[apply(everywhere)]
fn a_displaced_message_goes_on_to_a_receive_that_had_none(job: Job) {
    for_each(
        job,
        &pairings(),
        |ep, to, (message, _)| post_all(ep, to, message, &[DATA, OTHER]),
        |ep, from, (message, way)| {
            let len = message.len();
            let unwanted = way.start(ep, from, DATA, len)?;
            let wildcard = ep.start_recv(Source::Any, either_tag(), vec![0u8; len]);
            let mut waiting = ep.start_recv(from, OTHER, vec![0u8; len]);
            hear(ep, from)?;
            assert_eq!(ep.test(&mut waiting)?, None);
            unwanted.give_up(ep)?;
            assert_gets(ep, waiting, 1, len)?;
            assert_gets(ep, wildcard, 0, len)
        },
    );
}

#[apply(on_each_transport)]
fn a_receive_keeps_its_message_if_the_one_that_returns_is_younger_or_does_not_match(job: Job) {
    for_each(
        job,
        &pairings(),
        |ep, to, (message, _)| post_all(ep, to, message, &[DATA, OTHER, OTHER, DATA]),
        |ep, from, (message, way)| {
            let len = message.len();
            hear(ep, from)?;
            let unwanted = way.start(ep, from, OTHER, len)?;
            let with_older = ep.start_recv(from, either_tag(), vec![0u8; len]);
            let with_other_tag = ep.start_recv(from, DATA, vec![0u8; len]);
            unwanted.give_up(ep)?;
            assert_gets(ep, with_older, 0, len)?;
            assert_gets(ep, with_other_tag, 3, len)?;
            (1..3).try_for_each(|seed| expect(ep, from, OTHER, seed, len))
        },
    );
}

#[apply(on_each_transport)]
fn a_receive_that_is_displaced_onto_a_longer_message_is_truncated(job: Job) {
    for_each(
        job,
        &pairings()[2 * WAYS.len()..],
        |ep, to, (message, _)| {
            message.post(ep, to, DATA, 0)?;
            post(ep, to, DATA, payload(1, 4));
            signal(ep, to)
        },
        |ep, from, (message, way)| {
            let unwanted = way.start(ep, from, DATA, message.len())?;
            let mut short = ep.start_recv(from, DATA, vec![0u8; 4]);
            hear(ep, from)?;
            let_finish(ep, &short)?;
            unwanted.give_up(ep)?;
            assert_fails!(ep.wait(&mut short), Error::Truncated { capacity: 4, .. });
            assert_payload(short.buffer().unwrap(), 0, 4);
            expect(ep, from, DATA, 1, 4)
        },
    );
}

#[test]
fn a_receive_whose_callback_has_yet_to_run_is_displaced() {
    Job::new(Layout::Shm).all(1, |ep| {
        let me = ep.rank();
        for way in WAYS {
            (0..2).for_each(|seed| post(ep, me, DATA, payload(seed, 100)));
            let unwanted = way.start(ep, me, DATA, 100)?;
            let (later, (report, reported)) = (ep.start_recv_vec::<u8>(me, DATA), channel());
            ep.on_complete(later, move |_, _, bytes| report.send(bytes).unwrap())?;
            unwanted.give_up(ep)?;
            ep.progress()?;
            assert_payload(&reported.try_recv().unwrap(), 0, 100);
            expect(ep, me, DATA, 1, 100)?;
        }
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_subscription_gets_a_message_that_returns(job: Job) {
    for_each(
        job,
        &pairings(),
        |ep, to, (message, _)| post_all(ep, to, message, &[DATA]),
        |ep, from, (message, way)| {
            let (report, reported) = channel();
            let unwanted = way.start(ep, from, DATA, message.len())?;
            let subscription = ep.subscribe(from, DATA, move |_, view: Result<View<u8>>| {
                report.send(view.unwrap().to_vec()).unwrap();
            })?;
            hear(ep, from)?;
            unwanted.give_up(ep)?;
            let bytes = ep.wait_until("for the handler", None, || reported.try_recv().ok())?;
            assert_payload(&bytes, 0, message.len());
            ep.cancel(subscription).map(drop)
        },
    );
}

#[apply(everywhere)]
fn a_dropped_future_displaces_a_later_request_of_a_blocking_handle(job: Job) {
    for_each(
        job,
        &MESSAGES,
        |ep, to, message| hear(ep, to).and_then(|()| post_all(ep, to, message, &[DATA; 2])),
        |ep, from, message| {
            let (len, (tasks, _driver)) = (message.len(), ep.share()?.into_async()?);
            let mut unwanted = Box::pin(tasks.recv(from, DATA, vec![0u8; len]));
            // The first poll may only yield.
            (0..2).for_each(|_| assert!(block_on(poll_once(&mut unwanted)).is_none()));
            let later = ep.start_recv(from, DATA, vec![0u8; len]);
            signal(ep, from)?;
            hear(ep, from)?;
            drop(unwanted);
            assert_gets(ep, later, 0, len)?;
            expect(ep, from, DATA, 1, len)
        },
    );
}
