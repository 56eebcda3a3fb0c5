//! Decides whom a rank watches, what it tells them, and who has closed or failed. It does no I/O.
//!
//! The ranks form a ring. A rank's *witnesses* are the [`NEAR`] ranks on each side and those at
//! each greater power of two, which makes a binomial graph. It stays connected to them, and to its
//! *neighbours*: the nearest rank on each side that has not left. News floods along these
//! connections, so it goes round any rank that is busy. A rank that has not answered is sent
//! nothing more, so news never fills a busy rank's socket.
//!
//! A rank that closes says goodbye to its witnesses, so they know that an end without one is a
//! death. It also leaves all that it knows with both neighbours. So news of a close is never lost,
//! and a neighbour that has vanished without any has died.
//!
//! Silence is never evidence. Only kernels show that a process has ended or a host has gone.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Gossip, News, RankSet};
use crate::Rank;

/// How many of the nearest ranks on each side are witnesses.
const NEAR: u32 = 8;

/// How long news of a close has to arrive, before a rank that has vanished can count as failed.
const NEWS_TIME: Duration = Duration::from_secs(2);

/// How often a rank that waits for anyone asks whether the next rank polls.
const HEARTBEAT: Duration = Duration::from_millis(500);

/// How long a rank that is closing waits for neighbours that are closing too, and how long it goes
/// on looking for neighbours that can be reached.
pub(super) const TURN_TIME: Duration = Duration::from_secs(2);
const CLOSING_TIME: Duration = Duration::from_secs(10);

/// What the transport is to do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Connect(Rank),
    Send(Rank, Gossip),
    Closed(Rank),
    /// With how that is known.
    Failed(Rank, &'static str),
}

/// A rank with which news is exchanged.
#[derive(Default)]
struct Contact {
    connected: bool,
    /// The version of the news that it has.
    told: u64,
    /// This rank's questions, and how many of them are answered.
    asked: u32,
    answered: u32,
    /// Its questions, and how many of them are answered.
    heard: u32,
    replied: u32,
    /// It has said goodbye, and is still there.
    closing: bool,
}

pub(crate) struct Detector {
    me: Rank,
    size: u32,
    pub(super) news: News,
    /// Rises when the news changes.
    version: u64,
    contacts: BTreeMap<Rank, Contact>,
    /// The ranks that cannot be talked to, whether or not the news has them.
    gone: RankSet,
    /// The ranks whose processes have ended with no news of how, and since when.
    vanished: BTreeMap<Rank, Instant>,
    /// How many of the next ranks are watched, because the nearer ones do not poll.
    reach: usize,
    max_reach: usize,
    /// When one of those last answered, and since when one has been asked in vain.
    last_answer: Option<Instant>,
    unanswered_since: Option<Instant>,
    closing_since: Option<Instant>,
    actions: Vec<Action>,
}

impl Detector {
    /// A rank that waits for anyone watches at most `max_reach` ranks in place of busy ones.
    pub fn new(me: Rank, size: u32, max_reach: usize) -> Self {
        let distances = (1..=NEAR).chain((NEAR.ilog2() + 1..31).map(|power| 1 << power));
        let witnesses = distances.take_while(|&distance| distance < size).flat_map(|distance| {
            [me.0 + distance, me.0 + size - distance].map(|rank| Rank(rank % size))
        });
        Self {
            me,
            size,
            news: News::default(),
            version: 0,
            contacts: witnesses.map(|rank| (rank, Contact::default())).collect(),
            gone: RankSet::default(),
            vanished: BTreeMap::new(),
            reach: 1,
            max_reach,
            last_answer: None,
            unanswered_since: None,
            closing_since: None,
            actions: Vec::new(),
        }
    }

    /// How far it is to `rank` going up the ring, and going down.
    fn distances(&self, rank: Rank) -> [u32; 2] {
        [rank.0 + self.size - self.me.0, self.me.0 + self.size - rank.0].map(|it| it % self.size)
    }

