//! Blocking receives that a wait hook ends.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;

/// A call that receives and waits.
#[derive(Clone, Copy, Debug)]
enum Call {
    Recv,
    RecvVec,
    RecvView,
    SendRecv,
}

const CALLS: [Call; 4] = [Call::Recv, Call::RecvVec, Call::RecvView, Call::SendRecv];

impl Call {
    /// Makes the call, which the hook must end, and then overwrites its buffer and removes the hook.
    fn assert_interrupted(self, ep: &mut Endpoint, from: Rank, len: usize) -> Result<()> {
        let (me, mut buffer) = (ep.rank(), vec![0u8; len]);
        let outcome = match self {
            Self::Recv => ep.recv(from, DATA, &mut buffer).map(drop),
            Self::RecvVec => ep.recv_vec::<u8>(from, DATA).map(drop),
            Self::RecvView => ep.recv_view::<u8>(from, DATA).map(drop),
            Self::SendRecv => ep.send_recv(me, OTHER, b"", from, DATA, &mut buffer).map(drop),
        };
        assert_eq!(outcome, Err(Error::Cancelled));
        std::hint::black_box(&mut buffer).fill(0x55);
        ep.set_wait_hook(|_| Ok(()));
        Ok(())
    }
}

#[apply(everywhere)]
fn a_hook_that_ends_a_finished_receive_leaves_its_message_in_its_place(job: Job) {
    let cases: Vec<_> = MESSAGES.into_iter().flat_map(|it| CALLS.map(|call| (it, call))).collect();
    for_each(
        job,
        &cases,
        |ep, to, (message, _)| {
            cue::poll_until(ep, "the receiver waits")?;
            post_all(ep, to, message, &[OTHER, DATA, DATA])
        },
        |ep, from, (message, call)| {
            let has_waited = AtomicBool::new(false);
            ep.set_wait_hook(move |paused| {
                if !has_waited.swap(true, Relaxed) {
                    cue::give("the receiver waits");
                }
                if paused.is_over() { Err(Error::Cancelled) } else { Ok(()) }
            });
            call.assert_interrupted(ep, from, message.len())?;
            for seed in 0..3 {
                assert_payload(&ep.recv_vec(from, either_tag())?.0, seed, message.len());
            }
            hear(ep, from)
        },
    );
}

#[apply(everywhere)]
fn a_hook_that_ends_a_receive_in_mid_transfer_leaves_its_message_queued(job: Job) {
    for_each(
        job,
        &CALLS,
        |ep, to, _| {
            post_all(ep, to, Message::Standard(LARGE), &[DATA; 2])?;
            cue::give("the sender has stopped");
            cue::take("the receive is over");
            Ok(())
        },
        |ep, from, call| {
            hear(ep, from)?;
            cue::poll_until(ep, "the sender has stopped")?;
            ep.set_wait_hook(|_| Err(Error::Cancelled));
            call.assert_interrupted(ep, from, LARGE)?;
            cue::give("the receive is over");
            (0..2).try_for_each(|seed| expect(ep, from, DATA, seed, LARGE))
        },
    );
}
