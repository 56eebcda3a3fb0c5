//! Frames as packets: each is one tagged message, and lands in a posted buffer of the peer's.
//!
//! The provider matches packets in order, but may complete them in any, so their tags number them.
//! The first says where the frames on the TCP stream end, and waits until those have been read.
#![forbid(unsafe_code)]

use std::ops::Range;

use nearwire_fabric::{Address, HEADROOM};

use super::link::Link;
use super::window::{Amount, Window};
use super::{Ofi, POLLS_PER_DRAIN};
use crate::Rank;
use crate::buffer::{LINE, LONG_COPY, Part};
use crate::transport::wire::note::Lane;
use crate::transport::wire::tag::{Kind, NUMBER_BITS, Tag, distance};
use crate::transport::{Class, Events, Frame, MAX_FRAME_HEADER, Transport};

/// Marks the token of a packet that has no number. The rest is the peer above the number.
const UNNUMBERED: u64 = 1 << 63;

/// No window is as long as this.
const HORIZON: u32 = 1 << (NUMBER_BITS - 1);

/// A long frame lies this far into its packet, so that its payload starts on a cache line as the packet
/// does. The C library copies much faster between such places.
pub(super) const PADDING: usize = MAX_FRAME_HEADER.next_multiple_of(LINE) - MAX_FRAME_HEADER;

/// The padding of a frame, or of a packet, of `len` bytes.
#[inline]
fn padding(len: usize) -> usize {
    if len < LONG_COPY { 0 } else { PADDING }
}

/// Copies a payload into its packet. Past 2 KiB the C library would use a string instruction, which
/// adds a tenth to the latency of a few kilobytes that the provider reads straight back.
#[inline(always)]
fn stage(payload: Part<'_>, out: &mut [u8]) {
    const PIECE: usize = 2 << 10;
    match payload {
        Part::Bytes(bytes) if (PIECE..=8 * PIECE).contains(&bytes.len()) => {
            for (to, from) in out.chunks_mut(PIECE).zip(bytes.chunks(PIECE)) {
                to.copy_from_slice(from);
            }
        }
        _ => payload.copy_to(out),
    }
}

impl Ofi {
    #[inline]
    pub(super) fn send_frame(&mut self, peer: Rank, class: Class, frame: &Frame<'_>) -> bool {
        if self.is_nearly_full(peer) {
            self.read_reports(peer);
        }
        let Some(link) = self.links.get(peer).filter(|_| self.tcp.is_present(peer)) else {
            return false;
        };
        let Some(to) = link.switched_to else { return self.send_unswitched(peer, class, frame) };
        let Some(out) = self.mailbox.stage().filter(|_| link.window.has_room(class)) else {
            return false;
        };
        let (start, len) = (padding(frame.len()), frame.len());
        let out = &mut out[start..][..len];
        frame.write_with(out, stage);
        let may_repeat = start == 0 && frame.header_len >= HEADROOM && class != Class::Control;
        let prefix = may_repeat.then_some([frame.header[0], frame.header[1]]);
        let (shorthand, omitted) = prefix.map_or((0, 0), |it| link.prefixes_sent.shorten(it));
        let asks = link.window.wants_report(start + len - omitted);
        let kind = if asks { Kind::FrameWantingReport } else { Kind::Frame };
        let is_taken = self.send_packet((peer, to), (kind, shorthand), omitted..start + len);
        if let (true, Some(prefix), Some(link)) = (is_taken, prefix, self.links.get_mut(peer)) {
            link.prefixes_sent.remember(shorthand, prefix);
        }
        is_taken
    }

    #[inline]
    fn is_nearly_full(&self, peer: Rank) -> bool {
        self.links.get(peer).is_some_and(|link| link.window.is_nearly_full())
    }

    /// A program that only sends makes no poll, and its window must open all the same.
    #[cold]
    fn read_reports(&mut self, peer: Rank) {
        let _ = (0..POLLS_PER_DRAIN)
            .all(|_| self.deferring(Self::poll_packets) && self.is_nearly_full(peer));
    }

    /// Switches to the provider if that has connected and no frame waits for the stream.
    #[cold]
    fn send_unswitched(&mut self, peer: Rank, class: Class, frame: &Frame<'_>) -> bool {
        if let Some(to) = self.links.open(peer).address(Lane::Packets)
            && self.tcp.in_flight(peer) == 0
        {
            self.links.open(peer).window = Window::new(self.window_size(peer));
            let end = self.tcp.streams.open(peer).due.to_le_bytes();
            if self.mailbox.stage().map(|out| out[..end.len()].copy_from_slice(&end)).is_some()
                && self.send_packet((peer, to), (Kind::Switch, 0), 0..end.len())
            {
                self.links.open(peer).switched_to = Some(to);
                return self.send_frame(peer, class, frame);
            }
        }
        self.want(peer, Lane::Packets);
        self.tcp.send(peer, class, frame)
    }

    /// A provider over TCP keeps what its socket refuses. That socket began as large as this rank's
    /// own to the same peer, and the kernel may count each byte twice.
    fn window_size(&mut self, peer: Rank) -> Amount {
        let socket = self.is_over_tcp().then(|| self.tcp.streams.open(peer).first_buffer / 2);
        let bytes = self.profile.window_bytes.min(socket.unwrap_or(usize::MAX));
        Amount { packets: self.profile.window_packets as u32, bytes: bytes.max(1) as u64 }
    }

