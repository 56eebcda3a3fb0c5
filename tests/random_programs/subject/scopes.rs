//! The step that runs a scope of receives, and ends it in each way that a scope can end.

use anyhow::{Result, bail, ensure};

use super::super::api::{self, Error, Scope, Status, Ticket};
use super::super::reference::{Message, Receive};
use super::super::{SUBJECT, panic_as_planned};
use super::{Subject, log};

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Succeeds,
    Fails,
    Panics,
    IsInterrupted,
}

/// What the body does about a receive once all have been posted.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Leave,
    Test,
    Wait,
}

/// One receive of a scope.
struct Part {
    receive: Receive,
    action: Action,
    /// What the body's test or wait has given.
    outcome: Option<api::Result<Status>>,
}

impl Subject {
    pub(super) fn run_scope(&mut self) -> Result<()> {
        let end = self.pick(&[End::Succeeds, End::Fails, End::Panics, End::IsInterrupted]);
        let mut parts = self.plan_scope(end)?;
        let mut buffers: Vec<_> = parts.iter().map(|_| self.buffer()).collect();
        let polls = self.pick(&[0, 0, 1, 5]);
        let interruption =
            if end == End::IsInterrupted { self.plan_interruption()? } else { Default::default() };
        let plan: Vec<_> = parts.iter().map(|part| (part.receive, part.action)).collect();
        log!(self, "a scope of {plan:?} polls {polls} times, and {end:?}");

        let outcome = interruption.during(|| {
            self.ep.scope(|scope| {
                let tickets = post_all(scope, &parts, &mut buffers)?;
                (0..polls).try_for_each(|_| scope.progress().map(drop))?;
                parts.iter_mut().zip(tickets).for_each(|(part, ticket)| part.act(scope, ticket));
                match end {
                    End::Succeeds | End::IsInterrupted => Ok(()),
                    End::Fails => Err(Error::Cancelled),
                    End::Panics => panic_as_planned(),
                }
            })
        });
        let end = match (end, outcome) {
            (End::Succeeds | End::IsInterrupted, Some(Ok(()))) => End::Succeeds,
            (End::Fails, Some(Err(Error::Cancelled))) => end,
            (End::Panics | End::IsInterrupted, None) => end,
            (_, outcome) => bail!("the scope gives {outcome:?}"),
        };
        self.judge_scope(end, parts, buffers)
    }

    fn plan_scope(&mut self, end: End) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for _ in 0..self.rng.usize(1..4) {
            let receive = self.post();
            // The hook's error would end one of the body's waits, and not the scope's.
            let may_act = end != End::IsInterrupted && self.rng.bool();
            let action =
                if may_act { self.pick(&[Action::Test, Action::Wait]) } else { Action::Leave };
            let needs_match = end == End::Succeeds
                || action == Action::Wait
                || receive.source == Some(SUBJECT)
                || !self.one_in(3);
            if self.awaits_closing_peer(receive) || needs_match && !self.provide_for(receive)? {
                self.reference.remove(receive);
            } else {
                parts.push(Part { receive, action, outcome: None });
            }
        }
        Ok(parts)
    }

    fn judge_scope(&mut self, end: End, parts: Vec<Part>, buffers: Vec<Vec<u8>>) -> Result<()> {
        // Whether these have taken their messages depends on how far they had got.
        let mut undecided = Vec::new();
        let matches: Vec<_> = parts.iter().map(|it| self.reference.match_of(it.receive)).collect();
        let had_arrived: Vec<_> = parts.iter().map(|it| self.arrived_match(it.receive)).collect();
        for (nth, (part, buffer)) in parts.into_iter().zip(buffers).enumerate() {
            let has_finished =
                end == End::Succeeds || end == End::Fails && had_arrived[nth].is_some();
            let implied = matches[nth].filter(|_| has_finished).map(|it| Ok(it.status()));
            match part.outcome.or(implied) {
                Some(outcome) => self.collect(part.receive, outcome, &buffer)?,
                None => {
                    undecided.push((part.receive, matches[nth].map(|it| (it, it.is_in(&buffer)))))
                }
            }
            self.retire(buffer);
        }
        undecided.iter().try_for_each(|&(receive, _)| self.give_up(receive))?;
        let mut undecided: Vec<_> = undecided.into_iter().filter_map(|(_, it)| it).collect();
        undecided.sort_by_key(|(message, _)| message.number);
        undecided.into_iter().try_for_each(|(message, is_whole)| self.find(message, is_whole))
    }

    /// Checks that a message which a scope had matched is either in its buffer, or still queued.
    /// No older message with its source and tag is queued, or the scope would have matched that.
    fn find(&mut self, message: Message, is_in_buffer: bool) -> Result<()> {
        self.await_arrivals()?;
        let Status { source, tag, .. } = message.status();
        if self.ep.try_probe(source, tag).ok().flatten() != Some(message.status()) {
            ensure!(is_in_buffer, "{message:?} is neither queued nor in the scope's buffer");
            log!(self, "  the scope has received {message:?}");
            self.reference.take(message);
            return Ok(());
        }
        let receive = self.reference.post(Some(source), tag.into(), false);
        log!(self, "recv_vec {receive:?}, for a message that the scope has left");
        let (bytes, status) = self.ep.recv_vec(source, tag)?;
        self.collect(receive, Ok(status), &bytes)
    }
}

fn post_all<'buffers>(
    scope: &mut Scope<'_, 'buffers>,
    parts: &[Part],
    buffers: &'buffers mut [Vec<u8>],
) -> api::Result<Vec<Ticket>> {
    let post =
        |(part, buffer): (&Part, _)| scope.recv(part.receive.from(), part.receive.tags, buffer);
    parts.iter().zip(buffers).map(post).collect()
}

impl Part {
    fn act(&mut self, scope: &mut Scope<'_, '_>, ticket: Ticket) {
        self.outcome = match self.action {
            Action::Leave => None,
            Action::Test => scope.test(ticket).transpose(),
            Action::Wait => Some(scope.wait(ticket)),
        };
    }
}
