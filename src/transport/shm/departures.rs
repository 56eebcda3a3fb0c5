//! Leaving the node, and noticing who else has: by its own word, or by the kernel's.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::node::Standing;
use super::{Shm, neighbour};
use crate::Rank;
use crate::buffer::LINE;
use crate::transport::{Departure, Events, Transport};

/// How often the kernel is asked about members whose heartbeat has stopped.
const ROLL_CALL: Duration = Duration::from_millis(250);

impl Shm {
    /// Shows that this rank is alive, and now and then asks the kernel about those that have not.
    pub(super) fn call_roll(&mut self, now: Instant) {
        self.node.heartbeat(self.node.local_rank).fetch_add(1, Relaxed);
        if now >= self.next_roll_call {
            // After a long pause, a heartbeat may be that old too.
            let overdue =
                now >= std::mem::replace(&mut self.next_roll_call, now + ROLL_CALL) + ROLL_CALL;
            for neighbour in self.neighbours.iter_mut().flatten().filter(|it| !it.gone) {
                let beat = self.node.heartbeat(neighbour.local_rank).load(Relaxed);
                let silent = std::mem::replace(&mut neighbour.heartbeat, beat) == beat;
                if (silent || overdue) && !self.node.is_alive(neighbour.local_rank) {
                    self.node.leave(neighbour.local_rank, Standing::Dead);
                }
            }
        }
    }

    /// Counts a peer whose ring is corrupt as failed, and gives its host and the reason.
    #[cold]
    pub(super) fn give_up_on(
        &mut self,
        peer: Rank,
        error: shm_ring::Error,
    ) -> (Arc<str>, Departure) {
        let it = neighbour(&mut self.neighbours, peer);
        (it.reader, it.gone) = (None, true);
        self.node.disown(it.local_rank);
        (self.job.host.clone(), Departure::Failed(error.to_string().into()))
    }

    /// Those that this rank has talked with hear at once, and the others at their next tick.
    pub(super) fn leave(&mut self, how: Standing) {
        if self.node.standing(self.node.local_rank) != Standing::Up {
            return;
        }
        self.node.leave(self.node.local_rank, how);
        for peer in self.node.ranks() {
            if let Some(Some(it)) = self.neighbours.get(peer.index())
                && !it.gone
                && (it.writer.is_some() || it.reader.is_some())
            {
                self.ring(peer, self.departure_bell());
            }
        }
    }

    /// Delivers the last frames of each member that has left, and then the news.
    #[cold]
    pub(super) fn report_departures(&mut self, events: &mut impl Events) -> bool {
        let mut any = false;
        for local_rank in 0..self.node.roster.len() {
            let peer = self.node.roster[local_rank].rank();
            if !self.reaches(peer) || neighbour(&mut self.neighbours, peer).gone {
                continue;
            }
            let how = match self.node.standing(local_rank) {
                Standing::Up if self.node.is_disowned_by(local_rank) => {
                    Departure::Isolated("it has given up on this rank".into())
                }
                Standing::Up => continue,
                Standing::Closed => Departure::Closed,
                Standing::Panicked => {
                    Departure::Failed("it gave up its endpoint after a panic or an error".into())
                }
                Standing::Dead => Departure::Failed("its process has ended".into()),
            };
            // A departure bell taken here may wait for the next tick.
            self.heat_rung_rings();
            for _ in 0..self.node.layout.ring_capacity / LINE {
                if !self.poll_peer(peer, events) {
                    break;
                }
            }
            if how == Departure::Closed {
                self.pools.note_closed(peer);
            }
            let it = neighbour(&mut self.neighbours, peer);
            (it.gone, it.hot, it.reader, it.writer) = (true, false, None, None);
            self.hot.retain(|&other| other != peer);
            self.note_hot_rings();
            events.departed(peer, self.job.host.clone(), how);
            any = true;
        }
        any
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        self.leave(Standing::Panicked);
    }
}