    /// The ranks that have not left, the nearest first, going up the ring or down.
    fn present(&self, up: bool) -> impl Iterator<Item = Rank> {
        let step = move |distance| if up { distance } else { self.size - distance };
        let ranks = (1..self.size).map(move |it| Rank((self.me.0 + step(it)) % self.size));
        ranks.filter(|&rank| !self.gone.contains(rank))
    }

    fn neighbours(&self) -> [Option<Rank>; 2] {
        [true, false].map(|up| self.present(up).next())
    }

    /// Takes a message from `peer`.
    pub fn hear(&mut self, peer: Rank, gossip: Gossip, now: Instant) {
        let News { closed, failed } = &gossip.news;
        let (me, size) = (self.me, self.size);
        let is_peer = |rank: &Rank| rank.0 < size && *rank != me;
        for rank in closed.without(&self.news.closed).into_iter().filter(is_peer) {
            self.closed(rank);
        }
        for rank in failed.without(&self.news.failed).into_iter().filter(is_peer) {
            self.failed(rank, "another rank has found it dead, or its host silent");
        }
        if self.gone.contains(peer) {
            return;
        }
        let contact = self.contacts.entry(peer).or_default();
        (contact.heard, contact.answered) = (gossip.asked, gossip.answered);
        if gossip.news == self.news {
            contact.told = self.version;
        }
        if self.unanswered_since.is_some() {
            let nth = self.present(true).take(self.reach).position(|rank| rank == peer);
            if let Some(nth) = nth {
                (self.reach, self.last_answer, self.unanswered_since) = (nth + 1, Some(now), None);
            }
        }
    }

    /// `peer` has said goodbye.
    pub fn closing(&mut self, peer: Rank) {
        if !self.gone.contains(peer) {
            self.contacts.entry(peer).or_default().closing = true;
        }
    }

    /// `peer` has hung up after its goodbye.
    pub fn closed(&mut self, peer: Rank) {
        self.lost(peer);
        if self.news.closed.insert(peer) {
            self.version += 1;
            self.report(Action::Closed(peer));
        }
    }

    /// `peer` has ended without closing, or its host is silent.
    pub fn failed(&mut self, peer: Rank, cause: &'static str) {
        self.lost(peer);
        if self.news.failed.insert(peer) {
            self.version += 1;
            if !self.news.closed.contains(peer) {
                self.report(Action::Failed(peer, cause));
            }
        }
    }

    /// `peer` may be alive, but this rank will not talk to it again.
    pub fn lost(&mut self, peer: Rank) {
        self.gone.insert(peer);
        self.contacts.remove(&peer);
        self.vanished.remove(&peer);
    }

    /// `peer`'s process has ended, and this rank has had no goodbye from it.
    pub fn vanished(&mut self, peer: Rank, now: Instant) {
        let witness = self.distances(peer).iter().any(|&it| it <= NEAR || it.is_power_of_two());
        if self.news.closed.contains(peer) {
            self.report(Action::Closed(peer));
        } else if self.news.failed.contains(peer) {
            self.report(Action::Failed(peer, "its process has ended without closing"));
        } else if witness && self.closing_since.is_none() {
            self.failed(peer, "its process has ended without closing");
        } else {
            self.lost(peer);
            self.vanished.insert(peer, now);
        }
    }

    fn report(&mut self, departure: Action) {
        if self.closing_since.is_none() {
            self.actions.push(departure);
        }
    }

