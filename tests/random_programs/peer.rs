//! The ranks that do as the subject orders. Orders and their answers travel in a group of their own.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::api::{Endpoint, Error, Group, Request, Tag, TransportKind};
use super::program::Ending;
use super::reference::Message;
use super::{SUBJECT, drop_in_a_panic, system};

/// The tag of orders and of their answers.
pub const CONTROL: Tag = Tag(0);

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Make no call for this long.
    Sleep(Duration),
    Send(Message, Style),
    /// Wait until the send of this message has completed, if its request was kept.
    Complete(Message),
    Receive(Message),
    /// Post a receive for a message that the subject may withdraw.
    StartReceive(Message),
    /// End that receive, which must get the message if its send has succeeded.
    EndReceive {
        is_sent: bool,
    },
    /// Send an empty answer, which arrives after every earlier message.
    Answer,
    Close,
    Panic,
}

/// What a peer does with a send.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Style {
    Keep,
    Drop,
    /// It tries to cancel the send, and sends again if that works.
    Cancel,
    /// It sends a loan instead, if that completes at once.
    Lend,
}

struct Peer {
    ep: Endpoint,
    control: Group,
    sends: Vec<(Message, Request<u8>)>,
    receive: Option<(Message, Request<u8>)>,
}

pub fn run(ending: Ending, ep: Endpoint, control: Group) -> Result<()> {
    let mut peer = Peer { ep, control, sends: Vec::new(), receive: None };
    let is_subject_gone = |error: &Error| match error {
        Error::PeerFailed(failure) => failure.rank == SUBJECT && ending == Ending::Panic,
        Error::PeerClosed { rank, .. } => *rank == SUBJECT && ending != Ending::Panic,
        _ => false,
    };
    // A subject that does not drain its messages fails the sends that it leaves.
    let is_excused = |error: &Error| {
        matches!(ending, Ending::Close | Ending::Panic)
            && match error {
                Error::Undelivered { first, .. } => {
                    first.iter().all(|send| is_subject_gone(&send.reason))
                }
                error => is_subject_gone(error),
            }
    };

    let mut outcomes = Vec::new();
    match peer.obey() {
        Ok(Order::Panic) => {
            drop_in_a_panic(peer);
            return Ok(());
        }
        Ok(_) => {}
        Err(error) if error.downcast_ref().is_some_and(is_subject_gone) => {
            outcomes.extend(peer.sends.iter_mut().map(|(_, send)| peer.ep.wait(send).map(drop)));
        }
        Err(error) => {
            drop_in_a_panic(peer);
            return Err(error);
        }
    }
    outcomes.push(peer.ep.close());
    let mut errors = outcomes.into_iter().filter_map(Result::err);
    errors.find(|error| !is_excused(error)).map_or(Ok(()), |error| Err(error.into()))
}

impl Peer {
    /// Returns the order to leave.
    fn obey(&mut self) -> Result<Order> {
        loop {
            match self.ep.recv_value(self.control.at(SUBJECT), CONTROL)?.0 {
                Order::Sleep(time) => system::poll([], time),
                Order::Send(message, style) => self.send(message, style)?,
                Order::Complete(message) => {
                    for (_, send) in self.sends.iter_mut().filter(|send| send.0 == message) {
                        self.ep.wait(send)?;
                    }
                }
                Order::Receive(message) => {
                    let bytes = match self.ep.recv_vec::<u8>(SUBJECT, Tag(message.tag)) {
                        Err(error @ Error::PeerFailed(_)) => return Err(error.into()),
                        received => received.map(|(bytes, _)| bytes),
                    };
                    ensure!(bytes == Ok(message.bytes()), "{message:?} is lost or damaged");
                }
                Order::StartReceive(message) => {
                    let receive = self.ep.start_recv_vec(SUBJECT, Tag(message.tag));
                    self.receive = Some((message, receive));
                }
                Order::EndReceive { is_sent } => self.end_receive(is_sent)?,
                Order::Answer => self.ep.send(self.control.at(SUBJECT), CONTROL, b"")?,
                order @ (Order::Close | Order::Panic) => return Ok(order),
            }
        }
    }

    fn end_receive(&mut self, is_sent: bool) -> Result<()> {
        let (message, mut receive) = self.receive.take().expect("the subject has had one started");
        self.ep.cancel(&receive)?;
        match self.ep.wait(&mut receive) {
            Ok(_) => ensure!(receive.buffer() == Some(&message.bytes()), "{message:?} is damaged"),
            Err(Error::Cancelled | Error::Withdrawn { .. }) if !is_sent => {}
            Err(error) if is_sent => bail!("{message:?} is lost: {error}"),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn send(&mut self, message: Message, style: Style) -> Result<()> {
        let is_local = self.ep.transport(SUBJECT)? == Some(TransportKind::Shm);
        if matches!(style, Style::Lend) && is_local && !message.is_synchronous {
            let mut loan = self.ep.loan(message.len)?;
            loan.copy_from_slice(&message.bytes());
            return Ok(self.ep.send_loan(SUBJECT, Tag(message.tag), loan)?);
        }
        let mut send = start_send(&mut self.ep, message);
        match style {
            Style::Drop => drop(send),
            Style::Cancel if self.ep.cancel(&send)? => {
                ensure!(self.ep.wait(&mut send) == Err(Error::Cancelled), "{message:?} goes on");
                self.send(message, Style::Keep)?;
            }
            Style::Keep | Style::Cancel | Style::Lend => self.sends.push((message, send)),
        }
        Ok(())
    }
}

/// Starts to send `message` to the subject.
pub fn start_send(ep: &mut Endpoint, message: Message) -> Request<u8> {
    if message.is_synchronous {
        ep.start_ssend(SUBJECT, Tag(message.tag), message.bytes())
    } else {
        ep.start_send(SUBJECT, Tag(message.tag), message.bytes())
    }
}
