//! What is known of each peer: its business card, and whether it is still there.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::wire::card::Card;
use crate::Rank;
use crate::bootstrap::Bootstrap;
use crate::transport::Departure;

/// How long a loss waits for a goodbye that comes by another way, or had to be sent again.
const GRACE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Present,
    /// Its last packets are still delivered.
    Leaving,
    /// Reported as departed, or not this transport's peer.
    Gone,
}

struct Leaver {
    peer: Rank,
    how: Departure,
    since: Instant,
    /// What its lane expected at the last tick, once there has been one.
    expected: Option<Option<u32>>,
}

pub(super) struct Roster {
    bootstrap: Box<dyn Bootstrap>,
    card_key: String,
    cards: HashMap<Rank, Card>,
    /// By rank.
    standings: Vec<Standing>,
    leavers: Vec<Leaver>,
}

impl Roster {
    pub fn new(bootstrap: Box<dyn Bootstrap>, card_key: String) -> Self {
        let mut standings = vec![Standing::Present; bootstrap.size() as usize];
        standings[bootstrap.rank().index()] = Standing::Gone;
        Self { bootstrap, card_key, cards: HashMap::new(), standings, leavers: Vec::new() }
    }

    /// `peer`'s card, which is fetched when it is first needed.
    pub fn card(&mut self, peer: Rank) -> Result<&Card, String> {
        Ok(match self.cards.entry(peer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let bytes = self.bootstrap.get(peer, &self.card_key);
                unknown.insert(Card::decode(&bytes.map_err(|error| error.to_string())?)?)
            }
        })
    }

    /// The listener at which `caller` reaches `peer`.
    pub fn listener(&mut self, peer: Rank, caller: Rank) -> Result<SocketAddr, String> {
        Ok(self.card(peer)?.listener_for(caller))
    }

    /// A rank that is not of this job counts as gone.
    #[inline]
    pub fn standing(&self, peer: Rank) -> Standing {
        self.standings.get(peer.index()).copied().unwrap_or(Standing::Gone)
    }

    pub fn strike_off(&mut self, peer: Rank) {
        self.standings[peer.index()] = Standing::Gone;
        self.leavers.retain(|leaver| leaver.peer != peer);
    }

    /// Notes that `peer` is leaving. A clean close overrides a failure that is not yet reported.
    pub fn leave(&mut self, peer: Rank, how: Departure, now: Instant) {
        if self.standing(peer) == Standing::Present {
            self.standings[peer.index()] = Standing::Leaving;
            self.leavers.push(Leaver { peer, how, since: now, expected: None });
        } else if how == Departure::Closed
            && let Some(leaver) = self.leavers.iter_mut().find(|leaver| leaver.peer == peer)
        {
            (leaver.how, leaver.expected) = (how, None);
        }
    }

    /// Strikes off the leavers from which nothing has arrived for a whole tick, going by what
    /// their lanes are `expecting`.
    pub fn take_departed(
        &mut self,
        now: Instant,
        expecting: impl Fn(Rank) -> Option<u32>,
    ) -> Vec<(Rank, Departure)> {
        let departed = self.leavers.extract_if(.., |leaver| {
            let expected = expecting(leaver.peer);
            let quiet = leaver.expected.replace(expected) == Some(expected);
            let certain = now.saturating_duration_since(leaver.since) >= GRACE;
            quiet && (certain || leaver.how == Departure::Closed)
        });
        let departed: Vec<_> = departed.map(|leaver| (leaver.peer, leaver.how)).collect();
        departed.iter().for_each(|&(peer, _)| self.strike_off(peer));
        departed
    }
}
