//! How a program ends. Unless it drains its messages, it leaves with all that is still under way.

use anyhow::{Result, bail, ensure};

use super::super::api::{Error, Rank, Source, Tag, Tags};
use super::super::peer::Order;
use super::super::program::Ending;
use super::super::{SUBJECT, drop_in_a_panic};
use super::futures::Tasks;
use super::traffic::TAGS;
use super::{Subject, log};

impl Subject {
    pub(super) fn prepare_for(&mut self, ending: Ending) -> Result<()> {
        log!(self, "the ending is {ending:?}");
        if matches!(ending, Ending::Drain | Ending::PeerPanics) {
            self.give_up_everything()?;
            if ending == Ending::PeerPanics {
                self.outlive_a_peer()?;
            }
            self.receive_the_rest()?;
        }
        self.check_retired_buffers()
    }

    pub(super) fn leave(mut self, ending: Ending) -> Result<()> {
        if ending == Ending::Panic {
            drop_in_a_panic(self);
            return Ok(());
        }
        // Whichever handle closes last closes the endpoint.
        let is_awaited = self.rng.bool();
        let close = |tasks: Option<Tasks>| tasks.map_or(Ok(()), |it| it.close(is_awaited));
        if self.one_in(3) {
            close(self.tasks.take())?;
        }
        match self.ep.close().and(close(self.tasks)) {
            // A synchronous send to this rank itself can have no receive any more.
            Err(Error::Undelivered { first, .. })
                if ending == Ending::Close && first.iter().all(|send| send.to == SUBJECT) =>
            {
                Ok(())
            }
            outcome => Ok(outcome?),
        }
    }

    fn give_up_everything(&mut self) -> Result<()> {
        while !self.requests.is_empty() {
            self.drop_request()?;
        }
        while let Some((receive, request)) = self.persistent.pop() {
            log!(self, "drop {receive:?}");
            drop(request);
            self.give_up(receive)?;
        }
        while self.tasks.as_ref().is_some_and(|tasks| !tasks.receives.is_empty()) {
            self.drop_future()?;
        }
        while !self.claims.is_empty() {
            self.receive_a_claim()?;
        }
        self.end_callbacks()
    }

    /// Each message of a peer that panics is received whole and in order, or not at all.
    fn outlive_a_peer(&mut self) -> Result<()> {
        let peer = self.any_peer();
        log!(self, "rank {peer} panics");
        self.await_peer(peer)?;
        self.order(peer, &Order::Panic)?;
        let mut sent = self.reference.messages().to_vec();
        sent.retain(|message| Rank(message.source) == peer);
        for message in sent {
            match self.ep.recv_vec::<u8>(peer, Tags::ANY) {
                Ok(received) if received == (message.bytes(), message.status()) => {}
                Err(Error::PeerFailed(_)) => log!(self, "  {message:?} is lost with its sender"),
                outcome => bail!("{:?} comes in place of {message:?}", outcome.map(|it| it.1)),
            }
            self.reference.take(message);
        }
        // A probe from any rank reports the failure once, and later receives go on.
        let outcome = self.ep.probe(Source::Any, Tag(TAGS));
        ensure!(matches!(outcome, Err(Error::PeerFailed(_))), "a probe gives {outcome:?}");
        self.peers.retain(|&other| other != peer);
        Ok(())
    }

    fn receive_the_rest(&mut self) -> Result<()> {
        // A message that has been lost then shows at once, and not as a hang.
        self.await_arrivals()?;
        while !self.reference.messages().is_empty() {
            let receive = self.reference.post(None, Tags::ANY, false);
            log!(self, "try_probe and recv_vec {receive:?}");
            let found = self.ep.try_probe(Source::Any, Tags::ANY)?;
            ensure!(found.is_some(), "{:?} is lost", self.reference.messages());
            let received = self.ep.recv_vec(Source::Any, Tags::ANY);
            self.collect_vector(receive, received)?;
        }
        self.peers.clone().into_iter().try_for_each(|peer| self.await_peer(peer))?;
        let found = self.ep.try_probe(Source::Any, Tags::ANY)?;
        ensure!(found.is_none(), "{found:?} is left, which has been received already");
        let snapshot = self.ep.snapshot()?;
        let is_empty = snapshot.unexpected_count == 0 && snapshot.unexpected_bytes == 0;
        ensure!(is_empty, "the budget is still in use:\n{snapshot}");
        self.judge_callbacks()
    }
}
