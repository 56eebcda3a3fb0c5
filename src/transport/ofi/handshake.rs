//! Connecting a lane: one of this rank's endpoints to its like at a peer.
//!
//! A rank *asks* over TCP, and the peer is *ready* with its endpoint's name. So nothing reaches a
//! provider from outside the job. The rank then greets that endpoint until the provider takes the
//! greeting, which a provider with connections does only once the peer has polled.
//!
//! psm connects inside the first send, and aborts the process if the peer does not answer in time.
//! There a peer that is ready stays in its poll until the asker is *done*: connected, or tired of
//! waiting. A rank that is connecting one endpoint does not poll the other. So that two ranks cannot
//! wait for each other, none connects for payloads while it is ready for packets.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Ofi;
use super::deferred::Deferred;
use super::link::Connection;
use crate::Rank;
use crate::transport::tcp::has_forked;
use crate::transport::wire::note::{Lane, Note};
use crate::transport::wire::tag::Kind;
use crate::transport::{Awaited, Events, TICK, Transport};

/// How long a rank waits for peers to be ready, where connecting blocks.
const ASKER_PATIENCE: Duration = Duration::from_millis(5);

/// How long a rank that is ready waits for an asker that has been stopped. An asker relies on only
/// the first half of that.
const ANSWERER_PATIENCE: Duration = Duration::from_secs(1);

/// How long the ranks of a small job try to connect as it starts.
const START_PATIENCE: Duration = Duration::from_secs(30);

/// A rank takes part only if it could open this many more descriptors.
const SPARE_DESCRIPTORS: usize = 8;

const LANES: [Lane; 2] = [Lane::Packets, Lane::Payloads];

#[derive(Default)]
pub(super) struct Handshakes {
    /// The connections that are `Wanted` or `Greeting`.
    pending: Vec<(Rank, Lane)>,
    /// Tells an answer to the latest questions from one that comes too late.
    round: u32,
    /// Where connecting blocks, the questions that a poll is held open for, each with its time or
    /// with that of its answer.
    asked: Vec<(Rank, Lane, Instant)>,
    answered: Vec<(Rank, Lane, Instant)>,
}

impl Handshakes {
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn holds_poll(&self) -> bool {
        !(self.asked.is_empty() && self.answered.is_empty())
    }
}

impl Ofi {
    /// Has the next poll begin to connect `lane`, unless that has been done.
    pub(super) fn want(&mut self, peer: Rank, lane: Lane) {
        self.polls_to_streams = 0;
        let connection = &mut self.links.open(peer).connections[lane as usize];
        if *connection == Connection::Unwanted {
            *connection = Connection::Wanted;
            self.handshakes.pending.push((peer, lane));
        }
    }

    /// Lets the next frame on TCP start again where a handshake has come to nothing.
    pub(super) fn forget_unanswered(&mut self, peer: Rank) {
        let connections = &mut self.links.open(peer).connections;
        for connection in connections.iter_mut().filter(|it| **it == Connection::Asked) {
            *connection = Connection::Unwanted;
        }
    }

    /// Asks for the connections that are wanted, and greets the endpoints that are ready.
    pub(super) fn advance_handshakes(&mut self) {
        if !self.handshakes.holds_poll() {
            self.handshakes.round = self.handshakes.round.wrapping_add(1);
        }
        for (peer, lane) in std::mem::take(&mut self.handshakes.pending) {
            let Some(link) = self.links.get(peer).filter(|_| self.tcp.is_present(peer)) else {
                continue;
            };
            let connection = link.connections[lane as usize];
            match connection {
                Connection::Wanted => self.ask(peer, lane),
                Connection::Greeting(_) if !self.greet(peer, lane) => {
                    self.handshakes.pending.push((peer, lane));
                }
                _ => {}
            }
        }
    }

    fn ask(&mut self, peer: Rank, lane: Lane) {
        let next = if self.may_connect(peer) { Connection::Asked } else { Connection::Unwanted };
        self.links.open(peer).connections[lane as usize] = next;
        if next == Connection::Asked {
            self.tcp.say(peer, Note::Ask { lane, round: self.handshakes.round });
            if self.profile.connect_blocks {
                self.handshakes.asked.push((peer, lane, Instant::now()));
            }
        }
    }

    pub(super) fn hear_ask(&mut self, peer: Rank, lane: Lane, round: u32) {
        let name = match (lane, self.payloads.endpoint()) {
            (Lane::Packets, _) => Some(self.mailbox.endpoint().name().to_vec()),
            (Lane::Payloads, endpoint) => endpoint.map(|it| it.name().to_vec()),
        };
        if self.payloads.endpoint().is_none() {
            self.stop_zero_copy(peer);
        }
        if let Some(name) = name.filter(|_| self.may_connect(peer)) {
            self.tcp.say(peer, Note::Ready { lane, round, name });
            if self.profile.connect_blocks {
                self.handshakes.answered.push((peer, lane, Instant::now()));
            }
            self.want(peer, lane);
        }
    }

    pub(super) fn hear_ready(&mut self, peer: Rank, lane: Lane, round: u32, name: &[u8]) {
        let Handshakes { round: latest, asked, answered, .. } = &mut self.handshakes;
        let is_this = |it: &mut (Rank, Lane, _)| (it.0, it.1, round) == (peer, lane, *latest);
        let question = asked.extract_if(.., is_this).next();
        let is_safe = question.is_some_and(|it| it.2.elapsed() < ANSWERER_PATIENCE / 2)
            && (lane == Lane::Packets || answered.iter().all(|it| it.1 == Lane::Payloads));
        if (is_safe || !self.profile.connect_blocks)
            && self.links.open(peer).connections[lane as usize] == Connection::Asked
        {
            self.begin_greeting(peer, lane, name);
        }
        if question.is_some() {
            self.tcp.say(peer, Note::Done { lane });
        }
    }

