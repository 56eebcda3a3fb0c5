//! What is known of each peer: its endpoint address, and whether it is still there.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Rank;
use crate::transport::wire::card::Address;
use crate::transport::{Departure, Job};

/// How long a loss waits for a goodbye that comes by another way, or had to be sent again.
const GRACE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PeerState {
    Present,
    /// Its last frames are still delivered.
    Leaving,
    /// Reported as departed, or not this transport's peer.
    Gone,
}

struct Leaver {
    peer: Rank,
    how: Departure,
    since: Instant,
    /// How much had come from it at the last tick, once there has been one.
    received: Option<u64>,
}

/// Fetches the address that a rank has published.
pub(crate) type Directory = Box<dyn FnMut(Rank) -> Result<Address, String> + Send>;

pub(crate) struct Roster {
    me: Rank,
    directory: Directory,
    addresses: HashMap<Rank, Address>,
    /// By rank.
    states: Vec<PeerState>,
    leavers: Vec<Leaver>,
}

impl Roster {
    /// Another transport serves the ranks that are `left_out`.
    pub fn new(job: &Job, left_out: &[Rank], directory: Directory) -> Self {
        let mut states = vec![PeerState::Present; job.size as usize];
        left_out.iter().chain([&job.rank]).for_each(|it| states[it.index()] = PeerState::Gone);
        Self { me: job.rank, directory, addresses: HashMap::new(), states, leavers: Vec::new() }
    }

    /// `peer`'s address, which is fetched when it is first needed.
    pub fn address(&mut self, peer: Rank) -> Result<&Address, String> {
        Ok(match self.addresses.entry(peer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert((self.directory)(peer)?),
        })
    }

    /// `peer`'s host, if its address has been fetched.
    pub fn known_host(&self, peer: Rank) -> Arc<str> {
        self.addresses.get(&peer).map_or_else(|| "another host".into(), |it| it.host.clone())
    }

    /// The listener at which this rank reaches `peer`. Callers are spread over all that it has.
    pub fn listener(&mut self, peer: Rank) -> Result<SocketAddr, String> {
        let (me, listeners) = (self.me.index(), &self.address(peer)?.listeners);
        Ok(listeners[me.checked_rem(listeners.len()).ok_or("it has no listener")?])
    }

    /// A rank that is not of this job counts as gone.
    #[inline]
    pub fn state(&self, peer: Rank) -> PeerState {
        self.states.get(peer.index()).copied().unwrap_or(PeerState::Gone)
    }

    pub fn strike_off(&mut self, peer: Rank) {
        self.states[peer.index()] = PeerState::Gone;
        self.leavers.retain(|leaver| leaver.peer != peer);
    }

    /// Notes that `peer` is leaving. A failure that is not yet reported gives way to a clean close, and
    /// to the finding that the peer is alive.
    pub fn leave(&mut self, peer: Rank, how: Departure, now: Instant) {
        if self.state(peer) == PeerState::Present {
            self.states[peer.index()] = PeerState::Leaving;
            self.leavers.push(Leaver { peer, how, since: now, received: None });
        } else if let Some(leaver) = self.leavers.iter_mut().find(|leaver| leaver.peer == peer)
            && matches!(
                (&leaver.how, &how),
                (_, Departure::Closed) | (Departure::Failed(_), Departure::Unreachable(_))
            )
        {
            (leaver.how, leaver.received) = (how, None);
        }
    }

    /// Strikes off the leavers from which nothing has arrived for a whole tick, going by how
    /// much has been `received` from them. A failure waits while its peer `is_probed`.
    pub fn take_departed(
        &mut self,
        now: Instant,
        received: impl Fn(Rank) -> u64,
        is_probed: impl Fn(Rank) -> bool,
    ) -> Vec<(Rank, Departure)> {
        let departed = self.leavers.extract_if(.., |leaver| {
            let received = received(leaver.peer);
            let quiet = leaver.received.replace(received) == Some(received);
            let certain =
                now.saturating_duration_since(leaver.since) >= GRACE && !is_probed(leaver.peer);
            quiet && (certain || leaver.how == Departure::Closed)
        });
        let departed: Vec<_> = departed.map(|leaver| (leaver.peer, leaver.how)).collect();
        departed.iter().for_each(|&(peer, _)| self.states[peer.index()] = PeerState::Gone);
        self.leavers.shrink_to(16);
        departed
    }
}
