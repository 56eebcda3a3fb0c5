//! Steps that make blocking receives, probes and claims.

use anyhow::{Result, ensure};

use super::super::api::{self, Claim, Error, Scatter, Status, Tag, Tags};
use super::super::reference::Receive;
use super::{Subject, log, take_any};

impl Subject {
    pub(super) fn receive(&mut self) -> Result<()> {
        let (receive, mut buffer) = (self.post(), self.buffer());
        let (from, tags) = (receive.from(), receive.tags);
        let name = self.pick(&["recv", "recv", "scattered recv", "recv_vec", "recv_view"]);
        let cut = self.rng.usize(..self.longest);
        let outcome = self.wait_in(name, receive, |ep| {
            let status;
            (buffer, status) = match name {
                "recv" => return ep.recv(from, tags, &mut buffer),
                "scattered recv" => {
                    let (front, back) = buffer.split_at_mut(cut);
                    return ep.recv(from, tags, &mut Scatter::new().and(front).and(back));
                }
                "recv_vec" => ep.recv_vec(from, tags)?,
                _ => ep.recv_view(from, tags).map(|view| (view.to_vec(), view.status()))?,
            };
            Ok(status)
        })?;
        match outcome {
            Some(outcome) => self.collect(receive, outcome, &buffer)?,
            None => self.give_up(receive)?,
        }
        self.retire(buffer);
        Ok(())
    }

    /// If the send fails, the receive is given up.
    pub(super) fn send_and_receive(&mut self) -> Result<()> {
        let Some(receive) = self.post_and_provide()? else { return Ok(()) };
        let (from, tags, mut buffer) = (receive.from(), receive.tags, self.buffer());
        if let Some(closed) = self.closed {
            log!(self, "send_recv {receive:?}, with a send to the closed rank");
            let outcome = self.ep.send_recv(closed, Tag(0), b"late", from, tags, &mut buffer);
            ensure!(matches!(outcome, Err(Error::PeerClosed { .. })), "it gives {outcome:?}");
            self.give_up(receive)?;
        } else {
            let (peer, message) = self.announce_message()?;
            log!(self, "send_recv {receive:?}, with {} bytes for rank {peer}", message.len);
            let (tag, bytes) = (Tag(message.tag), message.bytes());
            let outcome = self.ep.send_recv(peer, tag, &bytes, from, tags, &mut buffer);
            self.collect(receive, outcome, &buffer)?;
        }
        self.retire(buffer);
        Ok(())
    }

    pub(super) fn probe(&mut self) -> Result<()> {
        let receive = self.post();
        let (from, tags) = (receive.from(), receive.tags);
        let (mut start, mut claim) = (vec![0; self.rng.usize(..=self.longest)], None);
        let name = self.pick(&["probe", "peek", "claim"]);
        let outcome = self.wait_in(name, receive, |ep| match name {
            "probe" => ep.probe(from, tags),
            "peek" => ep.peek(from, tags, &mut start),
            _ => Ok(claim.insert(ep.claim(from, tags)?).status()),
        })?;
        if name == "peek" && matches!(outcome, Some(Ok(_))) {
            let is_right = self.reference.match_of(receive).is_some_and(|it| it.is_in(&start));
            ensure!(is_right, "{receive:?} peeks at the wrong bytes");
        }
        self.retire(start);
        match outcome {
            Some(outcome) => self.judge_probe(receive, outcome, claim),
            None => self.give_up(receive),
        }
    }

    pub(super) fn probe_without_waiting(&mut self) -> Result<()> {
        let (receive, mut claim) = (self.post(), None);
        let (from, tags) = (receive.from(), receive.tags);
        let name = self.pick(&["try_probe", "try_claim"]);
        log!(self, "{name} {receive:?}");
        let outcome = match name {
            "try_probe" => self.ep.try_probe(from, tags),
            _ => self.ep.try_claim(from, tags).map(|it| Some(claim.insert(it?).status())),
        };
        if let Some(outcome) = outcome.transpose() {
            return self.judge_probe(receive, outcome, claim);
        }
        let missed = self.arrived_match(receive);
        ensure!(missed.is_none(), "{receive:?} finds nothing, and the reference {missed:?}");
        self.give_up(receive)
    }

    pub(super) fn judge_probe(
        &mut self,
        receive: Receive,
        outcome: api::Result<Status>,
        claim: Option<Claim>,
    ) -> Result<()> {
        if let Some((message, claim)) = self.observe(receive, outcome)?.zip(claim) {
            self.reference.take(message);
            self.claims.push((message, claim));
        }
        Ok(())
    }

    /// A receive that is given up leaves the message with its claim.
    pub(super) fn receive_a_claim(&mut self) -> Result<()> {
        let Some((message, claim)) = take_any(&mut self.rng, &mut self.claims) else {
            return Ok(());
        };
        if self.one_in(3) {
            log!(self, "start_recv from the claim of {message:?}, progress, and drop it");
            let request = self.ep.start_recv(&claim, Tags::ANY, self.buffer());
            self.ep.progress()?;
            drop(request);
            self.claims.push((message, claim));
            return Ok(());
        }
        log!(self, "recv_vec from the claim of {message:?}");
        let (bytes, status) = self.ep.recv_vec::<u8>(&claim, Tags::ANY)?;
        ensure!((status, bytes) == (message.status(), message.bytes()), "it gives another message");
        Ok(())
    }
}
