//! The transport over libfabric, which carries everything in the provider's tagged calls.
//!
//! Frames go as [`packets`], within a [`window`]. Long payloads go between the users' buffers on a
//! second endpoint ([`payloads`]). A [`Tcp`] transport beside them does what no provider can: it takes
//! a link's frames until the provider has connected ([`handshake`]), and tells a busy peer from a
//! dead one.

mod deferred;
mod flush;
mod handshake;
mod link;
mod packets;
mod payloads;
mod shorthand;
#[cfg(test)]
mod tests;
mod window;
mod zero_copy;

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire_fabric::{Kind, Mailbox, Offer, Options, Pool, Profile, Readiness};
use rustix::event::epoll;

use self::deferred::Deferred;
use self::handshake::Handshakes;
use self::payloads::Payloads;
use super::sleep::{Idleness, Sight, add_to_set};
use super::table::PeerTable;
use super::tcp::Tcp;
use super::wire::note::{Lane, Note};
use super::wire::tag::USED_BITS;
use super::{Awaited, Class, Events, Frame, Link, MAX_FRAME_HEADER, Sleep, Transport, ZeroCopy};
use crate::log::log;
use crate::{Rank, Result, Settings};

/// Reading the streams takes a system call, so idle ones are read once in this many polls.
const POLLS_PER_STREAM_READ: u32 = 1024;

/// The most polls with which a rank takes all that the provider has.
const POLLS_PER_DRAIN: usize = 256;

pub(crate) struct Ofi {
    // Users' buffers are given back first, and peers learn of a failure last.
    payloads: Payloads,
    mailbox: Mailbox,
    pub(super) tcp: Tcp,
    profile: Profile,
    /// The part of the job's key that is mixed into tags.
    key: u64,
    links: PeerTable<link::Link>,
    /// The links that have early packets, or owe an answer.
    listed: Vec<Rank>,
    handshakes: Handshakes,
    deferred: Deferred,
    /// In how many polls the streams are read, and how many it was after the last read.
    polls_to_streams: u32,
    stream_stride: u32,
    /// An epoll set of the descriptors that wake a sleeper.
    set: OwnedFd,
    idleness: Idleness,
    /// Whether the provider has had no room for a packet since the last sleep.
    was_refused: bool,
    ticked: Instant,
    /// After how long a rank that lingers reports it.
    stall_report: Option<Duration>,
}

impl Ofi {
    pub(super) fn open(offer: &Offer, tcp: Tcp, settings: &Settings) -> Result<Self, String> {
        let (job, profile, tag_mask) = (&tcp.job, offer.profile(), offer.tag_mask());
        if tag_mask < USED_BITS {
            return Err(format!("{offer:?} matches only {} tag bits", tag_mask.count_ones()));
        }
        let key = (job.key ^ job.key >> 64) as u64 & tag_mask;
        let options = Options { peers: job.size as usize, job: job.id };
        let pool = Pool { packet_len: profile.packet_len, receives: profile.receives };
        Ok(Self {
            mailbox: Mailbox::open(offer, options, pool)
                .map_err(|error| format!("{offer:?} cannot be opened: {error}"))?,
            payloads: Payloads::open(offer, options, key),
            links: PeerTable::new(job.size),
            tcp,
            profile,
            key,
            listed: Vec::new(),
            handshakes: Handshakes::default(),
            deferred: Deferred::default(),
            polls_to_streams: 0,
            stream_stride: 0,
            set: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(|error| format!("cannot make an epoll set: {error}"))?,
            idleness: Idleness::default(),
            was_refused: false,
            ticked: Instant::now(),
            stall_report: Some(settings.stall_report).filter(|after| !after.is_zero()),
        })
    }

    /// The peers whose links are `chosen`, and that have not been seen to leave.
    fn present_peers(&self, chosen: impl Fn(&link::Link) -> bool) -> Vec<Rank> {
        self.links.peers(chosen).into_iter().filter(|&peer| self.tcp.is_present(peer)).collect()
    }

