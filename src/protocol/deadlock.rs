//! Finding out whether a full budget has deadlocked some ranks, so that it can give way.
//!
//! A rank that is stalled while it keeps a sender waiting for room sends out a *token*. A rank
//! passes the token on only while it is stalled itself, and first adds to it the ranks that it
//! waits for. So a token that comes home has visited every rank that could end its origin's wait,
//! and found each stalled. Each also adds in how many operations it has ever finished. If two laps
//! give the same sum, none of them moved in between, and none will until the budget gives way.
//!
//! A rank that has other traffic, such as a heartbeat, counts as stalled once some of its calls have
//! waited for [`PATIENT_TICKS`] in which its budget has served nobody. It then adds in which of those
//! calls is the oldest, so that the other traffic does not hide the cycle.
//!
//! A flood with no such cycle brings no token home, and stays within the budget.
//!
//! A rank that waits for room in its loan pool sends out tokens too. If they prove a deadlock, its
//! peers copy the loans that they have queued, which returns them.

use std::collections::BTreeMap;

use super::Protocol;
use super::close::Phase;
use super::frame::Header;
use super::inbound::Violation;
use super::operation::{Kind, Listener, OpId};
use crate::Rank;
use crate::buffer::Part;
use crate::transport::{Class, Wire};

/// A rank that does more than wait may be about to receive. Only after this many ticks is it taken
/// to be stalled all the same.
pub(crate) const PATIENT_TICKS: u64 = 20;
/// The most ranks that a token lists, which fit in any link's frame. Past this it visits them all.
const MAX_LISTED: usize = 1000;
/// The most ticks between two tokens of a stalled rank. One is lost if its holder leaves.
const MAX_INTERVAL: u64 = 64;

/// A larger table is searched for blocked calls only at some ticks, so that this many is the mean.
const SLOTS_PER_TICK: usize = 1 << 16;

/// What a token says besides its list of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lap {
    pub origin: Rank,
    /// Only the origin's latest token counts.
    pub serial: u64,
    /// How many ranks of its route the token has left behind.
    pub visited: usize,
    /// One more than the operations that those ranks have finished.
    pub activity: u64,
    /// That sum at the end of the lap before, or zero.
    pub previous: u64,
}

struct Token {
    lap: Lap,
    /// The ranks to visit, from the origin on. If it is empty, that is all ranks in turn.
    route: Vec<Rank>,
}

#[derive(Default)]
pub(super) struct Detector {
    /// The latest token from each origin that waits here to be passed on.
    held: BTreeMap<Rank, Token>,
    /// How many tokens have come here.
    pub arrivals: u64,
    /// How many of the finished operations were probes or were cancelled, as in a loop that polls.
    pub fruitless: u64,
    /// Whether a loan has found no room in this rank's pool since the last tick.
    wants_loan: bool,
    /// At each of the latest ticks, how many operations had started and messages been served.
    history: [(u64, u64); PATIENT_TICKS as usize],
    /// Stands for the calls that have waited for long, if the last tick has found any.
    blocked: Option<u64>,
    ticks: usize,
    serial: u64,
    /// This rank's activity at its last launch, the tick of the next, and the interval before it.
    launched: Option<(u64, u64, u64)>,
}

impl Protocol {
    /// Whether [`on_stall`](Self::on_stall) has anything to do.
    pub fn suspects_deadlock(&self) -> bool {
        self.is_short_of_room() || !self.detector.held.is_empty()
    }

    fn is_short_of_room(&self) -> bool {
        !self.budget.waiting.is_empty() || self.detector.wants_loan
    }

    /// Notes whether a loan has found no room. That lasts until the next tick.
    pub fn set_wants_loan(&mut self, wants_loan: bool) {
        self.detector.wants_loan = wants_loan;
    }

    /// Changes whenever an operation finishes that may let the program go on.
    pub fn activity(&self) -> u64 {
        self.counts.finished.wrapping_sub(self.detector.fruitless)
    }

