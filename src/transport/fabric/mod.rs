//! The transport between hosts, over libfabric.
//!
//! Frames travel as records: in an adapter's packets ([`packets`]), or on a TCP stream to the peer
//! ([`tcp`]). Large payloads go straight between users' buffers through the provider ([`bulk`]).
//! Whether a peer is alive is asked of its kernel, never guessed from its silence, and ranks tell
//! each other who has left ([`detector`]).

mod alarm;
mod bulk;
mod departures;
mod detector;
mod handshake;
mod packets;
mod reading;
mod roster;
mod routes;
mod start;
mod tcp;
#[cfg(test)]
mod tests;
mod wire;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use nearwire_fabric::Readiness;

use self::alarm::{Alarm, Sight};
use self::bulk::Bulk;
use self::detector::Detector;
use self::handshake::Handshakes;
use self::packets::Incoming;
use self::roster::{Roster, Standing};
use self::routes::Routes;
pub use self::start::{Device, ProviderInfo, providers};
use self::wire::packet::{Header, LONGEST_HEAD, Outgoing, Record};
#[cfg(fuzzing)]
pub use self::wire::parse_all;
use super::{Awaited, Class, Departure, Events, Frame, Job, Link, Nap, Placement, Transport};
use crate::error::Failure;
use crate::{Error, Rank, Result};

/// Beside an adapter, whose polls make no system call, idle streams are read once in this many.
const POLLS_PER_STREAM_READ: u32 = 1024;

pub(crate) struct Fabric {
    // Users' buffers are given back first, and peers learn of a failure last.
    bulk: Bulk,
    routes: Routes,
    detector: Detector,
    handshakes: Handshakes,
    roster: Roster,
    alarm: Alarm,
    job: Job,
    provider: String,
    device: Device,
    /// The shortest payload that is placed. It is the same on every rank.
    place_from: usize,
    ip: IpAddr,
    notices: Vec<String>,
    /// Since when this process has lacked a descriptor that it needs.
    starved_since: Option<Instant>,
    /// In how many polls the streams are read, and how many it was after the last read.
    polls_to_streams: u32,
    stream_stride: u32,
    closing: bool,
}

