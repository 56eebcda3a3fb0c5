//! Steps with callbacks and subscriptions. A callback only reports what it gets, to be judged later.

use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Result, bail, ensure};

use super::super::api::{self, Rank, Status, Ticket, View};
use super::super::reference::Receive;
use super::super::system;
use super::{Subject, log, take_any};

pub struct Callbacks {
    sender: Sender<Report>,
    reports: Receiver<Report>,
    /// The receives that have a callback, and the subscriptions. Some may have ended.
    attached: Vec<(Receive, Ticket)>,
    subscriptions: Vec<(Receive, Ticket)>,
    /// The receive whose callback has yet to hear that it was cancelled.
    cancelled: Option<Receive>,
}

enum Report {
    /// The last that a receive or a subscription has to say.
    End(Receive, api::Result<Status>, Vec<u8>),
    /// A subscription's next message.
    Next(Receive, Status, Vec<u8>),
}

impl Callbacks {
    pub fn new() -> Self {
        let (sender, reports) = channel();
        Self { sender, reports, attached: Vec::new(), subscriptions: Vec::new(), cancelled: None }
    }
}

impl Subject {
    pub(super) fn attach_callback(&mut self) -> Result<()> {
        let Some((receive, request)) = self.any_request() else { return Ok(()) };
        log!(self, "on_complete {receive:?}");
        let sender = self.callbacks.sender.clone();
        let ticket = self.ep.on_complete(request, move |_, outcome, buffer| {
            let _ = sender.send(Report::End(receive, outcome, buffer));
        })?;
        self.callbacks.attached.push((receive, ticket));
        Ok(())
    }

    pub(super) fn subscribe(&mut self) -> Result<()> {
        // More would take most messages from the other steps.
        if !self.callbacks.subscriptions.is_empty() {
            return self.unsubscribe();
        }
        let (source, tags) = self.any_pattern();
        let receive = self.reference.post(source, tags, true);
        log!(self, "subscribe {receive:?}");
        let sender = self.callbacks.sender.clone();
        let ticket = self.ep.subscribe(receive.from(), tags, move |_, next| {
            let _ = sender.send(next.map_or_else(
                |error| Report::End(receive, Err(error), Vec::new()),
                |view: View<u8>| Report::Next(receive, view.status(), view.to_vec()),
            ));
        })?;
        self.callbacks.subscriptions.push((receive, ticket));
        self.maybe_provide_for(receive)
    }

    /// The messages that it has matched are still handed over.
    pub(super) fn unsubscribe(&mut self) -> Result<()> {
        let Some((receive, ticket)) = take_any(&mut self.rng, &mut self.callbacks.subscriptions)
        else {
            return Ok(());
        };
        self.await_arrivals()?;
        log!(self, "cancel {receive:?}");
        let is_cancelled = self.ep.cancel(ticket)?;
        // One whose peer has closed ends by itself, with an error.
        ensure!(is_cancelled || self.awaits_closing_peer(receive), "it cannot be cancelled");
        self.poll_while(|it| match is_cancelled {
            true => it.reference.match_of(receive).is_some(),
            false => it.reference.is_posted(receive),
        })?;
        self.give_up(receive)
    }

    /// Cancels each receive that has a callback, or else waits until that has run.
    pub(super) fn end_callbacks(&mut self) -> Result<()> {
        self.unsubscribe()?;
        for (receive, ticket) in std::mem::take(&mut self.callbacks.attached) {
            self.judge_callbacks()?;
            if !self.reference.is_posted(receive) {
                continue;
            } else if self.cancel(receive, ticket)? {
                self.callbacks.cancelled = Some(receive);
            }
            self.poll_while(|it| {
                it.reference.is_posted(receive) || it.callbacks.cancelled.is_some()
            })?;
        }
        Ok(())
    }

    fn poll_while(&mut self, is_unfinished: impl Fn(&Self) -> bool) -> Result<()> {
        self.judge_callbacks()?;
        while is_unfinished(self) {
            if !self.ep.progress()? {
                system::poll([], self.short_time());
            }
            self.judge_callbacks()?;
        }
        Ok(())
    }

    pub(super) fn judge_callbacks(&mut self) -> Result<()> {
        while let Ok(report) = self.callbacks.reports.try_recv() {
            match report {
                Report::End(receive, Err(api::Error::Cancelled), _)
                    if self.callbacks.cancelled.take_if(|it| *it == receive).is_some() => {}
                Report::End(receive, outcome, buffer) => self.collect(receive, outcome, &buffer)?,
                Report::Next(receive, status, bytes) => self.judge_next(receive, status, &bytes)?,
            }
        }
        Ok(())
    }

    /// A subscription keeps only each source's messages in order.
    fn judge_next(&mut self, receive: Receive, status: Status, bytes: &[u8]) -> Result<()> {
        let matches = self.reference.matches(receive);
        match matches.into_iter().find(|message| Rank(message.source) == status.source) {
            Some(message) if message.status() == status && message.bytes() == bytes => {
                log!(self, "  {receive:?} gives {message:?}");
                self.reference.take(message);
                Ok(())
            }
            expected => bail!("{receive:?} gives {status:?}, and the reference {expected:?}"),
        }
    }
}
