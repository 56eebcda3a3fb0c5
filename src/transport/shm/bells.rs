//! Which rings are polled, and how a rank hears of the rest.
//!
//! A rank polls only its *hot* rings. The writer of any other rings the reader's doorbell, which
//! makes that ring hot; one that stays idle cools again. Going to sleep is cooling every ring.
#![forbid(unsafe_code)]

use std::time::Duration;

use shm_ring::raw::fence;

use super::{Neighbour, Shm, neighbour};
use crate::Rank;
use crate::transport::Nap;

/// The longest nap where the heavy fence is refused, so that a bell may be missed.
const UNFENCED_NAP: Duration = Duration::from_millis(2);

impl Shm {
    /// Asks every writer, and every reader that owes us room, to wake this rank.
    pub(super) fn arm_doorbell(&mut self) -> Option<Nap> {
        if !self.fenced {
            return Some(Nap { descriptor: None, limit: UNFENCED_NAP });
        }
        self.ask_for_room(true);
        if !(self.hot.is_empty() && self.blocked.is_empty()) {
            self.cool(|_| true);
        }
        let has_room = self.blocked.iter().any(|&peer| {
            let Neighbour { writer, refused, .. } = neighbour(&mut self.neighbours, peer);
            writer.as_mut().zip(*refused).is_some_and(|(it, (len, keep))| it.has_room(len, keep))
        });
        if has_room || !self.hot.is_empty() || !self.doorbell.try_sleep() {
            self.forget_refusals();
            return None;
        }
        Some(Nap { descriptor: Some(self.alarm.descriptor()), limit: Duration::MAX })
    }

    pub(super) fn room_bell(&self) -> usize {
        self.node.roster.len()
    }

    pub(super) fn departure_bell(&self) -> usize {
        self.node.roster.len() + 1
    }

    #[cold]
    pub(super) fn ring(&mut self, peer: Rank, bell: usize) {
        if neighbour(&mut self.neighbours, peer).doorbell.ring(bell) {
            self.alarm.wake(peer);
        }
    }

    #[cold]
    pub(super) fn note_refusal(&mut self, peer: Rank, len: usize, keep_free: usize) {
        let refused = &mut neighbour(&mut self.neighbours, peer).refused;
        if refused.replace((len, keep_free)).is_none() {
            self.blocked.push(peer);
        }
    }

    fn ask_for_room(&mut self, wanted: bool) {
        for &peer in &self.blocked {
            if let Some(writer) = &mut neighbour(&mut self.neighbours, peer).writer {
                writer.set_wants_bell(wanted);
            }
        }
    }

    /// The next flush notes again those that still stand.
    pub(super) fn forget_refusals(&mut self) {
        self.ask_for_room(false);
        for peer in self.blocked.drain(..) {
            neighbour(&mut self.neighbours, peer).refused = None;
        }
    }

    /// Returns whether a member has rung to say that it has left.
    #[cold]
    pub(super) fn heat_rung_rings(&mut self) -> bool {
        let (mut departure, departure_bell) = (false, self.departure_bell());
        let Self { doorbell, neighbours, node, hot, .. } = self;
        doorbell.answer(|bell| {
            departure |= bell == departure_bell;
            if let Some(peer) = node.roster.get(bell).map(|member| member.rank())
                && let Some(Some(from)) = neighbours.get_mut(peer.index())
                && !(from.hot || from.gone)
            {
                from.reader.get_or_insert_with(|| node.reader(bell)).set_wants_bell(false);
                (from.hot, from.active) = (true, true);
                hot.push(peer);
            }
        });
        self.note_hot_rings();
        departure
    }

    pub(super) fn cool_idle_rings(&mut self) {
        self.polls = 0;
        let any_idle = self.hot.iter().any(|&peer| !neighbour(&mut self.neighbours, peer).active);
        if self.fenced && any_idle {
            self.cool(|neighbour| !neighbour.active);
        }
        for &peer in &self.hot {
            neighbour(&mut self.neighbours, peer).active = false;
        }
    }

    /// Asks the chosen rings' writers for the bell, then looks once more: after the heavy fence,
    /// either we see a frame or its writer sees the request.
    fn cool(&mut self, chosen: impl Fn(&Neighbour) -> bool) {
        for &peer in &self.hot {
            let it = neighbour(&mut self.neighbours, peer);
            it.hot = !chosen(it);
            if let Some(reader) = it.reader.as_mut().filter(|_| !it.hot) {
                reader.set_wants_bell(true);
            }
        }
        fence::heavy();
        self.hot.retain(|&peer| {
            let it = neighbour(&mut self.neighbours, peer);
            if let Some(reader) = it.reader.as_mut().filter(|reader| !it.hot && !reader.is_empty())
            {
                reader.set_wants_bell(false);
                it.hot = true;
            }
            it.hot
        });
        self.note_hot_rings();
    }
}