    pub(super) fn hear_done(&mut self, peer: Rank, lane: Lane) {
        let answered = &mut self.handshakes.answered;
        let oldest = answered.iter().position(|it| (it.0, it.1) == (peer, lane));
        oldest.map(|index| answered.remove(index));
    }

    fn begin_greeting(&mut self, peer: Rank, lane: Lane, name: &[u8]) {
        let inserted = match (lane, self.payloads.endpoint()) {
            (Lane::Packets, _) => self.mailbox.insert(name),
            (Lane::Payloads, Some(endpoint)) => endpoint.insert(name),
            (Lane::Payloads, None) => return,
        };
        match inserted {
            Ok(to) => self.links.open(peer).connections[lane as usize] = Connection::Greeting(to),
            Err(error) => return self.tcp.fail(peer, &error.to_string()),
        }
        match (self.greet(peer, lane), self.profile.connect_blocks) {
            (true, _) => {}
            (false, true) => self.links.open(peer).connections[lane as usize] = Connection::Asked,
            (false, false) => self.handshakes.pending.push((peer, lane)),
        }
    }

    /// Returns false if that must be tried again.
    fn greet(&mut self, peer: Rank, lane: Lane) -> bool {
        let Connection::Greeting(to) = self.links.open(peer).connections[lane as usize] else {
            return true;
        };
        let is_taken = match lane {
            Lane::Packets => Ok(self.send_packet((peer, to), (Kind::Report, 0), 0..0)),
            Lane::Payloads => self.payloads.greet(to),
        };
        match is_taken {
            Ok(false) => return false,
            Ok(true) => self.links.open(peer).connections[lane as usize] = Connection::Made(to),
            Err(()) => self.stop_zero_copy(peer),
        }
        if lane == Lane::Payloads {
            self.tcp.say(peer, Note::ReadyForPayloads);
        }
        true
    }

    /// Polls until no peer relies on this rank's polling, and it waits for none.
    #[cold]
    pub(super) fn hold_poll_open(&mut self, events: &mut impl Events) {
        while self.handshakes.holds_poll() {
            let pass = Instant::now();
            self.polls_to_streams = 0;
            if !self.poll_once(events) {
                std::thread::yield_now();
            }
            let Handshakes { asked, answered, .. } = &mut self.handshakes;
            // A rank that was held up has not kept its promise yet, and an asker may be connecting.
            if pass.elapsed() > ANSWERER_PATIENCE / 2 {
                answered.iter_mut().for_each(|(.., since)| *since = Instant::now());
            }
            for (peer, lane, _) in asked.extract_if(.., |it| it.2.elapsed() > ASKER_PATIENCE) {
                self.tcp.say(peer, Note::Done { lane });
            }
            answered.retain(|&(peer, _, since)| {
                since.elapsed() < ANSWERER_PATIENCE && self.tcp.is_open(peer)
            });
        }
    }

    /// The streams need descriptors more than a provider does, and psm ends the process if it lacks
    /// one. Within a host psm also needs a named file, which a forked child removes when it exits.
    fn may_connect(&self, peer: Rank) -> bool {
        let spare = [(); SPARE_DESCRIPTORS].map(|()| self.tcp.descriptor().try_clone_to_owned());
        let may_have_lost_file = self.profile.connect_blocks
            && has_forked()
            && self.tcp.roster.known_host(peer) == self.tcp.job.host;
        spare.iter().all(Result::is_ok) && !may_have_lost_file
    }

    /// Connects both lanes to every peer, while those do the same.
    pub(in crate::transport) fn connect_all(&mut self) -> Result<(), String> {
        let peers = (0..self.tcp.job.size).map(Rank).filter(|&peer| self.tcp.is_present(peer));
        let (peers, began, mut kept) = (Vec::from_iter(peers), Instant::now(), Deferred::default());
        loop {
            let mut waiting = peers.clone();
            waiting.retain(|&peer| self.connect_both_lanes(peer));
            let lost = waiting.iter().find(|&&peer| !self.tcp.is_present(peer));
            let is_late = began.elapsed() > START_PATIENCE;
            // A greeting that the provider still holds would not leave while this rank votes.
            if waiting.is_empty() && (is_late || !self.mailbox.is_sending()) {
                return Ok(());
            } else if let Some(&peer) = lost.or(waiting.first().filter(|_| is_late)) {
                let host = self.tcp.host(peer);
                let reason = format!("the provider cannot connect to rank {peer} on {host}");
                return Err(self.tcp.explain(peer, &reason).to_string());
            }
            if self.ticked.elapsed() > TICK {
                self.tick(Instant::now(), &Awaited::default(), &mut kept);
            }
            if !self.poll(&mut kept) {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }

    /// Takes the next step, and returns whether either rank has one left.
    fn connect_both_lanes(&mut self, peer: Rank) -> bool {
        if self.profile.connect_blocks {
            self.forget_unanswered(peer);
        }
        let link = self.links.open(peer);
        let lanes = &LANES[..if link.has_stopped_zero_copy { 1 } else { 2 }];
        let is_made = |lane: Lane| link.address(lane).is_some() && link.is_greeted[lane as usize];
        let unmade = lanes.iter().copied().find(|&lane| !is_made(lane));
        unmade.map(|lane| self.want(peer, lane)).is_some()
    }
}
