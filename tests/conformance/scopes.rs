//! Operations on borrowed buffers, and scopes that end early: nothing touches a buffer afterwards.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use nearwire::Scope;

use crate::prelude::*;

/// Longer than anything that buffers it on the way.
const LONG: usize = 64 * MIB;

/// The two ways in which a scope's body gives up.
#[derive(Clone, Copy)]
pub enum Exit {
    Error,
    Panic,
}

pub fn leave_early<'a>(
    ep: &mut Endpoint,
    exit: Exit,
    body: impl FnOnce(&mut Scope<'_, 'a>) -> Result<()>,
) {
    let own = Error::Invalid("the program's own".into());
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        ep.scope(|s| match (body(s).unwrap(), exit) {
            ((), Exit::Error) => Err::<(), _>(own.clone()),
            ((), Exit::Panic) => resume_unwind(Box::new(())),
        })
    }));
    assert_eq!(outcome.ok(), matches!(exit, Exit::Error).then_some(Err(own)));
}

#[apply(everywhere)]
fn a_scope_waits_tests_and_cancels_by_ticket(job: Job) {
    job.pair(
        |ep, to| {
            ep.ssend(to, OTHER, &2u32)?;
            hear(ep, to)?;
            ep.send(to, DATA, &1u32)
        },
        |ep, from| {
            let [mut first, mut second, mut never] = [0u32; 3];
            ep.scope(|s| {
                let tickets = [s.recv(from, DATA, &mut first)?, s.recv(from, OTHER, &mut second)?];
                let needless = s.recv(from, Tag(3), &mut never)?;
                assert_eq!(s.wait_any(&tickets, None)?, Some(1));
                assert_eq!(s.test(tickets[0])?, None);
                assert_eq!(s.wait(tickets[1])?, Status { source: from, tag: OTHER, len: 4 });
                assert!(s.cancel(needless)?);
                s.ssend(from, SIGNAL, b"")
            })?;
            assert_eq!([first, second, never], [1, 2, 0]);
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_scope_takes_the_messages_that_are_waiting_by_the_same_rules(job: Job) {
    job.pair(
        |ep, to| {
            for (tag, len) in [(DATA, 8), (OTHER, 100), (DATA, 100), (DATA, 6)] {
                post(ep, to, tag, payload(len, len));
            }
            signal(ep, to)
        },
        |ep, from| {
            hear(ep, from)?;
            let (mut roomy, mut first, mut tight) = ([0u8; 200], [0u8; 8], [0u8; 99]);
            let mut words = [0u32; 2];
            ep.scope(|s| {
                let ticket = s.recv(Source::Any, OTHER, &mut roomy)?;
                assert!(!s.cancel(ticket)?);
                assert_eq!(s.wait(ticket)?, Status { source: from, tag: OTHER, len: 100 });
                s.recv(from, Tags::ANY, &mut first)?;
                let ticket = s.recv(from, DATA, &mut tight)?;
                assert!(matches!(s.wait(ticket), Err(Error::Truncated { capacity: 99, .. })));
                let ticket = s.recv(from, DATA, &mut words)?;
                assert!(matches!(s.wait(ticket), Err(Error::ItemSize { .. })));
                Ok(())
            })?;
            assert_payload(&roomy[..100], 100, 100);
            assert_payload(&first, 8, 8);
            assert_eq!(ep.recv(from, DATA, &mut first)?.len, 6);
            assert_eq!(ep.snapshot()?.unexpected_bytes, 0);
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_scope_that_ends_early_cancels_its_unmatched_receives(job: Job) {
    job.pair(
        |ep, to| {
            (0..2).try_for_each(|nth| {
                hear(ep, to).and_then(|()| ep.send(to, DATA, &payload(nth, 64)))
            })
        },
        |ep, from| {
            for (nth, exit) in [Exit::Error, Exit::Panic].into_iter().enumerate() {
                let mut buffer = [0u8; 64];
                leave_early(ep, exit, |s| s.recv(from, DATA, &mut buffer).map(drop));
                signal(ep, from)?;
                expect(ep, from, DATA, nth, 64)?;
                assert_eq!(std::hint::black_box(buffer), [0; 64]);
            }
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_send_withdrawn_by_its_scope_fails_the_receive_that_matches_it(job: Job) {
    job.pair(
        |ep, to| {
            for exit in [Exit::Error, Exit::Panic] {
                let data = payload(0, LARGE);
                leave_early(ep, exit, |s| s.send(to, DATA, &data).map(drop));
            }
            // Any sooner, the receiver might read a payload by itself before it is withdrawn.
            cue::give("both are withdrawn");
            ep.send(to, DATA, &payload(1, LARGE))
        },
        |ep, from| {
            cue::poll_until(ep, "both are withdrawn")?;
            for _ in 0..2 {
                let words = &format!("rank {from} withdrew");
                assert_fails!(ep.recv_vec::<u8>(from, DATA), Error::Withdrawn { .. }, words);
            }
            expect(ep, from, DATA, 1, LARGE)
        },
    );
}

#[apply(everywhere)]
fn a_failing_scope_finishes_a_matched_transfer(job: Job) {
    job.pair(
        |ep, to| ep.send(to, DATA, &payload(0, LARGE)),
        |ep, from| {
            let mut buffer = vec![0u8; LARGE];
            ep.probe(from, DATA)?;
            leave_early(ep, Exit::Error, |s| s.recv(from, DATA, &mut buffer).map(drop));
            assert_payload(&buffer, 0, LARGE);
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn nothing_is_written_after_a_panic_in_the_middle_of_a_receive(job: Job) {
    job.pair(
        |ep, to| {
            let mut send = ep.start_send(to, DATA, payload(0, LONG));
            hear(ep, to)?;
            ep.progress()?;
            cue::give("it is under way");
            // The receiver must get its buffer back with no help from here.
            cue::take("the receiver has panicked");
            ep.wait(&mut send)?;
            ep.send(to, DATA, &payload(1, LARGE))
        },
        |ep, from| {
            let mut buffer = vec![0u8; LONG];
            ep.probe(from, DATA)?;
            leave_early(ep, Exit::Panic, |s| {
                s.recv(from, DATA, &mut buffer)?;
                let told = s.send(from, SIGNAL, b"")?;
                s.wait(told)?;
                cue::take("it is under way");
                s.progress().map(drop)
            });
            buffer.fill(0);
            cue::give("the receiver has panicked");
            expect(ep, from, DATA, 0, LONG)?;
            expect(ep, from, DATA, 1, LARGE)?;
            assert!(buffer == vec![0; LONG]);
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn nothing_is_read_after_a_panic_in_the_middle_of_a_send(job: Job) {
    job.pair(
        |ep, to| {
            let mut data = payload(0, LONG);
            leave_early(ep, Exit::Panic, |s| {
                s.send(to, DATA, &data)?;
                let matched = s.recv::<[u8]>(to, SIGNAL, &mut [])?;
                s.wait(matched)?;
                s.progress().map(drop)
            });
            data.fill(0);
            cue::give("the sender has panicked");
            ep.send(to, DATA, &payload(1, LARGE))
        },
        |ep, from| {
            ep.probe(from, DATA)?;
            let mut receive = ep.start_recv_vec(from, DATA);
            signal(ep, from)?;
            cue::take("the sender has panicked");
            match ep.wait(&mut receive) {
                Ok(_) => assert_payload(receive.buffer().unwrap(), 0, LONG),
                Err(error) => assert_eq!(error, Error::Withdrawn { rank: from }),
            }
            expect(ep, from, DATA, 1, LARGE)
        },
    );
}
