//! Operations that own their buffers, and the ways to wait for them.

use std::time::Instant;

use crate::prelude::*;

#[apply(everywhere)]
fn a_synchronous_send_completes_only_once_matched(job: Job) {
    const SOME: [usize; 3] = [0, 8, LARGE];
    job.pair(
        |ep, to| {
            for len in SOME {
                let mut send = ep.start_ssend(to, DATA, payload(0, len));
                hear(ep, to)?;
                assert_eq!(ep.wait_timeout(&mut send, MOMENT)?, None);
                signal(ep, to)?;
                assert_eq!(ep.wait(&mut send)?, Status { source: ep.rank(), tag: DATA, len });
            }
            Ok(())
        },
        |ep, from| {
            for len in SOME {
                ep.peek(from, DATA, &mut [0u8; 8])?;
                signal(ep, from)?;
                hear(ep, from)?;
                expect(ep, from, DATA, 0, len)?;
            }
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_timeout_leaves_the_request_intact(job: Job) {
    job.pair(
        |ep, to| {
            hear(ep, to)?;
            ep.send(to, OTHER, &payload(1, 8))?;
            hear(ep, to)?;
            ep.send(to, DATA, &payload(0, LARGE))
        },
        |ep, from| {
            let mut both = [ep.start_recv_vec::<u8>(from, DATA), ep.start_recv_vec(from, OTHER)];
            let started = Instant::now();
            assert_eq!(ep.test(&mut both[0])?, None);
            assert_eq!(ep.wait_timeout(&mut both[0], MOMENT)?, None);
            assert_eq!(ep.wait_any(&both, Some(MOMENT))?, None);
            assert!(started.elapsed() >= 2 * MOMENT);

            signal(ep, from)?;
            assert_eq!(ep.wait_any(&both, None)?, Some(1));
            assert!(!ep.wait_all(&mut both, Some(MOMENT))?);
            assert_eq!(both[0].buffer(), None);
            assert_payload(both[1].buffer().unwrap(), 1, 8);

            signal(ep, from)?;
            assert!(ep.wait_all(&mut both, Some(Duration::MAX))?);
            assert_payload(both[0].buffer().unwrap(), 0, LARGE);
            assert_eq!(ep.wait(&mut both[0])?.len, LARGE);
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn waiting_for_all_finishes_the_rest_before_it_reports_an_error(job: Job) {
    job.pair(
        |ep, to| (0..2).try_for_each(|nth| ep.send(to, DATA, &payload(nth, LARGE))),
        |ep, from| {
            let mut both = [10, LARGE].map(|room| ep.start_recv(from, DATA, vec![0u8; room]));
            let words =
                &format!("{LARGE} bytes from rank {from} with tag 1 was cut to the buffer's 10");
            assert_fails!(ep.wait_all(&mut both, None), Error::Truncated { .. }, words);
            assert_payload(both[1].buffer().unwrap(), 1, LARGE);
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_dropped_receive_is_cancelled_and_a_dropped_send_goes_on_and_neither_leaks(job: Job) {
    let without_a_leak = |ep: &mut Endpoint, part: &dyn Fn(&mut Endpoint) -> Result<()>| {
        let before = usage::heap();
        part(ep)?;
        while usage::heap() > before + LARGE / 2 {
            ep.progress()?;
        }
        Ok(())
    };
    job.pair(
        |ep, to| {
            without_a_leak(ep, &|ep| {
                hear(ep, to)?;
                (0..3).for_each(|nth| drop(ep.start_send(to, DATA, payload(nth, LARGE))));
                Ok(())
            })
        },
        |ep, from| {
            without_a_leak(ep, &|ep| {
                drop(ep.start_recv(from, DATA, vec![0u8; LARGE]));
                signal(ep, from)?;
                expect(ep, from, DATA, 0, LARGE)?;
                // Even one that has matched takes no message.
                ep.probe(from, DATA)?;
                drop(ep.start_recv(from, DATA, vec![0u8; LARGE]));
                expect(ep, from, DATA, 1, LARGE)?;
                expect(ep, from, DATA, 2, LARGE)
            })
        },
    );
}

#[apply(everywhere)]
fn forgotten_requests_keep_their_buffers_and_finish(job: Job) {
    job.pair(
        |ep, to| {
            (0..2).for_each(|nth| std::mem::forget(ep.start_send(to, DATA, payload(nth, LARGE))));
            let _likely_in_their_place = [vec![0xee_u8; LARGE], vec![0xee_u8; LARGE]];
            hear(ep, to)
        },
        |ep, from| {
            std::mem::forget(ep.start_recv(from, DATA, vec![0u8; LARGE]));
            let likely_in_its_place = vec![0xee_u8; LARGE];
            expect(ep, from, DATA, 1, LARGE)?;
            assert!(likely_in_its_place == vec![0xee; LARGE]);
            signal(ep, from)
        },
    );
}

#[apply(everywhere)]
fn messages_that_are_put_back_keep_their_order(job: Job) {
    job.pair(
        |ep, to| (0..3).try_for_each(|nth| ep.send(to, DATA, &payload(nth, 8))),
        |ep, from| {
            let matched = |ep: &mut Endpoint| {
                let receive = ep.start_recv(from, DATA, vec![0u8; 8]);
                ep.wait_any(std::slice::from_ref(&receive), None).map(|_| receive)
            };
            let (mut first, mut second) = (matched(ep)?, matched(ep)?);
            assert!(ep.put_back(&mut first)?);
            let mut again = matched(ep)?;
            assert!(ep.put_back(&mut second)? && ep.put_back(&mut again)?);
            (0..3).try_for_each(|nth| expect(ep, from, DATA, nth, 8))
        },
    );
}

#[apply(on_each_transport)]
fn any_error_of_a_wait_hook_leaves_an_exchange_s_message_queued(job: Job) {
    job.pair(
        |ep, to| {
            ep.send(to, DATA, &payload(0, 8))?;
            cue::poll_until(ep, "interrupted")?;
            assert_fails!(ep.recv_vec::<u8>(to, OTHER), Error::Withdrawn { .. });
            Ok(())
        },
        |ep, from| {
            ep.probe(from, DATA)?;
            let mut hooked = ep.share()?;
            hooked.set_wait_hook(|_| Err(Error::Invalid("the program's own".into())));
            let outcome =
                hooked.send_recv(from, OTHER, &payload(1, MIB), from, DATA, &mut [0u8; 8]);
            assert_fails!(outcome, Error::Invalid(_));
            cue::give("interrupted");
            assert!(ep.try_probe(from, DATA)?.is_some());
            expect(ep, from, DATA, 0, 8)
        },
    );
}
