//! Persistent receives and completion callbacks.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Receiver, TryRecvError, channel};

use nearwire::{Poster, View};

use crate::prelude::*;

/// Polls until a callback has put something in the channel, or the last one has been dropped.
fn next<T>(ep: &mut Endpoint, heard: &Receiver<T>) -> Result<Option<T>> {
    loop {
        match heard.try_recv() {
            Err(TryRecvError::Empty) => drop(ep.progress()?),
            other => return Ok(other.ok()),
        }
        std::thread::yield_now();
    }
}

#[apply(everywhere)]
fn a_persistent_wildcard_gets_each_message_once_starting_with_those_waiting(job: Job) {
    let messages = || LENGTHS.into_iter().rev().cycle().take(40).enumerate();
    job.all(3, |ep| {
        if ep.rank() != Rank(0) {
            for (nth, len) in messages() {
                if nth == 20 {
                    signal(ep, Rank(0))?;
                    hear(ep, Rank(0))?;
                }
                post(ep, Rank(0), Tag(nth as u64), payload(nth, len));
            }
            hear(ep, Rank(0))?;
            return ep.send(Rank(0), DATA, &payload(0, 8));
        }
        others(ep).try_for_each(|sender| hear(ep, sender))?;
        let (tell, heard) = channel::<View<u8>>();
        let ticket =
            ep.subscribe(Source::Any, Tags::ANY, move |_, it| tell.send(it.unwrap()).unwrap())?;
        assert!(heard.try_recv().is_err(), "a handler must not run from the call that sets it");
        others(ep).try_for_each(|sender| signal(ep, sender))?;

        let mut expected = [messages(), messages()];
        for _ in 0..2 * messages().count() {
            let view = next(ep, &heard)?.unwrap();
            let (nth, len) = expected[view.status().source.index() - 1].next().unwrap();
            assert_eq!(view.status().tag, Tag(nth as u64));
            assert_payload(&view, nth, len);
        }
        assert!(ep.cancel(ticket)?);
        assert!(next(ep, &heard)?.is_none());
        others(ep).try_for_each(|it| signal(ep, it).and_then(|()| expect(ep, it, DATA, 0, 8)))
    });
}

#[apply(everywhere)]
fn a_callback_may_send_post_and_cancel(job: Job) {
    /// Answers one question, and posts the receive of the next. An empty one is the last.
    fn serve(ep: &mut Poster<'_>, outcome: Result<Status>, question: Vec<u8>) {
        let asker = outcome.unwrap().source;
        if question.is_empty() {
            return assert_eq!(ep.cancel_receives(asker, OTHER), Ok(1));
        }
        drop(ep.start_send(asker, DATA, question));
        let next = ep.start_recv_vec(asker, DATA);
        ep.on_complete(next, serve).unwrap();
    }
    job.pair(
        |ep, server| {
            for len in LENGTHS[1..].iter().copied() {
                ep.send(server, DATA, &payload(len, len))?;
                expect(ep, server, DATA, len, len)?;
            }
            ep.send(server, DATA, b"")
        },
        |ep, asker| {
            let first = ep.start_recv_vec(asker, DATA);
            ep.on_complete(first, serve)?;
            let mut until_the_last = ep.start_recv_vec::<u8>(asker, OTHER);
            assert_eq!(ep.wait(&mut until_the_last), Err(Error::Cancelled));
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_send_s_callback_gets_the_buffer_back_and_runs_only_from_a_poll(job: Job) {
    job.pair(
        |ep, to| {
            for len in [8, LARGE] {
                let (tell, heard) = channel();
                let send = ep.start_send(to, DATA, payload(0, len));
                ep.on_complete(send, move |_, outcome, data| tell.send((outcome, data)).unwrap())?;
                assert!(heard.try_recv().is_err());
                let (outcome, data) = next(ep, &heard)?.unwrap();
                assert_eq!(outcome?.len, len);
                assert_payload(&data, 0, len);
            }
            Ok(())
        },
        |ep, from| [8, LARGE].into_iter().try_for_each(|len| expect(ep, from, DATA, 0, len)),
    );
}

#[apply(everywhere)]
fn a_handler_s_panic_frees_the_blocked_call_s_buffer_and_loses_no_later_message(job: Job) {
    job.pair(
        |ep, to| {
            (0..3u8).try_for_each(|nth| ep.send(to, OTHER, &nth))?;
            hear(ep, to)?;
            ep.send(to, DATA, &payload(0, 8))
        },
        |ep, from| {
            let (tell, heard) = channel();
            let ticket = ep.subscribe::<u8>(from, OTHER, move |_, it| match it.unwrap()[0] {
                0 => resume_unwind(Box::new(())),
                nth => tell.send(nth).unwrap(),
            })?;
            let mut buffer = [0u8; 8];
            assert!(catch_unwind(AssertUnwindSafe(|| ep.recv(from, DATA, &mut buffer))).is_err());
            assert_eq!([next(ep, &heard)?, next(ep, &heard)?], [Some(1), Some(2)]);
            ep.cancel(ticket)?;
            signal(ep, from)?;
            expect(ep, from, DATA, 0, 8)?;
            assert_eq!(std::hint::black_box(buffer), [0; 8]);
            Ok(())
        },
    );
}

/// Panics at each event, as one that prints does once its pipe is closed.
struct Panicking;

impl tracing::Subscriber for Panicking {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }
    fn event(&self, _: &tracing::Event<'_>) {
        panic!("on purpose")
    }
    fn new_span(&self, _: &tracing::span::Attributes<'_>) -> tracing::Id {
        tracing::Id::from_u64(1)
    }
    fn record(&self, _: &tracing::Id, _: &tracing::span::Record<'_>) {}
    fn record_follows_from(&self, _: &tracing::Id, _: &tracing::Id) {}
    fn enter(&self, _: &tracing::Id) {}
    fn exit(&self, _: &tracing::Id) {}
}

#[test]
fn a_subscriber_that_panics_does_not_unwind_through_a_receive() {
    Job::new(Layout::Shm).run(2, &[], |mut ep| {
        if ep.rank() == Rank(1) {
            return ep.close().map(|()| cue::give("closed"));
        }
        cue::take("closed");
        let receive = || ep.recv(Rank(1), DATA, &mut [0u8; 8]);
        let outcome = tracing::subscriber::with_default(Panicking, receive);
        assert_fails!(outcome, Error::PeerClosed { .. });
        Ok(())
    });
}
