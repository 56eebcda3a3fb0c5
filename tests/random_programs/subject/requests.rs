//! Steps that start, collect and give up requests and persistent requests.

use anyhow::{Result, ensure};

use super::super::api::{self, Error, Rank, Request, Status, Ticket};
use super::super::peer::Order;
use super::super::reference::Receive;
use super::{Subject, log, take_any};

impl Subject {
    pub(super) fn start_request(&mut self) -> Result<()> {
        let receive = self.post();
        let name = self.pick(&["start_recv", "start_recv", "start_recv_vec"]);
        log!(self, "{name} {receive:?}");
        let request = match name {
            "start_recv" => self.ep.start_recv(receive.from(), receive.tags, self.buffer()),
            _ => self.ep.start_recv_vec(receive.from(), receive.tags),
        };
        self.requests.push((receive, request));
        self.maybe_provide_for(receive)
    }

    pub(super) fn maybe_provide_for(&mut self, receive: Receive) -> Result<()> {
        if self.rng.bool() { self.provide_for(receive).map(drop) } else { Ok(()) }
    }

    pub(super) fn wait_for_request(&mut self) -> Result<()> {
        let Some((receive, mut request)) = self.any_request() else { return Ok(()) };
        let outcome = self.wait_in("wait", receive, |ep| ep.wait(&mut request))?;
        self.collect_or_keep(receive, request, outcome)
    }

    pub(super) fn test_request(&mut self) -> Result<()> {
        let Some((receive, mut request)) = self.any_request() else { return Ok(()) };
        let (name, timeout) = (self.pick(&["test", "wait_timeout", "wait_any"]), self.short_time());
        log!(self, "{name} {receive:?}");
        let outcome = match name {
            "test" => self.ep.test(&mut request),
            "wait_timeout" => self.ep.wait_timeout(&mut request, timeout),
            // This takes no outcome, so the request can still be given up.
            _ => self.ep.wait_any(&[&request], Some(timeout)).map(|_| None),
        };
        self.collect_or_keep(receive, request, outcome.transpose())
    }

    /// It collects those that finish in time.
    pub(super) fn wait_for_all_requests(&mut self) -> Result<()> {
        let (receives, mut requests): (Vec<_>, Vec<_>) = self.requests.drain(..).unzip();
        let timeout = self.short_time();
        log!(self, "wait_all {receives:?}");
        let summary = self.ep.wait_all(&mut requests, Some(timeout));
        for (receive, mut request) in receives.into_iter().zip(requests) {
            let outcome = request.buffer().is_some().then(|| self.ep.wait(&mut request));
            self.collect_or_keep(receive, request, outcome)?;
        }
        let is_true = summary.as_ref().is_ok_and(|&all| all == self.requests.is_empty());
        ensure!(is_true || self.closed.is_some(), "wait_all gives {summary:?}");
        Ok(())
    }

    pub(super) fn cancel_request(&mut self) -> Result<()> {
        let Some((receive, mut request)) = self.any_request() else { return Ok(()) };
        if !self.cancel(receive, request.ticket())? {
            return self.collect_or_keep(receive, request, None);
        }
        ensure!(self.ep.wait(&mut request) == Err(Error::Cancelled), "{receive:?} goes on");
        let buffer = request.buffer().unwrap_or_default();
        ensure!(buffer == vec![0; buffer.len()], "{receive:?} has written to its buffer");
        Ok(())
    }

    pub(super) fn drop_request(&mut self) -> Result<()> {
        let Some((receive, request)) = self.any_request() else { return Ok(()) };
        log!(self, "drop {receive:?}");
        drop(request);
        self.give_up_and_check_sender(receive)
    }

    pub(super) fn put_back_request(&mut self) -> Result<()> {
        let Some((receive, mut request)) = self.any_request() else { return Ok(()) };
        log!(self, "put_back {receive:?}");
        ensure!(self.ep.put_back(&mut request)?, "{receive:?} cannot be put back");
        self.give_up_and_check_sender(receive)?;
        ensure!(self.ep.wait(&mut request) == Err(Error::Cancelled), "{receive:?} goes on");
        self.retire(request.into_buffer().unwrap_or_default());
        Ok(())
    }

    pub(super) fn start_persistent(&mut self) -> Result<()> {
        let receive = self.post();
        log!(self, "persistent_recv and start {receive:?}");
        let mut request = self.ep.persistent_recv(receive.from(), receive.tags, self.buffer())?;
        self.ep.start(&mut request)?;
        self.persistent.push((receive, request));
        self.maybe_provide_for(receive)
    }

    /// One that has finished is started again.
    pub(super) fn end_persistent(&mut self) -> Result<()> {
        let Some((receive, mut request)) = take_any(&mut self.rng, &mut self.persistent) else {
            return Ok(());
        };
        let mut outcome = None;
        if self.rng.bool() {
            outcome = self.wait_in("finish", receive, |ep| ep.finish(&mut request))?;
        }
        let Some(outcome) = outcome else {
            log!(self, "drop {receive:?}");
            drop(request);
            return self.give_up(receive);
        };
        self.collect(receive, outcome, request.buffer().unwrap_or_default())?;
        let receive = self.reference.post(receive.source, receive.tags, false);
        log!(self, "start it again as {receive:?}");
        self.ep.start(&mut request)?;
        self.persistent.push((receive, request));
        Ok(())
    }

    /// Returns whether it worked, which it must until the receive has matched, and not afterwards.
    pub(super) fn cancel(&mut self, receive: Receive, ticket: Ticket) -> Result<bool> {
        log!(self, "cancel {receive:?}");
        if self.ep.cancel(ticket)? {
            let matched = self.arrived_match(receive);
            ensure!(matched.is_none(), "{receive:?} is cancelled, and has matched {matched:?}");
            self.give_up(receive)?;
            return Ok(true);
        }
        match self.reference.match_of(receive) {
            Some(message) => self.reference.note_arrival(message),
            None => ensure!(self.awaits_closing_peer(receive), "{receive:?} cannot be cancelled"),
        }
        Ok(false)
    }

    /// A synchronous send that has been matched completes, even if its receive is given up.
    fn give_up_and_check_sender(&mut self, receive: Receive) -> Result<()> {
        let matched = self.arrived_match(receive).filter(|message| message.is_synchronous);
        self.give_up(receive)?;
        if let Some(message) = matched.filter(|it| self.peers.contains(&Rank(it.source))) {
            log!(self, "wait until the send of {message:?} has completed");
            self.order(Rank(message.source), &Order::Complete(message))?;
            self.await_peer(Rank(message.source))?;
        }
        Ok(())
    }

    pub(super) fn any_request(&mut self) -> Option<(Receive, Request<u8>)> {
        take_any(&mut self.rng, &mut self.requests)
    }

    pub(super) fn collect_or_keep(
        &mut self,
        receive: Receive,
        request: Request<u8>,
        outcome: Option<api::Result<Status>>,
    ) -> Result<()> {
        let Some(outcome) = outcome else {
            self.requests.push((receive, request));
            return Ok(());
        };
        self.collect(receive, outcome, request.buffer().unwrap_or_default())
    }
}
