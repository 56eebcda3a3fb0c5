//! The transport between hosts, over libfabric.
//!
//! Frames travel as records in packets from one shared pool, in a numbered [lane](lane) for each
//! peer. Large payloads go straight between users' buffers on a second endpoint ([`bulk`]).
//! Whether a peer is alive is asked of its kernel ([`lifeline`]), never guessed from its silence.

mod alarm;
mod bulk;
mod departures;
mod lane;
mod lanes;
mod lifeline;
mod roster;
mod sequence;
mod start;
#[cfg(test)]
mod tests;
mod wire;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use nearwire_fabric::{Event, Mailbox, Readiness};

use self::alarm::Alarm;
use self::bulk::Bulk;
use self::lane::Lane;
use self::lanes::Lanes;
use self::lifeline::Lifelines;
use self::roster::{Roster, Standing};
use self::sequence::Arrival;
pub use self::start::{ProviderInfo, providers};
use self::wire::packet::{Header, Record};
#[cfg(fuzzing)]
pub use self::wire::parse_all;
use super::{
    Awaited, Class, Events, Frame, Job, Link, MAX_FRAME_HEADER, Nap, Placement, Transport,
};
use crate::error::Failure;
use crate::{Error, Rank, Result};

pub(crate) struct Fabric {
    // Users' buffers are given back first, and peers learn of a failure last.
    bulk: Bulk,
    mailbox: Mailbox,
    lanes: Lanes,
    lifelines: Lifelines,
    roster: Roster,
    alarm: Alarm,
    job: Job,
    provider: String,
    ip: IpAddr,
    notices: Vec<String>,
    /// Whether the pool has had a free packet since the last tick.
    pool_had_room: bool,
    /// Where the round of visits stands.
    last_visited: Rank,
    closing: bool,
}

impl Fabric {
    /// The libfabric provider that the job uses.
    pub fn provider(&self) -> &str {
        &self.provider
    }

    /// What the user should hear about the choice of provider.
    pub fn notices(&self) -> Vec<String> {
        self.notices.clone()
    }

    /// Says that another transport serves `peer`, so this one neither watches nor reports it.
    pub fn leave_out(&mut self, peer: Rank) {
        self.roster.strike_off(peer);
    }

    #[cold]
    fn open_lane(&mut self, peer: Rank) -> Result<(), String> {
        let address = self.mailbox.insert(&self.roster.card(peer)?.name);
        let Job { key, rank: source, .. } = self.job;
        let header =
            Header { key, source, sequence: 0, acknowledged: 0, urgent: false, trailing: false };
        self.lanes.insert(peer, Lane::new(address.map_err(|error| error.to_string())?, header));
        Ok(())
    }

    /// Takes a packet from the provider. One from outside the job is dropped.
    #[inline]
    fn receive(&mut self, packet: &nearwire_fabric::Packet, len: usize, events: &mut impl Events) {
        let Some((header, _)) = Header::decode(&self.mailbox.bytes(packet)[..len]) else { return };
        let peer = header.source;
        if header.key != self.job.key || self.roster.standing(peer) == Standing::Gone {
            return;
        }
        if self.lanes.get(peer).is_none()
            && let Err(reason) = self.open_lane(peer)
        {
            return self.lanes.fail(&mut self.mailbox, peer, reason);
        }
        let records = &self.mailbox.bytes(packet)[Header::LEN..len];
        if accept(header, records, &mut self.lanes, &mut self.bulk, events).is_none() {
            self.lanes.fail(&mut self.mailbox, peer, "it sent a malformed packet".into());
        }
    }

    /// A queue that cannot be read loses every peer.
    #[cold]
    fn break_down(&mut self, error: nearwire_fabric::Error) {
        for peer in (0..self.job.size).map(Rank) {
            if self.roster.standing(peer) == Standing::Present {
                self.lanes.fail(&mut self.mailbox, peer, error.to_string());
            }
        }
    }
}

/// Delivers a packet's records when their turn comes. `None` if the packet makes no sense.
#[inline]
fn accept(
    header: Header,
    records: &[u8],
    lanes: &mut Lanes,
    bulk: &mut Bulk,
    events: &mut impl Events,
) -> Option<()> {
    let peer = header.source;
    let lane = lanes.get_mut(peer)?;
    lane.acknowledged(header.acknowledged);
    if header.trailing {
        lane.inbox.sent_before(header.sequence);
    }
    if !records.is_empty() {
        match lane.inbox.arrive(header.sequence, records) {
            Arrival::Due => deliver(peer, records, lanes, bulk, events)?,
            Arrival::Early => {}
            Arrival::Impossible => return None,
        }
        while let Some(records) = lanes.get_mut(peer)?.inbox.take_due() {
            deliver(peer, &records, lanes, bulk, events)?;
        }
    }
    lanes.update(peer, |lane| {
        if lane.inbox.owes_report(header.urgent) {
            lane.acknowledge_soon();
        }
    });
    Some(())
}

