//! Taking an operation back.

use crate::prelude::*;

#[apply(everywhere)]
fn a_receive_cancelled_as_its_message_arrives_is_either_untouched_or_delivered(job: Job) {
    let rounds = || LENGTHS[1..].repeat(30).into_iter().enumerate();
    job.pair(
        |ep, to| {
            rounds().try_for_each(|(nth, len)| {
                let data = payload(nth, len);
                hear(ep, to)?;
                ep.send(to, DATA, &data)
            })
        },
        |ep, from| {
            // Follows the moment of arrival, so that the cancels fall on both sides of it.
            let (mut polls, mut outcomes) = (0, [0, 0]);
            for (nth, len) in rounds() {
                let mut receive = ep.start_recv(from, DATA, vec![0xee_u8; len]);
                post(ep, from, SIGNAL, Vec::new());
                for _ in 0..polls {
                    if ep.test(&mut receive)?.is_some() {
                        break;
                    }
                }
                let cancelled = ep.cancel(&receive)?;
                let outcome = ep.wait(&mut receive);
                if cancelled {
                    assert_eq!(outcome, Err(Error::Cancelled));
                    expect(ep, from, DATA, nth, len)?;
                    assert!(receive.buffer().unwrap() == vec![0xee; len]);
                } else {
                    assert_eq!(outcome?.len, len);
                    assert_payload(receive.buffer().unwrap(), nth, len);
                }
                assert_eq!(ep.try_probe(from, DATA)?, None);
                polls = if cancelled { 2 * polls + 1 } else { polls / 2 };
                outcomes[usize::from(cancelled)] += 1;
            }
            assert!(outcomes[0] > 0 && outcomes[1] > 0, "{outcomes:?}");
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn an_unmatched_synchronous_send_to_self_is_cancelled_without_a_trace(job: Job) {
    job.all(3, |ep| {
        let me = ep.rank();
        for len in LENGTHS {
            let mut send = ep.start_ssend(me, DATA, payload(0, len));
            assert_eq!(ep.test(&mut send)?, None);
            assert!(ep.cancel(&send)?);
            assert_fails!(ep.wait(&mut send), Error::Cancelled, "cancelled");
            assert_eq!(ep.try_probe(me, DATA)?, None);
        }
        Ok(())
    });
}

#[apply(everywhere)]
fn a_send_is_cancelled_only_if_none_of_it_has_left(job: Job) {
    const COUNT: usize = 20_000;
    job.pair(
        |ep, to| {
            cue::poll_until(ep, "the receiver has stopped polling")?;
            let mut sends: Vec<_> =
                (0..COUNT).map(|nth| ep.start_send(to, DATA, payload(nth, 2000))).collect();
            assert!(!ep.cancel(&sends[0])?);
            let mut last = sends.pop().unwrap();
            assert!(ep.cancel(&last)?);
            assert_eq!(ep.wait(&mut last), Err(Error::Cancelled));
            cue::give("one is cancelled");
            ep.send(to, DATA, &payload(0, 1))?;
            ep.wait_all(&mut sends, None).map(drop)
        },
        |ep, from| {
            cue::give("the receiver has stopped polling");
            cue::take("one is cancelled");
            let mut receives: Vec<_> = (1..COUNT).map(|_| ep.start_recv_vec(from, DATA)).collect();
            expect(ep, from, DATA, 0, 1)?;
            ep.wait_all(&mut receives, None)?;
            for (nth, receive) in receives.iter().enumerate() {
                assert_payload(receive.buffer().unwrap(), nth, 2000);
            }
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn cancelling_by_source_and_tag_counts_those_receives_and_spares_the_rest(job: Job) {
    job.pair(
        |ep, to| {
            hear(ep, to)?;
            [DATA, OTHER].into_iter().try_for_each(|tag| ep.send(to, tag, &tag.0))
        },
        |ep, from| {
            let mut doomed: Vec<_> = (0..3).map(|_| ep.start_recv_vec::<u64>(from, DATA)).collect();
            ep.subscribe::<u64>(from, DATA, |_, _| panic!("it was cancelled"))?;
            let mut spared =
                [ep.start_recv_vec::<u64>(Source::Any, DATA), ep.start_recv_vec(from, OTHER)];
            assert_eq!(ep.cancel_receives(from, DATA)?, 4);
            assert_eq!(ep.cancel_receives(from, DATA)?, 0);
            doomed.iter_mut().for_each(|it| assert_eq!(ep.wait(it), Err(Error::Cancelled)));

            signal(ep, from)?;
            ep.wait_all(&mut spared, None)?;
            assert_eq!(spared.map(|it| it.into_buffer().unwrap()), [[DATA.0], [OTHER.0]]);
            Ok(())
        },
    );
}
