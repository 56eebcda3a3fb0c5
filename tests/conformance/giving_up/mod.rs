//! A receive whose outcome the program never took has taken no message, and the order is as if it
//! had never been posted.
//!
//! This file has the kinds of message and the ways to give up, which most tests try in every pairing.

mod displacing;
mod hooks;
mod owners;
mod requests;
mod scopes;

use nearwire::{Persistent, Request, Ticket};

use crate::prelude::*;

/// How a message travels.
#[derive(Clone, Copy, Debug)]
enum Message {
    Standard(usize),
    Synchronous(usize),
    Loan(usize),
}

/// One for each protocol: empty, short, one frame, several frames, rendezvous, acknowledged, and lent.
const MESSAGES: [Message; 8] = [
    Message::Standard(0),
    Message::Standard(8),
    Message::Standard(1000),
    Message::Standard(60 * KIB),
    Message::Standard(MIB + 3),
    Message::Synchronous(8),
    Message::Loan(100),
    Message::Loan(20 * KIB),
];

impl Message {
    fn len(self) -> usize {
        let (Self::Standard(len) | Self::Synchronous(len) | Self::Loan(len)) = self;
        len
    }

    /// Starts to send `payload(seed, len)`. A flush reports its failure.
    fn post(self, ep: &mut Endpoint, to: Rank, tag: Tag, seed: usize) -> Result<()> {
        let data = payload(seed, self.len());
        match self {
            Self::Standard(_) => post(ep, to, tag, data),
            Self::Synchronous(_) => drop(ep.start_ssend(to, tag, data)),
            Self::Loan(len) => {
                let mut loan = ep.loan(len)?;
                loan.copy_from_slice(&data);
                // Another node gets a copy, and `send_loan` may then wait for the receive.
                if ep.transport(to)? == Some(nearwire::TransportKind::Shm) {
                    ep.send_loan(to, tag, loan)?;
                } else {
                    post(ep, to, tag, data);
                }
            }
        }
        Ok(())
    }
}

/// How a program gives up a receive that it has started.
#[derive(Clone, Copy, Debug)]
enum Way {
    Drop,
    DropVector,
    DropPersistent,
    PutBack,
    PutBackVector,
}

const WAYS: [Way; 5] =
    [Way::Drop, Way::DropVector, Way::DropPersistent, Way::PutBack, Way::PutBackVector];

/// A receive that is going to be given up.
enum Unwanted {
    Dropped(Request<u8>),
    Persistent(Persistent<u8>),
    PutBack(Request<u8>),
}

impl Way {
    fn start(
        self,
        ep: &mut Endpoint,
        from: impl Into<Source<'static>>,
        tags: impl Into<Tags>,
        len: usize,
    ) -> Result<Unwanted> {
        Ok(match self {
            Self::Drop => Unwanted::Dropped(ep.start_recv(from, tags, vec![0; len])),
            Self::DropVector => Unwanted::Dropped(ep.start_recv_vec(from, tags)),
            Self::PutBack => Unwanted::PutBack(ep.start_recv(from, tags, vec![0; len])),
            Self::PutBackVector => Unwanted::PutBack(ep.start_recv_vec(from, tags)),
            Self::DropPersistent => {
                let mut receive = ep.persistent_recv(from, tags, vec![0; len])?;
                ep.start(&mut receive)?;
                Unwanted::Persistent(receive)
            }
        })
    }
}

impl Unwanted {
    fn give_up(self, ep: &mut Endpoint) -> Result<()> {
        if let Self::PutBack(mut receive) = self {
            assert!(ep.put_back(&mut receive)?, "it was not put back");
            assert_eq!(ep.wait(&mut receive), Err(Error::Cancelled));
        }
        Ok(())
    }
}

impl AsRef<Ticket> for Unwanted {
    fn as_ref(&self) -> &Ticket {
        match self {
            Self::Dropped(receive) | Self::PutBack(receive) => receive.as_ref(),
            Self::Persistent(receive) => receive.as_ref(),
        }
    }
}

/// Waits until `receive` has finished, and leaves its outcome uncollected.
fn let_finish(ep: &mut Endpoint, receive: impl AsRef<Ticket>) -> Result<()> {
    ep.wait_any(&[receive], None).map(drop)
}

/// Waits for `receive`, which must get `payload(seed, len)`.
#[track_caller]
fn assert_gets(ep: &mut Endpoint, mut receive: Request<u8>, seed: usize, len: usize) -> Result<()> {
    let status = ep.wait(&mut receive)?;
    assert_payload(&receive.buffer().unwrap()[..status.len], seed, len);
    Ok(())
}

/// Plays a scenario once for each case. Every send must complete, and every message be received.
fn for_each<C: Copy + std::fmt::Debug>(
    job: Job,
    cases: &[C],
    sender: impl Fn(&mut Endpoint, Rank, C) -> Result<()>,
    receiver: impl Fn(&mut Endpoint, Rank, C) -> Result<()>,
) {
    job.pair(
        |ep, to| {
            cases.iter().try_for_each(|&case| {
                hear(ep, to)?;
                sender(ep, to, case)?;
                ep.flush()?;
                signal(ep, to)
            })
        },
        |ep, from| {
            cases.iter().try_for_each(|&case| {
                // Should the test fail, the last such line says in which case.
                eprintln!("from rank {from}: {case:?}");
                signal(ep, from)?;
                receiver(ep, from, case)?;
                hear(ep, from)?;
                assert_eq!(ep.try_probe(from, Tags::ANY)?, None, "a message came twice");
                Ok(())
            })
        },
    );
}

/// Every pairing of a kind of message with a way to give up.
fn pairings() -> Vec<(Message, Way)> {
    MESSAGES.into_iter().flat_map(|message| WAYS.map(|way| (message, way))).collect()
}

/// Posts a message for each of `tags`, whose index is its seed, and then signals.
fn post_all(ep: &mut Endpoint, to: Rank, message: Message, tags: &[Tag]) -> Result<()> {
    tags.iter().enumerate().try_for_each(|(seed, &tag)| message.post(ep, to, tag, seed))?;
    signal(ep, to)
}

/// Matches `DATA` and `OTHER`, and no signal.
fn either_tag() -> Tags {
    Tags::masked(Tag(0), !(DATA.0 | OTHER.0))
}