    /// Why payloads are copied, if the endpoint for them has been given up.
    pub(super) fn notice(&self) -> Option<String> {
        self.payloads.failure.clone()
    }

    fn is_over_tcp(&self) -> bool {
        self.profile.kind == Kind::Tcp
    }

    #[inline]
    fn poll_once(&mut self, events: &mut impl Events) -> bool {
        let mut moved = false;
        self.polls_to_streams = self.polls_to_streams.saturating_sub(1);
        if self.polls_to_streams == 0 || self.tcp.has_unsent() {
            moved = self.poll_streams();
        } else if !self.payloads.is_idle() {
            moved = self.poll_payloads();
        }
        // Frames from the streams come before the packets that follow them.
        if !self.deferred.is_empty() {
            self.replay(events);
            moved = true;
        }
        moved |= self.poll_packets(events);
        if !self.listed.is_empty() {
            moved |= self.attend_to_links(events);
        }
        moved
    }

    /// Also polls the endpoint for payloads, which peers may be connecting to.
    #[inline(never)]
    fn poll_streams(&mut self) -> bool {
        let heard = self.tcp.poll(&mut self.deferred);
        let idle = (2 * self.stream_stride).clamp(1, POLLS_PER_STREAM_READ);
        self.stream_stride = if heard { 0 } else { idle };
        self.polls_to_streams = self.stream_stride;
        for (peer, note) in std::mem::take(&mut self.tcp.notes) {
            self.hear(peer, note);
        }
        self.advance_handshakes();
        self.poll_payloads() | heard
    }

    #[inline(never)]
    fn poll_payloads(&mut self) -> bool {
        let moved = self.payloads.poll();
        self.count_ended_transfers();
        moved
    }

    fn hear(&mut self, peer: Rank, note: Note) {
        match note {
            Note::Flush { .. } | Note::Received { .. } => _ = self.hear_flush(peer, &note),
            Note::Done { lane } => self.hear_done(peer, lane),
            _ if !self.tcp.is_present(peer) => {}
            Note::Ask { lane, round } => self.hear_ask(peer, lane, round),
            Note::Ready { lane, round, name } => self.hear_ready(peer, lane, round, &name),
            Note::ReadyForPayloads => {
                self.links.open(peer).is_greeted[Lane::Payloads as usize] = true
            }
            Note::Refused { tag } => self.hear_refusal(peer, tag),
            Note::StopZeroCopy => self.stop_zero_copy(peer),
        }
    }

    /// How much the descriptor of one of the provider's endpoints shows. `None` if it has work.
    fn sight(set: &OwnedFd, readiness: Readiness, fd: Option<BorrowedFd<'_>>) -> Option<Sight> {
        match readiness {
            Readiness::Busy => None,
            Readiness::Armed if fd.is_some_and(|fd| add_to_set(set, fd).is_ok()) => {
                Some(Sight::All)
            }
            _ => Some(Sight::Nothing),
        }
    }
}

impl Transport for Ofi {
    fn connect(&mut self, peer: Rank) -> Result<Link> {
        let link = self.tcp.connect(peer)?;
        // A first send that leaves at once must not hide that its peer has said goodbye.
        if self.links.open(peer).address(Lane::Packets).is_some() {
            self.tcp.poll(&mut self.deferred);
            self.polls_to_streams = 0;
        }
        Ok(Link {
            max_payload: self.profile.packet_len - packets::PADDING - MAX_FRAME_HEADER,
            ..link
        })
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        self.tcp.host(peer)
    }

    #[inline]
    fn send(&mut self, peer: Rank, class: Class, frame: &Frame<'_>) -> bool {
        self.send_frame(peer, class, frame)
    }

