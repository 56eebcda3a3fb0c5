//! Waiting for sends to complete, and leaving the job.

use super::{Engine, Handle, OpId, Wait, wakers};
use crate::log::{log, print};
use crate::transport::Transport;
use crate::{Error, Result};

pub(super) struct Closing {
    /// Finishes once the peers have all that this rank has sent.
    id: OpId,
    /// How many peers had failed as the close began.
    known_failures: usize,
}

impl Engine {
    /// Starts an operation that finishes once every send so far has completed.
    pub fn start_flush(&mut self) -> OpId {
        let world = self.world();
        self.protocol.start_flush(&world)
    }

    /// Ends all but the sends, unless that has been done. Gives the operation that
    /// [`is_delivered`](Self::is_delivered) finishes.
    pub fn begin_close(&mut self) -> OpId {
        if self.closing.is_none() {
            self.callbacks.disabled = true;
            self.abandon_schedules(|_| true);
            self.protocol.begin_close(&mut self.wire);
            let (world, known_failures) = (self.world(), self.protocol.failures().len());
            self.closing =
                Some(Closing { id: self.protocol.start_compound(&world), known_failures });
        }
        self.closing.as_ref().map_or(OpId::NONE, |closing| closing.id)
    }

    /// Finishes the flushes that can finish, and returns whether the rank is closing and may leave.
    pub(super) fn is_delivered(&mut self) -> bool {
        let (None, Some(Closing { id, .. })) = (self.protocol.oldest_send(), &self.closing) else {
            return false;
        };
        let id = *id;
        self.protocol.leave(&mut self.wire);
        self.flush();
        let is_delivered = !self.protocol.has_output() && self.wire.settled();
        if is_delivered && !self.protocol.is_finished(id) {
            self.protocol.finish(id);
        }
        is_delivered
    }

    /// Tells the peers that this rank has closed, and reports what may not have reached them.
    fn end_close(&mut self) -> Result<()> {
        let Self { protocol, wire, rank, closing, .. } = self;
        wire.close();
        log!(INFO, rank = rank.0, "left the job");
        protocol.take_undelivered()?;
        let mut lost =
            protocol.failures()[closing.as_ref().map_or(0, |it| it.known_failures)..].iter();
        let lost = lost.find(|it| !wire.is_local(it.rank) && protocol.has_sent_to(it.rank));
        lost.map_or(Ok(()), |failure| Err(Error::PeerFailed(failure.clone())))
    }
}

impl Handle {
    /// Waits until every send so far has completed, and reports those that have failed unseen.
    pub fn flush(&mut self) -> Result<()> {
        self.wait_for_sends("in a flush")?;
        self.with(|engine| {
            // A send may have ended outside any poll, and its owner be waiting to be dropped.
            engine.dispatch();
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
        let due = self.with(|engine| {
            engine.protocol.leave(&mut engine.wire);
            // A schedule may use memory that its operation keeps, which is dropped before it.
            engine.abandon_schedules(|_| true);
            if engine.settings.stats {
                let (rank, snapshot) = (engine.rank, engine.snapshot());
                let (shm, fabric) = (snapshot.shm.sent, snapshot.fabric.sent);
                print(&format!("nearwire: rank {rank} sent shm={shm} fabric={fabric}\n"));
            }
            engine.wakers.make_all_due();
            std::mem::take(&mut engine.wakers.due)
        })?;
        self.sole = None;
        due.into_iter().for_each(wakers::wake);
        outcome
    }

    fn deliver_and_leave(&mut self) -> Result<()> {
        const WHAT: &str = "to deliver its last messages";
        self.with(Engine::begin_close)?;
        self.wait_for_sends(WHAT)?;
        self.wait_until(Wait::new(WHAT, None), |it| it.is_delivered().then_some(()), |_| false)?;
        self.with(Engine::end_close)?
    }

    /// It waits for one at a time, so that a deadlock shows whom it waits for.
    fn wait_for_sends(&mut self, what: &'static str) -> Result<()> {
        let (flush, mut outcome) = (self.with(Engine::start_flush)?, Ok(()));
        while outcome.is_ok()
            && let Some(send) = self.with(|engine| engine.protocol.awaited_by_flush(flush))?
        {
            outcome = self.wait_any([send].into_iter(), Wait::new(what, None)).map(drop);
        }
        self.with(|engine| engine.withdraw(flush)).and(outcome)
    }
}
