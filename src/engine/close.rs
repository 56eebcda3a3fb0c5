//! Closing: give up whatever is unfinished, and stay only until what has completed is delivered.

use super::{Backoff, Engine, Pause, print};
use crate::transport::Transport;
use crate::{Error, Result};

impl Engine {
    /// Fails if a peer is lost while this rank waits to deliver to it.
    pub fn close(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.closed, true) {
            return Ok(());
        }
        self.protocol.withdraw_all(&mut self.wire);
        if self.settings.stats {
            let (rank, snapshot) = (self.rank, self.snapshot());
            let (shm, fabric) = (snapshot.shm.sent, snapshot.fabric.sent);
            print(&format!("nearwire: rank {rank} sent shm={shm} fabric={fabric}\n"));
        }
        // The transports, dropped unclosed, tell the peers that this rank has failed.
        if std::thread::panicking() {
            return Ok(());
        }
        let known = self.protocol.failures().len();
        self.settle();
        self.wire.close();
        let mut lost = self.protocol.failures()[known..].iter();
        let lost = lost.find(|failure| {
            !self.wire.shm.reaches(failure.rank) && self.protocol.has_sent_to(failure.rank)
        });
        lost.map_or(Ok(()), |failure| Err(Error::PeerFailed(failure.clone())))
    }

    fn settle(&mut self) {
        let mut backoff = Backoff::new(self.competition, None);
        self.flush();
        while self.protocol.has_output() || !self.wire.settled() {
            let moved = self.progress();
            self.protocol.drop_needless_output();
            self.flush();
            match backoff.after(moved, self.settings.stall_report) {
                Pause::Spin | Pause::GiveUp => {}
                Pause::Yield => std::thread::yield_now(),
                Pause::Report => self.report_stall("to deliver its last messages"),
                Pause::Sleep(limit) => self.wire.nap(limit),
            }
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