    /// Counts a tick. If a deadlock is suspected, gives the operations that calls have waited for
    /// through the whole of [`PATIENT_TICKS`], and those `with_callbacks` too. `None` unless there are
    /// some, or the program has been `probing` in vain for as long.
    pub fn long_blocked(&mut self, with_callbacks: bool, probing: bool) -> Option<Vec<OpId>> {
        let (history, served) = (&mut self.detector.history, self.budget.served);
        history.rotate_right(1);
        let (started, served_then) = std::mem::replace(&mut history[0], (self.ops.count, served));
        self.detector.ticks += 1;
        if served != served_then || !self.suspects_deadlock() {
            self.detector.blocked = None;
            return None;
        } else if !self.detector.ticks.is_multiple_of(1 + self.ops.all.len() / SLOTS_PER_TICK) {
            return None;
        }
        if let Some(send) = self.oldest_send()
            && (self.is_closing()
                || self.sends.iter().any(|&id| self.is_compound(id) && self.is_awaited(id)))
        {
            self.watch(send);
        }
        let blocked = self.ops.select(|op| {
            let has_callback =
                matches!(op.listener, Listener::Queue(_)) && op.kind != Kind::Subscribe;
            let is_awaited = self.is_awaited(op.id) || with_callbacks && has_callback;
            is_awaited && op.number <= started && !self.is_matched(op.id)
        });
        let oldest = blocked.iter().map(|&id| self.ops[id].number).min();
        self.detector.blocked = if probing { Some(0) } else { oldest };
        self.detector.blocked.map(|_| blocked)
    }

    /// Whether a call or a task has waited for `id`.
    pub fn is_awaited(&self, id: OpId) -> bool {
        self.ops.get(id).is_some_and(|op| op.flags.watched || op.flags.has_waker)
    }

    /// What this rank adds to a token. It changes if a stall has ended meanwhile.
    fn stall_mark(&self) -> u64 {
        self.detector.blocked.unwrap_or(self.activity())
    }

    /// Changes whenever a token arrives, which is no sign of progress.
    #[inline]
    pub fn tokens_seen(&self) -> u64 {
        self.detector.arrivals
    }

    /// Tells the protocol that this rank can do nothing until one of `ops` finishes, or a message
    /// comes from one of `probed`, where `None` is any rank. `tick` counts the engine's ticks.
    pub fn on_stall(
        &mut self,
        wire: &mut impl Wire,
        ops: &[OpId],
        probed: &[Option<Rank>],
        tick: u64,
    ) {
        let awaited = self.ranks_awaited_by(ops, probed);
        if awaited.as_ref().is_some_and(Vec::is_empty) || self.phase == Phase::Leaving {
            return;
        }
        // Frames that wait only for room in the transport will move, and may end the wait. Beside
        // calls that have been blocked for long, those of newer sends are other traffic.
        let is_awaited = |rank: &Rank| awaited.as_ref().is_none_or(|ranks| ranks.contains(rank));
        let has_output = |to: &Rank| match self.detector.blocked {
            None => self.peers[to.index()].has_output(),
            Some(_) => self.has_old_output_for(*to),
        };
        if self.backlog.iter().filter(|to| is_awaited(to)).any(has_output) {
            return;
        }
        self.launch_if_due(tick);
        for (origin, mut token) in std::mem::take(&mut self.detector.held) {
            if origin == self.me && token.lap.visited > 0 && !self.on_homecoming(&mut token) {
                continue;
            }
            if self.pass_on(wire, &token, awaited.as_deref()).is_none() {
                self.detector.held.insert(origin, token);
            }
        }
    }

    /// Whether a send to `rank` that is about [`PATIENT_TICKS`] old, or older, has frames yet to leave.
    fn has_old_output_for(&self, rank: Rank) -> bool {
        let (peer, [.., (started, _)]) = (&self.peers[rank.index()], self.detector.history);
        let queued = peer.queue.front().map(|it| it.number);
        let streamed = peer.streams.front().and_then(|it| Some(self.ops.get(it.send)?.number));
        queued.into_iter().chain(streamed).any(|number| number <= started)
    }

