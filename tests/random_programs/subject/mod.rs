//! The rank under test. This file has its state, and judges outcomes. The others have its steps.
//!
//! A step waits only for what the reference says will come, so a program that hangs has found a fault.

mod blocking;
mod callbacks;
mod endings;
mod futures;
mod interruptions;
mod misfits;
mod requests;
mod scopes;
mod sends;
mod threads;
mod traffic;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;

use super::api::{self, Claim, Endpoint, Error, Group, Persistent, Rank, Request, Status};
use super::reference::{Message, Receive, Reference};
use super::{PEERS, Program, drop_in_a_panic};

pub type Step = fn(&mut Subject) -> Result<()>;

/// Every program has these, so that its other steps meet messages that are being put back.
pub const BASIC_STEPS: &[Step] = &[
    Subject::order_messages,
    Subject::start_request,
    Subject::start_request,
    Subject::drop_request,
];

pub const STEPS: &[Step] = &[
    Subject::order_messages,
    Subject::await_arrivals,
    Subject::sleep,
    Subject::poll,
    Subject::close_a_peer,
    Subject::send_to_a_peer,
    Subject::withdraw_a_send,
    Subject::receive,
    Subject::receive_too_little,
    Subject::displace_a_tight_receive,
    Subject::receive_words,
    Subject::send_and_receive,
    Subject::probe,
    Subject::probe_without_waiting,
    Subject::receive_a_claim,
    Subject::wait_for_request,
    Subject::test_request,
    Subject::wait_for_all_requests,
    Subject::cancel_request,
    Subject::put_back_request,
    Subject::start_persistent,
    Subject::end_persistent,
    Subject::attach_callback,
    Subject::subscribe,
    Subject::unsubscribe,
    Subject::run_scope,
    Subject::start_future,
    Subject::await_future,
    Subject::drop_future,
    Subject::wait_on_threads,
    Subject::change_handle,
];

/// What a buffer is filled with when its call has ended. Nothing may change that.
const RETIRED: u8 = 0xdd;

pub struct Subject {
    ep: Endpoint,
    /// The group in which orders travel.
    control: Group,
    rng: Rng,
    log: Box<dyn Fn(String)>,
    reference: Reference,
    longest: usize,
    /// The peers that have not been ordered to leave.
    peers: Vec<Rank>,
    /// The peer that a call has reported as closed.
    closed: Option<Rank>,
    claims: Vec<(Message, Claim)>,
    requests: Vec<(Receive, Request<u8>)>,
    persistent: Vec<(Receive, Persistent<u8>)>,
    callbacks: callbacks::Callbacks,
    tasks: Option<futures::Tasks>,
    /// Buffers that calls have borrowed and given back.
    retired: Vec<Vec<u8>>,
}

/// Writes a line of the program's transcript.
macro_rules! log {
    ($subject:expr, $($line:tt)*) => { ($subject.log)(format!($($line)*)) };
}
use log;

pub fn run(
    program: &Program,
    ep: Endpoint,
    control: Group,
    log: Box<dyn Fn(String)>,
) -> Result<()> {
    log(program.describe_settings());
    let mut subject = Subject {
        ep,
        control,
        rng: Rng::with_seed(0),
        log,
        reference: Reference::default(),
        longest: program.longest,
        peers: PEERS.into(),
        closed: None,
        claims: Vec::new(),
        requests: Vec::new(),
        persistent: Vec::new(),
        callbacks: callbacks::Callbacks::new(),
        tasks: None,
        retired: Vec::new(),
    };
    let taken = program.steps.iter().try_for_each(|&(step, seed)| {
        subject.rng.seed(seed);
        step(&mut subject)?;
        subject.judge_callbacks()
    });
    match taken.and_then(|()| subject.prepare_for(program.ending)) {
        Ok(()) => subject.leave(program.ending),
        Err(fault) => {
            // A close might wait for ever, now that the peers have no more orders.
            drop_in_a_panic(subject);
            Err(fault)
        }
    }
}

impl Subject {
    /// Checks the outcome of a receive, and the `buffer` that it has filled. Its match is then final.
    fn collect(
        &mut self,
        receive: Receive,
        outcome: api::Result<Status>,
        buffer: &[u8],
    ) -> Result<()> {
        let outcome = match outcome {
            Err(Error::Truncated { status, .. }) if status.len > buffer.len() => Ok(status),
            Ok(status) if status.len > buffer.len() => bail!("{receive:?} is cut with no error"),
            outcome => outcome,
        };
        if let Some(message) = self.observe(receive, outcome)? {
            ensure!(message.is_in(buffer), "{receive:?} has the wrong bytes for {message:?}");
            self.reference.take(message);
        }
        Ok(())
    }

    /// Checks the outcome of a receive or a probe, which is then over. Returns the message, if any.
    fn observe(
        &mut self,
        receive: Receive,
        outcome: api::Result<Status>,
    ) -> Result<Option<Message>> {
        ensure!(self.reference.is_posted(receive), "{receive:?} has ended, yet gives {outcome:?}");
        let expected = self.reference.match_of(receive);
        match (&outcome, expected) {
            (Ok(status), Some(message)) if *status == message.status() => {
                log!(self, "  {receive:?} gives {message:?}");
                self.reference.note_arrival(message);
            }
            (Err(Error::PeerClosed { rank, .. }), None) if self.awaits_closing_peer(receive) => {
                log!(self, "  {receive:?} finds its peer closed");
                self.closed = Some(*rank);
            }
            _ => bail!("{receive:?} gives {outcome:?}, and the reference {expected:?}"),
        }
        self.reference.remove(receive);
        Ok(expected)
    }

    /// Notes that the program has given up a receive, which therefore has taken no message.
    fn give_up(&mut self, receive: Receive) -> Result<()> {
        // The callbacks that have run saw the matches as they were before.
        self.judge_callbacks()?;
        self.reference.remove(receive);
        Ok(())
    }

    /// The match of `receive`, if that message is known to have arrived.
    fn arrived_match(&self, receive: Receive) -> Option<Message> {
        self.reference.match_of(receive).filter(|&message| self.reference.has_arrived(message))
    }

    fn awaits_closing_peer(&self, receive: Receive) -> bool {
        receive.source.is_some_and(|rank| PEERS.contains(&rank) && !self.peers.contains(&rank))
    }

    /// A buffer that any message fits, even one that the reference has made longer.
    fn buffer(&self) -> Vec<u8> {
        vec![0; self.longest + 1000]
    }

    /// Overwrites a buffer that a call has given back, so that any further use of it shows. Some are
    /// kept to be checked, and the others are freed, for AddressSanitizer to watch.
    fn retire(&mut self, mut buffer: Vec<u8>) {
        buffer.fill(RETIRED);
        if self.one_in(3) {
            self.retired.push(buffer);
        }
    }

    fn check_retired_buffers(&self) -> Result<()> {
        let is_intact = |buffer: &Vec<u8>| *buffer == vec![RETIRED; buffer.len()];
        ensure!(self.retired.iter().all(is_intact), "a buffer was written after its call ended");
        Ok(())
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }
}

/// Removes any one of `items`.
fn take_any<T>(rng: &mut Rng, items: &mut Vec<T>) -> Option<T> {
    (!items.is_empty()).then(|| items.remove(rng.usize(..items.len())))
}
