//! Waiting for sends to complete, and leaving the job.

use super::{Engine, Handle, OpId, Wait};
use crate::log::{log, print};
use crate::transport::Transport;
use crate::{Error, Result};

impl Handle {
    /// Waits until every send so far has completed, and reports those that have failed unseen.
    pub fn flush(&mut self) -> Result<()> {
        let sends = self.with(|engine| {
            engine.adopt_orphans();
            engine.protocol.unfinished_sends()
        })?;
        self.wait_for_each(sends, "in a flush")?;
        self.with(|engine| {
            engine.adopt_orphans();
            engine.protocol.take_undelivered()
        })?
    }

    /// Gives up this handle. With the last, the rank delivers its sends and leaves the job.
    pub fn close(&mut self) -> Result<()> {
        self.leave(!std::thread::panicking())
    }

    /// Unless it leaves `cleanly`, the transports are dropped unclosed, which tells the peers of a failure.
    pub fn leave(&mut self, cleanly: bool) -> Result<()> {
        self.unshare()?;
        if self.sole.is_none() {
            return Ok(());
        }
        let outcome = if cleanly { self.deliver_and_leave() } else { Ok(()) };
        self.with(|engine| {
            engine.protocol.leave(&mut engine.wire);
            // A schedule may use memory that its operation keeps, which is dropped before it.
            engine.abandon_schedules(|_| true);
            if engine.settings.stats {
                let (rank, snapshot) = (engine.rank, engine.snapshot());
                let (shm, fabric) = (snapshot.shm.sent, snapshot.fabric.sent);
                print(&format!("nearwire: rank {rank} sent shm={shm} fabric={fabric}\n"));
            }
        })?;
        self.sole = None;
        outcome
    }

    fn deliver_and_leave(&mut self) -> Result<()> {
        const WHAT: &str = "to deliver its last messages";
        let (sends, known_failures) = self.with(|engine| {
            engine.callbacks.disabled = true;
            engine.adopt_orphans();
            engine.abandon_schedules(|_| true);
            (engine.protocol.begin_close(&mut engine.wire), engine.protocol.failures().len())
        })?;
        self.wait_for_each(sends, WHAT)?;
        let is_settled = |engine: &mut Engine| {
            engine.protocol.leave(&mut engine.wire);
            engine.flush();
            (!engine.protocol.has_output() && engine.wire.settled()).then_some(())
        };
        self.wait_until(Wait::new(WHAT, None), is_settled, |_| false)?;
        self.with(|engine| {
            let Engine { protocol, wire, rank, .. } = engine;
            wire.close();
            log!(INFO, rank = rank.0, "left the job");
            protocol.take_undelivered()?;
            let mut lost = protocol.failures()[known_failures..].iter();
            let lost = lost.find(|it| !wire.is_local(it.rank) && protocol.has_sent_to(it.rank));
            lost.map_or(Ok(()), |failure| Err(Error::PeerFailed(failure.clone())))
        })?
    }

    fn wait_for_each(&mut self, ops: Vec<OpId>, what: &'static str) -> Result<()> {
        ops.into_iter()
            .try_for_each(|id| self.wait_any([id].into_iter(), Wait::new(what, None)).map(drop))
    }
}
