//! Leaving the node, and noticing who else has: by its own word, or by the kernel's.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::node::Standing;
use super::{Neighbour, Shm, neighbour};
use crate::Rank;
use crate::buffer::LINE;
use crate::transport::{Departure, Events, Transport, clock};

/// The kernel is asked about a member that has given no sign of life for this many milliseconds.
const SILENCE: u64 = 250;

impl Shm {
    /// Shows that this rank is alive, and asks the kernel about those that have not. The answer serves
    /// the whole node, since each question takes time in proportion to the number of members.
    pub(super) fn call_roll(&mut self) {
        let now = Duration::try_from(clock::coarse_now()).map_or(0, |it| it.as_millis() as u64);
        self.node.last_seen(self.node.local_rank).store(now, Relaxed);
        for &Neighbour { local_rank, gone, .. } in self.neighbours.iter().flatten().map(Box::as_ref)
        {
            let last_seen = self.node.last_seen(local_rank);
            // A member in another time namespace may seem to be ahead.
            if gone || last_seen.load(Relaxed).abs_diff(now) < SILENCE {
                continue;
            } else if self.node.standing(local_rank) == Standing::Up
                && self.node.is_alive(local_rank)
            {
                last_seen.store(now, Relaxed);
            } else {
                self.node.leave(local_rank, Standing::Dead);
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
