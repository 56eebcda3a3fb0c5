//! Steps in which the subject sends, and a peer checks what comes.

use anyhow::{Result, ensure};

use super::super::api::{Error, Rank, Tag};
use super::super::peer::Order;
use super::super::reference::Message;
use super::super::{SUBJECT, panic_as_planned};
use super::{Subject, log};

impl Subject {
    pub(super) fn send_to_a_peer(&mut self) -> Result<()> {
        let (peer, message) = self.announce_message()?;
        let (tag, bytes) = (Tag(message.tag), message.bytes());
        let call = self.pick(&["send", "ssend", "request", "scope", "persistent", "future"]);
        log!(self, "send {} bytes to rank {peer}, by {call}", message.len);
        match call {
            "send" => self.ep.send(peer, tag, &bytes)?,
            "ssend" => self.ep.ssend(peer, tag, &bytes)?,
            "request" => drop(self.ep.start_send(peer, tag, bytes.clone())),
            "scope" => self.ep.scope(|scope| scope.send(peer, tag, &bytes).map(drop))?,
            "persistent" => {
                let mut send = self.ep.persistent_send(peer, tag, bytes.clone())?;
                self.ep.start(&mut send)?;
                if self.rng.bool() {
                    self.ep.finish(&mut send)?;
                }
            }
            _ => self.send_in_a_task(peer, tag, bytes.clone())?,
        }
        self.retire(bytes);
        Ok(())
    }

    /// The peer gets all of the message or none, and the buffer is free at once.
    pub(super) fn withdraw_a_send(&mut self) -> Result<()> {
        let (peer, message, is_expected) = (self.any_peer(), self.any_message(), self.rng.bool());
        let (tag, bytes, polls) = (Tag(message.tag), message.bytes(), self.pick(&[0, 1, 5]));
        if is_expected {
            self.order(peer, &Order::StartReceive(message))?;
        }
        // A blocking send that is not interrupted needs its receive.
        let how = self
            .pick(&["failing scope", "panicking scope", "send"][..2 + usize::from(is_expected)]);
        let interruption =
            if how == "send" { self.plan_interruption()? } else { Default::default() };
        log!(self, "send {} bytes to rank {peer} in a {how}", message.len);
        let outcome = interruption.during(|| match how {
            "send" => self.ep.send(peer, tag, &bytes),
            _ => self.ep.scope(|scope| {
                scope.send(peer, tag, &bytes)?;
                (0..polls).try_for_each(|_| scope.progress().map(drop))?;
                if how == "failing scope" { Err(Error::Cancelled) } else { panic_as_planned() }
            }),
        });
        ensure!(
            matches!(outcome, None | Some(Ok(()) | Err(Error::Cancelled))),
            "it gives {outcome:?}"
        );
        self.retire(bytes);
        if !is_expected {
            self.order(peer, &Order::StartReceive(message))?;
        }
        self.order(peer, &Order::EndReceive { is_sent: outcome == Some(Ok(())) })
    }

    /// Has a peer wait for a message, which the subject must send next.
    pub(super) fn announce_message(&mut self) -> Result<(Rank, Message)> {
        let (peer, message) = (self.any_peer(), self.any_message());
        self.order(peer, &Order::Receive(message))?;
        Ok((peer, message))
    }

    fn any_message(&mut self) -> Message {
        let (number, len) = (self.rng.usize(..1000), self.any_length());
        Message { number, source: SUBJECT.0, tag: 0, len, is_synchronous: false }
    }
}
