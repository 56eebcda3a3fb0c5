//! Scopes that end early. A receive that has finished has filled the caller's buffer, and keeps its
//! message. One that is still under way finishes if the body has failed, and is otherwise given up.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nearwire::Scope;

use super::*;

#[derive(Clone, Copy, Debug)]
enum Ending {
    Failure,
    Panic,
    Hook,
}

impl Ending {
    /// Runs `body` in a scope that then ends in this way. It also has a receive that nothing matches.
    fn of_scope<'buffers>(
        self,
        ep: &mut Endpoint,
        from: Rank,
        body: impl FnOnce(&mut Scope<'_, 'buffers>) -> Result<()>,
    ) {
        static IS_ARMED: AtomicBool = AtomicBool::new(false);
        let arm = |is_armed| IS_ARMED.store(is_armed, Relaxed);
        ep.set_wait_hook(|_| if IS_ARMED.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) });
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            ep.scope(|s| {
                body(s).unwrap();
                s.recv::<[u8]>(from, OTHER, &mut [])?;
                match self {
                    Self::Failure => return Err(Error::Cancelled),
                    Self::Panic => resume_unwind(Box::new(Error::Cancelled)),
                    Self::Hook => arm(true),
                }
                Ok(())
            })
        }));
        arm(false);
        let outcome = outcome.unwrap_or_else(|panic| Err(*panic.downcast().unwrap()));
        assert_eq!(outcome, Err(Error::Cancelled));
    }
}

#[apply(everywhere)]
fn a_receive_that_has_finished_keeps_its_message_however_the_scope_ends(job: Job) {
    let endings = [Ending::Failure, Ending::Panic, Ending::Hook];
    let cases: Vec<_> = MESSAGES.into_iter().flat_map(|it| endings.map(|end| (it, end))).collect();
    for_each(
        job,
        &cases,
        |ep, to, (message, _)| post_all(ep, to, message, &[DATA; 2]),
        |ep, from, (message, ending)| {
            let mut buffer = vec![0u8; message.len()];
            ending.of_scope(ep, from, |s| {
                let receive = s.recv(from, DATA, &mut buffer)?;
                s.wait_any(&[receive], None).map(drop)
            });
            assert_payload(&buffer, 0, message.len());
            expect(ep, from, DATA, 1, message.len())?;
            hear(ep, from)
        },
    );
}

#[apply(everywhere)]
fn a_transfer_finishes_into_its_buffer_if_the_body_fails(job: Job) {
    job.pair(
        |ep, to| post_all(ep, to, Message::Standard(LARGE), &[DATA; 2]).and_then(|()| ep.flush()),
        |ep, from| {
            hear(ep, from)?;
            let mut buffer = vec![0u8; LARGE];
            Ending::Failure.of_scope(ep, from, |s| s.recv(from, DATA, &mut buffer).map(drop));
            assert_payload(&buffer, 0, LARGE);
            expect(ep, from, DATA, 1, LARGE)
        },
    );
}

#[apply(everywhere)]
fn a_panic_or_a_hook_gives_up_the_transfers_that_are_under_way(job: Job) {
    for_each(
        job,
        &[Ending::Hook, Ending::Panic],
        |ep, to, _| {
            post_all(ep, to, Message::Standard(LARGE), &[DATA; 3])?;
            cue::give("the sender has stopped");
            cue::take("the scope is over");
            Ok(())
        },
        |ep, from, ending| {
            hear(ep, from)?;
            cue::poll_until(ep, "the sender has stopped")?;
            let mut spare = ep.start_recv(from, OTHER, vec![0u8]);
            let mut buffers = [vec![0u8; LARGE], vec![0; LARGE]];
            ending.of_scope(ep, from, |s| {
                buffers.iter_mut().try_for_each(|buffer| s.recv(from, DATA, buffer).map(drop))
            });
            buffers.iter_mut().for_each(|buffer| buffer.fill(0x55));
            assert!(ep.cancel(&spare)?);
            assert_eq!(ep.wait(&mut spare), Err(Error::Cancelled));
            cue::give("the scope is over");

            (0..3).try_for_each(|seed| expect(ep, from, DATA, seed, LARGE))?;
            assert!(buffers == [vec![0x55; LARGE], vec![0x55; LARGE]], "a buffer was written to");
            Ok(())
        },
    );
}