    /// On an adapter a round trip takes less time than copying a head would.
    fn head_room(&mut self, peer: Rank, len: usize) -> usize {
        let link = self.links.get(peer).filter(|_| self.is_over_tcp());
        link.map_or(0, |link| len.min(link.window.spare_bytes() as usize / 2))
    }

    #[inline]
    fn in_flight(&mut self, peer: Rank) -> u64 {
        match self.links.get(peer).filter(|link| link.switched_to.is_some()) {
            Some(link) => link.window.in_flight(),
            None => self.tcp.in_flight(peer),
        }
    }

    unsafe fn post_zero_copy(&mut self, side: ZeroCopy, receivers_tag: Option<u64>) -> Option<u64> {
        // SAFETY: the conditions are the same.
        unsafe {
            match receivers_tag {
                Some(tag) => self.post_zero_copy_send(side, tag),
                None => self.post_zero_copy_receive(side),
            }
        }
    }

    fn cancel_zero_copy(&mut self, token: u64, is_under_way: bool) {
        self.take_back(token, is_under_way);
    }

    #[inline]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        let mut moved = self.poll_once(events);
        if self.handshakes.holds_poll() {
            self.hold_poll_open(events);
            moved = true;
        }
        self.idleness.end_if(moved)
    }

    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        self.polls_to_streams = 0;
        let _ = (0..POLLS_PER_DRAIN).any(|_| !self.poll(events));
        let payloads = self.payloads.endpoint().and_then(|endpoint| endpoint.next_error());
        // They name no peer. Whether one has gone shows on its stream.
        for error in payloads.into_iter().chain(std::iter::from_fn(|| self.mailbox.next_error())) {
            log!(WARN, rank = self.tcp.job.rank.0, "the provider reports {error}");
        }
        for peer in self.present_peers(|_| true) {
            self.forget_unanswered(peer);
            // What a closed endpoint had yet to send is lost, even of a transfer that has ended here.
            if self.payloads.failure.is_some() || self.has_lost(peer, Lane::Payloads) {
                self.stop_zero_copy(peer);
            }
        }
        self.tick_packets(now, awaited);
        self.replay(events);
    }

    fn prepare_sleep(&mut self) -> Option<Sleep> {
        self.polls_to_streams = 0;
        let has_work = !(self.deferred.is_empty() && self.tcp.notes.is_empty());
        let mut worst = self.tcp.arm().filter(|_| !has_work && self.payloads.ended.is_empty())?;
        if add_to_set(&self.set, self.tcp.descriptor()).is_err() {
            worst = Sight::Nothing;
        }
        let readiness = self.mailbox.arm();
        worst = worst.max(Self::sight(&self.set, readiness, self.mailbox.endpoint().descriptor())?);
        let has_payloads = !self.payloads.is_idle();
        if let Some(endpoint) = self.payloads.endpoint() {
            worst = match Self::sight(&self.set, endpoint.arm(), endpoint.descriptor())? {
                Sight::Nothing if has_payloads => Sight::NotEvenProgress,
                sight => worst.max(sight),
            };
        }
        let is_sending = std::mem::take(&mut self.was_refused) || self.mailbox.is_sending();
        if is_sending || has_payloads || !(self.handshakes.is_idle() && self.listed.is_empty()) {
            worst = worst.max(Sight::Arrivals);
        }
        Some(self.idleness.sleep(self.set.as_raw_fd(), worst))
    }

    fn disown(&mut self, peer: Rank) {
        self.tcp.disown(peer);
        self.stop_zero_copy(peer);
        self.links.remove(peer);
    }

    fn settled(&mut self) -> bool {
        self.polls_to_streams = 0;
        self.flush_all().is_empty() & self.tcp.settled()
    }

    /// The last reports complete sends that have arrived, but that their senders count as in flight.
    fn close(&mut self) {
        for peer in self.present_peers(|link| link.told != link.received) {
            self.report_over_tcp(peer);
        }
        self.tcp.close();
    }
}