impl Fabric {
    /// The libfabric provider that the job uses.
    pub fn provider(&self) -> &str {
        &self.provider
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What the user should hear about the provider.
    pub fn notices(&self) -> Vec<String> {
        self.notices.iter().cloned().chain(self.bulk.failure()).collect()
    }

    /// Says that another transport serves `peer`, so this one never reports it.
    pub fn leave_out(&mut self, peer: Rank) {
        self.roster.strike_off(peer);
    }

    /// Prepares to exchange records with `peer`, and returns its allowance. Nothing is sent.
    #[cold]
    fn open(&mut self, peer: Rank) -> Result<u64, String> {
        let address = self.roster.address(peer)?;
        self.routes.streams.set_address(peer, address.listener_for(self.job.rank));
        if let Some(packets) = self.routes.packets.as_mut().filter(|it| it.get(peer).is_none()) {
            packets.open(peer, &address.name, &self.job)?;
        }
        let allowance = address.allowance;
        // A queue that is made after its peer has left would never empty.
        if self.roster.standing(peer) != Standing::Present {
            self.routes.sever(peer);
        }
        Ok(allowance)
    }

    #[inline]
    fn poll_once(&mut self, events: &mut impl Events) -> bool {
        self.routes.packets.iter_mut().for_each(|packets| packets.acknowledge_owed());
        let mut moved = self.routes.flush();
        let mut due = self.read_packets(events);
        let Routes { packets, streams } = &mut self.routes;
        due |= packets.as_mut().is_some_and(|packets| packets.resolve_kept(streams));
        self.polls_to_streams = self.polls_to_streams.saturating_sub(1);
        if self.polls_to_streams == 0 {
            let heard = self.read_streams(Some(events));
            if self.routes.packets.is_some() {
                let idle = (2 * self.stream_stride).clamp(1, POLLS_PER_STREAM_READ);
                self.stream_stride = if heard { 0 } else { idle };
                self.polls_to_streams = self.stream_stride;
            }
            due |= heard;
        }
        if !self.bulk.is_idle() {
            due |= self.bulk.poll(&mut self.routes, events);
        }
        self.bulk.post_notes(&mut self.routes);
        if due {
            self.routes.flush();
        }
        moved |= due;
        if moved {
            self.alarm.something_moved();
        }
        moved
    }

    /// Takes what the provider has received. Returns whether anything moved.
    #[inline]
    fn read_packets(&mut self, events: &mut impl Events) -> bool {
        let Some(packets) = &mut self.routes.packets else { return false };
        let mut moved = packets.progress().unwrap_or_else(|error| {
            self.break_down(&error.to_string());
            false
        });
        while let Some((packet, len)) =
            self.routes.packets.as_mut().and_then(|packets| packets.mailbox.next_received())
        {
            self.take_packet(&Incoming::Pooled(&packet, len), events);
            if let Some(packets) = &mut self.routes.packets {
                packets.mailbox.release(packet);
            }
            moved = true;
        }
        moved
    }

    /// Delivers a packet's records when their turn comes. One from outside the job is dropped.
    #[inline]
    fn take_packet(
        &mut self,
        packet: &Incoming<'_>,
        events: &mut (impl Events + ?Sized),
    ) -> Option<()> {
        let packets = self.routes.packets.as_ref()?;
        let (header, _) = Header::decode(packet.bytes(&packets.mailbox))?;
        let peer = header.source;
        if header.key != self.job.key || self.roster.standing(peer) == Standing::Gone {
            return None;
        }
        if packets.get(peer).is_none() {
            self.open(peer).map_err(|reason| self.give_up(peer, &reason)).ok()?;
        }
        let accepted = self.routes.packets.as_mut()?.accept(header, packet, |mut records| {
            while !records.is_empty() {
                deliver(peer, Record::take(&mut records)?, &mut self.bulk, events)?;
            }
            Some(())
        });
        if accepted.is_none() {
            self.give_up(peer, "it sent a malformed packet");
        }
        accepted
    }

    #[cold]
    fn hear_goodbye(&mut self, peer: Rank, expected: Option<u32>) {
        let queue = self.routes.packets.as_mut().and_then(|packets| packets.get_mut(peer));
        if let (Some(queue), Some(number)) = (queue, expected) {
            queue.acknowledged(number);
        }
        self.routes.streams.heard_goodbye(peer);
        self.routes.streams.acknowledge(peer);
        self.detector.closing(peer);
        self.leave(peer, Departure::Closed);
    }
}

/// `None` if the record makes no sense.
#[inline]
fn deliver(
    peer: Rank,
    record: Record<'_>,
    bulk: &mut Bulk,
    events: &mut (impl Events + ?Sized),
) -> Option<()> {
    match record {
        Record::Frame(frame) => events.frame(peer, frame),
        Record::Note(note) => bulk.note(peer, note),
        Record::Chunk { key, offset, bytes } => bulk.chunk((peer, key), offset, bytes)?,
        _ => return None,
    }
    Some(())
}

impl Transport for Fabric {
    fn connect(&mut self, peer: Rank) -> Result<Link> {
        let allowance = self.open(peer).map_err(|reason| {
            let (host, cause) = (self.host(peer), self.explain(peer, &reason));
            Error::PeerFailed(Failure { rank: peer, host, cause }.into())
        })?;
        let blocks = self.roster.known_host(peer) == self.job.host
            && self.bulk.port.profile.blocks_within_host(|name| std::env::var(name).ok());
        Ok(Link {
            allowance,
            max_payload: self.routes.max_record() - LONGEST_HEAD,
            instant: false,
            shares_memory: false,
            place_from: if blocks { usize::MAX } else { self.place_from },
        })
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        self.roster
            .address(peer)
            .map_or_else(|_| "an unknown host".into(), |address| address.host.clone())
    }

    #[inline]
    fn send(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        self.routes.write(peer, class, &Outgoing::frame(frame))
    }

