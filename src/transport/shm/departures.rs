//! Leaving the node, and noticing who else has: by its own word, or by the kernel's.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::node::Standing;
use super::{Shm, neighbour};
use crate::Rank;
use crate::transport::{Departure, Events};

/// How often the kernel is asked about members whose heartbeat has stopped.
const ROLL_CALL: Duration = Duration::from_millis(250);

impl Shm {
    pub fn tick(&mut self, now: Instant, events: &mut impl Events) {
        self.node.heartbeat(self.node.seat).fetch_add(1, Relaxed);
        if now >= self.next_roll_call {
            self.next_roll_call = now + ROLL_CALL;
            for neighbour in self.neighbours.iter_mut().flatten().filter(|it| !it.gone) {
                let beat = self.node.heartbeat(neighbour.seat).load(Relaxed);
                let silent = std::mem::replace(&mut neighbour.heartbeat, beat) == beat;
                if silent && !self.node.is_alive(neighbour.seat) {
                    self.node.leave(neighbour.seat, Standing::Dead);
                }
            }
        }
        self.see_off(events);
        if self.hot.len() > 1 {
            self.cool_idle_rings();
        }
    }

    pub fn close(&mut self) {
        self.leave(Standing::Closed);
    }

    /// The peer hears at its next tick.
    pub fn disown(&self, peer: Rank) {
        if let Some(Some(it)) = self.neighbours.get(peer.index()) {
            self.node.disown(it.seat);
        }
    }

    /// Those that this rank has talked with hear at once, and the others at their next tick.
    fn leave(&mut self, how: Standing) {
        if self.node.standing(self.node.seat) != Standing::Up {
            return;
        }
        self.node.leave(self.node.seat, how);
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
    pub(super) fn see_off(&mut self, events: &mut impl Events) -> bool {
        let mut any = false;
        for seat in 0..self.node.roster.len() {
            let peer = self.node.roster[seat].rank();
            if !self.reaches(peer) || neighbour(&mut self.neighbours, peer).gone {
                continue;
            }
            let how = match self.node.standing(seat) {
                Standing::Up if self.node.is_disowned_by(seat) => {
                    Departure::Failed("it has given up on this rank".into())
                }
                Standing::Up => continue,
                Standing::Closed => Departure::Closed,
                Standing::Panicked => {
                    Departure::Failed("it gave up its endpoint in a panic".into())
                }
                Standing::Dead => Departure::Failed("its process has ended".into()),
            };
            // A departure bell taken here may wait for the next tick.
            self.heat_rung_rings();
            self.drain(peer, self.node.layout.ring_capacity, events);
            let it = neighbour(&mut self.neighbours, peer);
            (it.gone, it.hot, it.reader, it.writer) = (true, false, None, None);
            self.hot.retain(|&other| other != peer);
            events.departed(peer, self.host.clone(), how);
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