    /// The other ranks that could finish one of `ops`, or `None` if any could.
    fn ranks_awaited_by(&self, ops: &[OpId], probed: &[Option<Rank>]) -> Option<Vec<Rank>> {
        let mut ranks: Vec<Rank> = probed.iter().copied().collect::<Option<_>>()?;
        for op in ops.iter().filter_map(|&id| self.ops.get(id)) {
            match op.peer() {
                Some(rank) => ranks.push(rank),
                None => ranks.extend(self.ops.extra(op.id)?.group.as_ref()?.members()),
            }
        }
        ranks.sort_unstable();
        ranks.dedup();
        ranks.retain(|&rank| rank != self.me);
        Some(ranks)
    }

    fn launch_if_due(&mut self, tick: u64) {
        let activity = self.stall_mark();
        let interval = match self.detector.launched {
            _ if !self.is_short_of_room() => return,
            Some((last, due, _)) if last == activity && tick < due => return,
            Some((last, _, interval)) if last == activity => (2 * interval).min(MAX_INTERVAL),
            _ => 1,
        };
        self.detector.launched = Some((activity, tick + interval, interval));
        // In a large job a lap may take longer than any interval, so an older token stays good.
        self.detector.serial += u64::from(interval == 1);
        let lap = Lap {
            origin: self.me,
            serial: self.detector.serial,
            visited: 0,
            activity: 1,
            previous: 0,
        };
        self.detector.held.entry(self.me).or_insert(Token { lap, route: vec![self.me] });
    }

    /// Gives way if the token proves a deadlock. Returns whether it is ready for another lap instead.
    fn on_homecoming(&mut self, token: &mut Token) -> bool {
        let Lap { serial, activity, previous, .. } = token.lap;
        if serial != self.detector.serial || !self.is_short_of_room() {
            return false;
        }
        if activity != previous {
            token.lap = Lap { visited: 0, activity: 1, previous: activity, ..token.lap };
            token.route = vec![self.me];
            return true;
        }
        for rank in self.budget.waiting.clone() {
            if token.route.is_empty() || token.route.contains(&rank) {
                self.give_way_to(rank);
                self.detector.launched = None;
            }
        }
        if self.detector.wants_loan {
            let local =
                (0..).map(Rank).zip(self.peers.iter()).filter(|(_, peer)| peer.link.shares_memory);
            for rank in local.map(|(rank, _)| rank).collect::<Vec<_>>() {
                self.answer(rank, Header::PoolFull);
            }
        }
        false
    }

    /// Sends a token to the next rank of its route. `None` if the transport has no room for it.
    fn pass_on(
        &mut self,
        wire: &mut impl Wire,
        token: &Token,
        awaited: Option<&[Rank]>,
    ) -> Option<()> {
        let (mut lap, mut route) = (token.lap, token.route.clone());
        lap.activity = lap.activity.wrapping_add(self.stall_mark());
        if !route.is_empty() {
            match awaited.filter(|ranks| route.len() + ranks.len() <= MAX_LISTED) {
                Some(ranks) => {
                    route.extend(ranks.iter().filter(|rank| !token.route.contains(rank)))
                }
                None => (route, lap.visited) = (Vec::new(), 0),
            }
        }
        let size = self.peers.len();
        let next = loop {
            lap.visited += 1;
            let in_turn = || Rank(((lap.origin.index() + lap.visited) % size) as u32);
            let next = if route.is_empty() {
                (lap.visited < size).then(in_turn)
            } else {
                route.get(lap.visited).copied()
            };
            match next {
                Some(rank) if rank == self.me || !self.connect_or_expel(wire, rank) => {}
                _ => break next.unwrap_or(lap.origin),
            }
        };
        if next == self.me || !self.connect_or_expel(wire, next) {
            return Some(());
        }
        let payload: Vec<u8> = route.iter().flat_map(|rank| rank.0.to_le_bytes()).collect();
        self.emit(wire, next, Class::Data, Header::Token(lap).with(Part::Bytes(&payload)))
    }

    pub(super) fn on_token(&mut self, lap: Lap, payload: &[u8]) -> Result<(), Violation> {
        let route: Vec<_> =
            payload.as_chunks().0.iter().map(|&rank| Rank(u32::from_le_bytes(rank))).collect();
        if route.iter().chain([&lap.origin]).any(|rank| rank.index() >= self.peers.len()) {
            return Err("a token for ranks that do not exist");
        }
        self.detector.arrivals += 1;
        self.detector.held.insert(lap.origin, Token { lap, route });
        Ok(())
    }
}