    fn fragment(&self, peer: Rank, len: usize) -> usize {
        self.routes.fragment(peer, len)
    }

    fn room_to_carry(&mut self, peer: Rank, len: usize) -> Option<usize> {
        self.routes.packets.is_none().then(|| self.routes.streams.spare_window(peer, len))
    }

    #[inline]
    fn in_flight(&self, peer: Rank) -> u64 {
        self.routes.in_flight(peer)
    }

    unsafe fn place(&mut self, placement: Placement) {
        // SAFETY: the conditions are the same.
        unsafe { self.bulk.place(placement) };
        self.bulk.post_notes(&mut self.routes);
    }

    unsafe fn send_ahead(&mut self, placement: Placement) -> bool {
        // SAFETY: the conditions are the same.
        let taken = unsafe { self.bulk.send_ahead(placement) };
        self.bulk.post_notes(&mut self.routes);
        taken
    }

    fn decline(&mut self, peer: Rank, key: u64) {
        self.bulk.decline(peer, key);
        self.bulk.post_notes(&mut self.routes);
    }

    fn recall(&mut self, token: u64) {
        // A receiver that polls can free a buffer which was sent ahead, if it hears in time.
        self.bulk.retract(token);
        self.bulk.post_notes(&mut self.routes);
        self.routes.flush();
        self.bulk.withdraw(token);
        self.bulk.post_notes(&mut self.routes);
        self.routes.flush();
    }

    #[inline]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        let moved = self.poll_once(events);
        let shakes = self.has_handshakes_due();
        if shakes {
            self.shake_hands(events);
        }
        moved | shakes
    }

    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        self.watch(awaited);
        self.detect(now, awaited);
        self.check_descriptors(now);
        self.report_departures(now, events);
        self.bulk.tick(now, events);
        self.bulk.post_notes(&mut self.routes);
        self.routes.packets.iter_mut().for_each(|packets| packets.tick());
        self.routes.flush();
        self.polls_to_streams = 0;
    }

    fn prepare_nap(&mut self) -> Option<Nap> {
        self.polls_to_streams = 0;
        self.routes.streams.acknowledge_reads();
        self.routes.streams.cool();
        if self.bulk.has_outcomes() || self.routes.flush() {
            return None;
        }
        let sight = |readiness, descriptor| match readiness {
            Readiness::Busy => None,
            Readiness::Armed if self.alarm.include(descriptor) => Some(Sight::All),
            _ => Some(Sight::Nothing),
        };
        let idle = self.bulk.is_idle();
        let mut settled = idle && !self.closing && !self.routes.has_unsent();
        let mut worst = Sight::All;
        if let Some(mailbox) = self.routes.packets.as_mut().map(|packets| &mut packets.mailbox) {
            worst = sight(mailbox.arm(), mailbox.descriptor())?;
            settled &= mailbox.available() == mailbox.pool().sends;
        }
        let moving = self.bulk.is_moving();
        match self.bulk.endpoint() {
            Some(endpoint) if idle => self.alarm.exclude(endpoint.descriptor()),
            Some(endpoint) => match sight(endpoint.arm(), endpoint.descriptor())? {
                Sight::Nothing if moving => worst = Sight::NotEvenProgress,
                sight => worst = worst.max(sight),
            },
            None => {}
        }
        Some(self.alarm.nap(if settled { worst } else { worst.max(Sight::Arrivals) }))
    }

    fn disown(&mut self, peer: Rank) {
        self.routes.sever(peer);
        self.roster.strike_off(peer);
        self.give_up(peer, "it has broken the protocol");
    }

    fn settled(&mut self) -> bool {
        self.closing = true;
        self.routes.packets.iter_mut().for_each(|packets| packets.urge());
        self.routes.flush();
        self.routes.streams.is_settled()
            && self
                .routes
                .packets
                .as_ref()
                .is_none_or(|packets| packets.unsettled().next().is_none())
    }

    fn close(&mut self) {
        self.say_goodbye();
    }
}