    /// Sends this `part` of what has been staged. Returns whether the provider has taken it.
    #[inline(always)]
    pub(super) fn send_packet(
        &mut self,
        (peer, to): (Rank, Address),
        (kind, shorthand): (Kind, u8),
        part: Range<usize>,
    ) -> bool {
        let Some(link) = self.links.get_mut(peer) else { return false };
        let (number, received) = (link.window.next(), link.received);
        let tag =
            Tag { source: self.tcp.job.rank, kind, number, received, shorthand }.encode(self.key);
        let numbered = if kind == Kind::Report { UNNUMBERED } else { u64::from(number) };
        match self.mailbox.send(to, tag, u64::from(peer.0) << 32 | numbered, part.clone()) {
            Ok(true) => (link.told, link.owes_report) = (received, false),
            Ok(false) => {
                self.was_refused = true;
                return false;
            }
            Err(error) => {
                self.tcp.fail(peer, &error.to_string());
                return false;
            }
        }
        if kind != Kind::Report {
            let is_held = self.profile.holds_sends && kind != Kind::Switch;
            link.window.push(part.len(), kind == Kind::FrameWantingReport, is_held);
        }
        if self.profile.holds_sends {
            self.take_completions();
        }
        true
    }

    #[inline(never)]
    fn take_completions(&mut self) {
        while let Some((token, outcome)) = self.mailbox.next_sent() {
            let peer = Rank(((token & !UNNUMBERED) >> 32) as u32);
            match (outcome, self.links.get_mut(peer)) {
                (Err(error), _) => self.tcp.fail(peer, &error.to_string()),
                (_, Some(link)) if token & UNNUMBERED == 0 => link.window.complete(token as u32),
                _ => {}
            }
        }
    }

    /// Delivers what the provider has received, until the caller wants no more. Returns whether
    /// anything moved.
    #[inline]
    pub(super) fn poll_packets(&mut self, events: &mut impl Events) -> bool {
        let moved = self.mailbox.has_received()
            || self.mailbox.progress().unwrap_or_else(|error| {
                self.tcp.break_down(&error.to_string());
                false
            });
        if self.mailbox.has_sent() {
            self.take_completions();
        }
        while let Some((tag, packet)) = self.mailbox.next_received() {
            // One from outside the job, or from a rank that has been reported as gone, is dropped.
            let Some(tag @ Tag { source, .. }) = Tag::decode(tag, self.key) else { continue };
            let Some(link) = self.links.get_mut(source) else { continue };
            link.window.report(tag.received);
            let (ahead, mut wants_more) = (distance(link.received, tag.number), true);
            match tag.kind {
                Kind::Report => link.is_greeted[Lane::Packets as usize] = true,
                Kind::Frame | Kind::FrameWantingReport if ahead == 0 => {
                    wants_more = events.frame(source, link.unpack(tag, packet), None);
                }
                _ if ahead < HORIZON => {
                    link.early.insert(link.received.wrapping_add(ahead), (tag, packet.to_vec()));
                }
                _ => {}
            }
            link.list(source, &mut self.listed);
            if !wants_more {
                break;
            }
        }
        moved
    }

    /// Delivers the early packets whose turn has come, and sends what is owed. Returns whether it
    /// delivered any.
    #[inline(never)]
    pub(super) fn attend_to_links(&mut self, events: &mut impl Events) -> bool {
        let (mut listed, mut moved) = (std::mem::take(&mut self.listed), false);
        listed.retain(|&peer| {
            moved |= self.deliver_early(peer, events);
            self.answer_flush(peer, false);
            if self.links.get(peer).is_some_and(|link| link.owes_report) {
                self.report(peer);
            }
            self.links.get_mut(peer).is_some_and(|link| {
                link.is_listed = link.needs_attention();
                link.is_listed
            })
        });
        self.listed = listed;
        moved
    }

    fn deliver_early(&mut self, peer: Rank, events: &mut impl Events) -> bool {
        let Some(link) = self.links.get_mut(peer) else { return false };
        let before = link.received;
        while let Some((tag, mut packet)) = link.early.remove(&link.received) {
            let streamed = self.tcp.streams.open(peer).received;
            if tag.kind != Kind::Switch {
                events.frame(peer, link.unpack(tag, &mut packet), None);
            } else if packet.last_chunk().map(|end| u64::from_le_bytes(*end)) <= Some(streamed) {
                link.received = link.received.wrapping_add(1);
            } else {
                link.early.insert(link.received, (tag, packet));
                self.polls_to_streams = 0;
                break;
            }
        }
        link.received != before
    }

    /// Tells `peer` how many of its packets have arrived, unless the provider has no room yet.
    fn report(&mut self, peer: Rank) {
        match self.links.open(peer).address(Lane::Packets).filter(|_| self.tcp.is_present(peer)) {
            Some(to) => _ = self.send_packet((peer, to), (Kind::Report, 0), 0..0),
            None => self.report_over_tcp(peer),
        }
    }
}

impl Link {
    /// Counts the `packet` whose turn it is, and gives its frame.
    #[inline]
    fn unpack<'a>(&mut self, tag: Tag, packet: &'a mut [u8]) -> &'a [u8] {
        self.received = self.received.wrapping_add(1);
        self.owes_report |= tag.kind == Kind::FrameWantingReport;
        let start = padding(packet.len() - HEADROOM);
        self.prefixes_received.restore(tag.shorthand, &mut packet[start..])
    }

    /// Adds its `peer` to the `list` of those that polls attend to, if it needs that.
    #[inline]
    pub(super) fn list(&mut self, peer: Rank, list: &mut Vec<Rank>) {
        if self.needs_attention() && !std::mem::replace(&mut self.is_listed, true) {
            list.push(peer);
        }
    }

    #[inline]
    fn needs_attention(&self) -> bool {
        self.owes_report || !self.early.is_empty() || self.flushes.awaited.is_some()
    }
}
