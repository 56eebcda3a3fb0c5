//! Ending a call from within its wait: by the wait hook's error or panic, or by a callback's panic.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;

use super::super::api::{self, Endpoint, Error};
use super::super::peer::{CONTROL, Order};
use super::super::reference::Receive;
use super::super::{SUBJECT, catch_planned_panic, panic_as_planned};
use super::{Subject, log};

/// Counts down to an interruption. At zero it has happened, or is no longer wanted.
#[derive(Clone, Default)]
pub struct Interruption(Arc<AtomicU32>);

impl Interruption {
    fn after(count: u32) -> Self {
        Self(Arc::new(count.into()))
    }

    fn is_due(&self) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1)
    }

    /// Makes a call, and gives `None` if it was interrupted.
    pub fn during<R>(self, call: impl FnOnce() -> api::Result<R>) -> Option<api::Result<R>> {
        let outcome = catch_planned_panic(call);
        self.0.store(0, Relaxed);
        outcome.filter(|outcome| outcome.as_ref().err() != Some(&hook_error()))
    }
}

fn hook_error() -> Error {
    Error::Invalid("the hook has interrupted the call".into())
}

impl Subject {
    /// Makes a call that waits for `receive`, and sometimes interrupts it. Gives `None` if it did, or
    /// if the call was not made because it could not have ended.
    pub(super) fn wait_in<R>(
        &mut self,
        name: &str,
        receive: Receive,
        call: impl FnOnce(&mut Endpoint) -> api::Result<R>,
    ) -> Result<Option<api::Result<R>>> {
        let interrupts = self.one_in(4);
        // A wait for this rank itself would end as a deadlock.
        let needs_match = !interrupts || receive.source == Some(SUBJECT) || self.rng.bool();
        if needs_match && !self.provide_for(receive)? {
            return Ok(None);
        }
        let interruption = if interrupts { self.plan_interruption()? } else { Default::default() };
        log!(self, "{name} {receive:?}");
        let outcome = interruption.during(|| call(&mut self.ep));
        if outcome.is_none() {
            log!(self, "  it is interrupted");
        }
        Ok(outcome)
    }

    /// Arranges for the next call to be interrupted, if it waits for long enough.
    pub(super) fn plan_interruption(&mut self) -> Result<Interruption> {
        if self.one_in(3) { self.plan_panic_in_callback() } else { Ok(self.plan_hook()) }
    }

    fn plan_hook(&mut self) -> Interruption {
        let (count, panics) = (self.pick(&[1, 1, 2, 3, 6]), self.one_in(3));
        log!(self, "the hook will {} at its call {count}", if panics { "panic" } else { "fail" });
        let interruption = Interruption::after(count);
        let countdown = interruption.clone();
        self.ep.set_wait_hook(move |_| match countdown.is_due() {
            true if panics => panic_as_planned(),
            true => Err(hook_error()),
            false => Ok(()),
        });
        interruption
    }

    fn plan_panic_in_callback(&mut self) -> Result<Interruption> {
        let peer = self.any_peer();
        log!(self, "a callback will panic when rank {peer} answers");
        self.maybe_delay(peer)?;
        self.order(peer, &Order::Answer)?;
        let answer = self.ep.start_recv_vec::<u8>(self.control.at(peer), CONTROL);
        let interruption = Interruption::after(1);
        let countdown = interruption.clone();
        self.ep.on_complete(answer, move |_, _, _| {
            if countdown.is_due() {
                panic_as_planned();
            }
        })?;
        Ok(interruption)
    }
}
