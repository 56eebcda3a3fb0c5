//! The one loop in which every blocking call waits.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Endpoint;
use crate::engine::{Backoff, Engine, Pause};
use crate::envelope::Pattern;
use crate::protocol::{OpId, Protocol};
use crate::{Error, Result};

/// The longest nap while waiting for something that rings no bell.
const SILENT_NAP: Duration = Duration::from_millis(2);

/// What a wait is for.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    /// Ends the sentence "rank 0 has waited 60s ..." in a stall report.
    pub what: &'static str,
    /// What a probe is looking for, since no operation shows it.
    pub pattern: Option<Pattern>,
    pub timeout: Option<Duration>,
    /// Whether the awaited thing comes about without any frame.
    pub silent: bool,
}

impl Wait {
    pub const fn new(what: &'static str, timeout: Option<Duration>) -> Self {
        Self { what, pattern: None, timeout, silent: false }
    }

    pub const fn probing(pattern: Pattern, timeout: Option<Duration>) -> Self {
        Self { pattern: Some(pattern), ..Self::new("in a probe", timeout) }
    }

    fn describe(&self) -> String {
        match self.pattern {
            None => self.what.into(),
            Some(Pattern { source: None, tags, .. }) => {
                format!("{} of any rank, {tags},", self.what)
            }
            Some(Pattern { source: Some(rank), tags, .. }) => {
                format!("{} of rank {rank}, {tags},", self.what)
            }
        }
    }
}

impl Endpoint {
    /// Polls until `ready` gives a value, or the timeout passes.
    ///
    /// `forsaken` says whether no other rank can end the wait. If no thread or callback of this
    /// one can either, an endless wait becomes an error.
    #[inline]
    pub(crate) fn wait_until<R>(
        &mut self,
        wait: Wait,
        mut ready: impl FnMut(&mut Engine) -> Option<R>,
        forsaken: impl Fn(&Engine) -> bool,
    ) -> Result<Option<R>> {
        let mut engine = self.observe()?;
        if let Some(value) = ready(&mut engine) {
            engine.stirred(true);
            return Ok(Some(value));
        }
        let deadline = wait.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut backoff = Backoff::new(engine.competition, deadline);
        let mut moved = deadline.is_some() && engine.watch_clock();
        loop {
            moved |= engine.poll();
            engine.stirred(moved);
            if engine.callbacks.any_due(&engine.protocol) {
                drop(engine);
                self.run_callbacks()?;
                (engine, moved) = (self.observe()?, true);
            }
            if let Some(value) = ready(&mut engine) {
                return Ok(Some(value));
            }
            match backoff.after(std::mem::take(&mut moved), engine.settings.stall_report) {
                Pause::Spin if !engine.has_company() => continue,
                Pause::GiveUp => return Ok(None),
                Pause::Report => engine.report_stall(&wait.describe()),
                Pause::Spin | Pause::Yield => {
                    let competition = engine.competition;
                    drop(engine);
                    let competition = competition.give_way();
                    engine = self.observe()?;
                    engine.competition = competition;
                    engine.wire.hurry();
                }
                Pause::Sleep(limit) => {
                    // No callback is due, and only another rank can make one so.
                    let no_callbacks =
                        engine.callbacks.is_empty() || engine.protocol.is_alone(None, None);
                    let unaided = no_callbacks && !engine.has_company();
                    if deadline.is_none() && unaided && forsaken(&engine) {
                        return Err(deadlock(wait));
                    }
                    if engine.nap(if wait.silent { limit.min(SILENT_NAP) } else { limit }) {
                        // Another thread is busy, and waking this one for each call would slow it.
                        backoff.stay_awake();
                    }
                }
            }
            moved = engine.watch_clock();
        }
    }

    /// Waits for an operation that nobody else will: however this ends, even by a callback's panic,
    /// the operation is gone and its buffer free.
    #[inline]
    pub(crate) fn finish<R>(
        &mut self,
        id: OpId,
        what: &'static str,
        collect: impl Fn(&mut Protocol, OpId) -> Option<Result<R>>,
    ) -> Result<R> {
        let mut guard = Abandon { endpoint: self, id };
        let outcome = guard.endpoint.wait_until(
            Wait::new(what, None),
            |engine| {
                collect(&mut engine.protocol, id)
                    .or_else(|| give_up_on_failure(engine, id).map(Err))
            },
            |engine| engine.protocol.is_forsaken(id),
        )?;
        guard.id = OpId::NONE;
        outcome.unwrap_or(Err(Error::Cancelled))
    }
}

/// Ends a pending wildcard that has a failure to report, before any message can match it.
#[inline]
pub(super) fn give_up_on_failure(engine: &mut Engine, id: OpId) -> Option<Error> {
    engine.protocol.take_failure_for(id).inspect(|_| engine.abandon(id))
}

#[cold]
fn deadlock(wait: Wait) -> Error {
    Error::Deadlock(format!("only this rank is left to end its own wait {}", wait.what).into())
}

struct Abandon<'a> {
    endpoint: &'a mut Endpoint,
    id: OpId,
}

impl Drop for Abandon<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.id != OpId::NONE
            && let Ok(mut engine) = self.endpoint.engine()
        {
            engine.abandon(self.id);
        }
    }
}