#[inline]
fn deliver(
    peer: Rank,
    mut records: &[u8],
    lanes: &mut Lanes,
    bulk: &mut Bulk,
    events: &mut impl Events,
) -> Option<()> {
    while !records.is_empty() {
        match Record::take(&mut records)? {
            Record::Frame(frame) => events.frame(peer, frame),
            Record::Note(note) => bulk.note(peer, note, lanes),
            Record::Padding => {}
            Record::Chunk { key, offset, bytes } => {
                bulk.chunk((peer, key), offset, bytes, lanes)?
            }
        }
    }
    Some(())
}

impl Transport for Fabric {
    fn connect(&mut self, peer: Rank) -> Result<Link> {
        let opened = if self.lanes.get(peer).is_some() { Ok(()) } else { self.open_lane(peer) };
        let allowance = opened.and_then(|()| Ok(self.roster.card(peer)?.allowance));
        let allowance = allowance.map_err(|reason| {
            let (host, cause) = (self.host(peer), self.explain(peer, &reason));
            Error::PeerFailed(Failure { rank: peer, host, cause }.into())
        })?;
        let room = self.mailbox.pool().packet_len - Header::LEN - Record::PREFIX;
        let max_payload = room - MAX_FRAME_HEADER;
        Ok(Link {
            allowance,
            max_payload,
            instant: false,
            shares_memory: false,
            place_from: self.bulk.shortest_direct().max(max_payload + 1),
        })
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        self.roster.card(peer).map_or_else(|_| "an unknown host".into(), |card| card.host.clone())
    }

    #[inline]
    fn send(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        let fill = |record: &mut [u8]| frame.write(Record::frame(record));
        self.lanes.write(&mut self.mailbox, peer, class, (Record::PREFIX + frame.len(), 1), fill)
    }

    #[inline]
    fn in_flight(&self, peer: Rank) -> u64 {
        self.lanes.get(peer).map_or(0, Lane::in_flight)
    }

    unsafe fn place(&mut self, placement: Placement) {
        // SAFETY: the conditions are the same.
        unsafe { self.bulk.place(placement, &mut self.lanes) }
    }

    fn recall(&mut self, token: u64) {
        self.bulk.recall(token, &mut self.lanes);
        self.lanes.flush(&mut self.mailbox);
    }

    #[inline]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        self.lanes.begin_poll();
        let mut moved = self.lanes.has_unsent() && self.lanes.flush(&mut self.mailbox);
        if let Err(error) = self.mailbox.progress() {
            self.break_down(error);
        }
        let mut due = false;
        while let Some(event) = self.mailbox.next_event() {
            due = true;
            match event {
                Event::Received { packet, len } => {
                    self.receive(&packet, len, events);
                    self.mailbox.release(packet);
                }
                Event::Sent { token, outcome } => {
                    self.lanes.sent(&mut self.mailbox, token, outcome)
                }
            }
        }
        self.pool_had_room |= self.mailbox.available() > 0;
        if !self.bulk.is_idle() {
            due |= self.bulk.poll(&mut self.lanes, &mut self.mailbox, events);
        }
        if due && self.lanes.has_unsent() {
            self.lanes.flush(&mut self.mailbox);
        }
        moved |= due;
        if moved {
            self.alarm.something_moved();
        }
        moved
    }

    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        self.watch(awaited);
        self.learn_fates(now);
        self.report_departures(now, events);
        self.bulk.tick(now, &mut self.lanes, events);
        // Peers that do not poll hold every packet. If memory is refused, the others wait for them.
        if !std::mem::take(&mut self.pool_had_room) && self.mailbox.available() == 0 {
            let _ = self.mailbox.add_sends(self.mailbox.pool().sends);
        }
        self.lanes.tick(&mut self.mailbox);
    }

    fn prepare_nap(&mut self) -> Option<Nap> {
        if self.bulk.has_outcomes() || self.lanes.flush(&mut self.mailbox) {
            return None;
        }
        let wakes = |readiness, descriptor| match readiness {
            Readiness::Busy => None,
            Readiness::Armed => Some(self.alarm.include(descriptor)),
            Readiness::Unknown => Some(false),
        };
        let mut shows_all = wakes(self.mailbox.arm(), self.mailbox.descriptor())?;
        let idle = self.bulk.is_idle();
        match self.bulk.endpoint() {
            Some(endpoint) if idle => self.alarm.exclude(endpoint.descriptor()),
            Some(endpoint) => _ = wakes(endpoint.arm(), endpoint.descriptor())?,
            None => {}
        }
        // Providers connect and retransmit by timers, which no descriptor shows.
        shows_all &= idle && !self.closing && !self.lanes.has_unsent();
        Some(self.alarm.nap(shows_all && self.mailbox.available() == self.mailbox.pool().sends))
    }

    fn disown(&mut self, peer: Rank) {
        self.lanes.sever(&mut self.mailbox, peer);
        self.roster.strike_off(peer);
        self.lifelines.forget(peer);
    }

    fn settled(&mut self) -> bool {
        self.closing = true;
        self.learn_fates(Instant::now());
        self.lanes.update_all(Lane::urge);
        self.lanes.flush(&mut self.mailbox);
        self.lanes.unsettled().next().is_none()
    }

    fn close(&mut self) {
        self.say_goodbye();
    }
}