    /// What to do now. Operations wait for the `named` ranks, and perhaps for `anyone`.
    pub fn poll(&mut self, now: Instant, named: &[Rank], anyone: bool) -> Vec<Action> {
        self.judge_vanished(now, named);
        let neighbours = self.neighbours();
        let asked = if anyone { self.heartbeat(now) } else { Vec::new() };
        for &rank in neighbours.iter().flatten().chain(&asked) {
            self.contacts.entry(rank).or_default();
        }
        let (closing, my_turn) = (self.closing_since.is_some(), self.is_my_turn(now));
        for (&rank, contact) in &mut self.contacts {
            if !std::mem::replace(&mut contact.connected, true) {
                self.actions.push(Action::Connect(rank));
            }
            let free = contact.asked == contact.answered;
            let tells = contact.told != self.version
                && if closing { my_turn && neighbours.contains(&Some(rank)) } else { free };
            let asks = tells || free && asked.contains(&rank);
            if asks || contact.replied != contact.heard {
                contact.asked = contact.asked.wrapping_add(asks.into());
                contact.replied = contact.heard;
                contact.told = if tells { self.version } else { contact.told };
                let news = if tells { self.news.clone() } else { News::default() };
                let gossip = Gossip { asked: contact.asked, answered: contact.heard, news };
                self.actions.push(Action::Send(rank, gossip));
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// A rank that vanished behind a neighbour may have left its goodbye with busy ranks. That is
    /// no news to pass on, but an operation that names the rank has to end.
    fn judge_vanished(&mut self, now: Instant, named: &[Rank]) {
        if self.vanished.is_empty() || self.closing_since.is_some() {
            return;
        }
        let [above, below] = self.neighbours();
        let above = above.map_or(self.size, |rank| self.distances(rank)[0]);
        let below = below.map_or(self.size, |rank| self.distances(rank)[1]);
        let overdue = self.vanished.iter().filter(|&(_, &since)| now >= since + NEWS_TIME);
        for rank in overdue.map(|(&rank, _)| rank).collect::<Vec<_>>() {
            let [up, down] = self.distances(rank);
            if up < above || down < below {
                self.failed(rank, "its process has ended without closing");
            } else if named.contains(&rank) {
                self.lost(rank);
                let cause = "its process has ended, and no rank that polls has had its goodbye";
                self.report(Action::Failed(rank, cause));
            }
        }
    }

    /// The ranks to ask whether they poll. While none answers, ever more of them are watched,
    /// because nobody else may be there to see them die.
    fn heartbeat(&mut self, now: Instant) -> Vec<Rank> {
        if self.last_answer.is_some_and(|last| now < last + HEARTBEAT) {
            return Vec::new();
        }
        if now >= *self.unanswered_since.get_or_insert(now) + HEARTBEAT {
            self.reach = (2 * self.reach).min(self.max_reach).max(1);
        }
        self.present(true).take(self.reach).collect()
    }

    /// Begins this rank's own close. The transport says goodbye on every connection from now on.
    pub fn close(&mut self, now: Instant) {
        self.closing_since = Some(now);
    }

    /// Of two neighbours that are closing, the one whose rank has fewer trailing zeros goes first,
    /// and the other passes its news on. So a ring that closes at once halves in each round.
    fn is_my_turn(&self, now: Instant) -> bool {
        let first = |rank: Rank| rank.0.reverse_bits() > self.me.0.reverse_bits();
        !self.awaits_closing_neighbour(now, |rank, _| first(rank))
    }

    fn awaits_closing_neighbour(
        &self,
        now: Instant,
        which: impl Fn(Rank, &Contact) -> bool,
    ) -> bool {
        self.closing_since.is_some_and(|since| now < since + TURN_TIME)
            && self.neighbours().into_iter().flatten().any(|rank| {
                self.contacts.get(&rank).is_some_and(|it| it.closing && which(rank, it))
            })
    }

    /// Whether a rank that is closing may hang up. The peers' kernels must have acknowledged all
    /// that it has sent, and it must have read what has arrived since.
    pub fn may_leave(&self, now: Instant) -> bool {
        let informed = |rank| {
            self.contacts.get(&rank).is_some_and(|it| it.connected && it.told == self.version)
        };
        // A neighbour that is closing may hang up with the news unread, unless it has answered.
        self.closing_since.is_some_and(|since| now >= since + CLOSING_TIME)
            || self.contacts.values().all(|contact| contact.connected)
                && self.neighbours().into_iter().flatten().all(informed)
                && self.is_my_turn(now)
                && !self.awaits_closing_neighbour(now, |_, it| it.asked != it.answered)
    }
}
