//! Frames as packets: each is one tagged message, and lands in a posted buffer of the peer's.
//!
//! The provider matches packets in order, but may complete them in any, so their tags number them.
//! The first says where the frames on the TCP stream end, and waits until those have been read.
#![forbid(unsafe_code)]

use nearwire_fabric::Address;

use super::Ofi;
use super::link::Link;
use super::window::{Amount, Window};
use crate::Rank;
use crate::buffer::Part;
use crate::transport::wire::note::{Lane, Note};
use crate::transport::wire::tag::{Kind, NUMBER_BITS, Tag, distance};
use crate::transport::{Class, Events, Frame, MAX_FRAME_HEADER, Transport};

/// Marks the token of a packet that has no number. The rest is the peer above the number.
const UNNUMBERED: u64 = 1 << 63;

/// No window is as long as this.
const HORIZON: u32 = 1 << (NUMBER_BITS - 1);

/// A long frame lies this far into its packet, so that its payload starts on a cache line as the packet
/// does. The C library copies much faster between such places.
pub(super) const PADDING: usize = MAX_FRAME_HEADER.next_multiple_of(64) - MAX_FRAME_HEADER;
const PADDED_FROM: usize = 1536;

/// The padding of a frame, or of a packet, of `len` bytes.
#[inline]
fn padding(len: usize) -> usize {
    if len < PADDED_FROM { 0 } else { PADDING }
}

/// Copies a payload into its packet. Past 2 KiB the C library would use a string instruction, which
/// adds a tenth to the latency of a few kilobytes that the provider reads straight back.
#[inline]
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
    pub(super) fn send_frame(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        if self.links.get(peer).is_some_and(|link| link.window.is_nearly_full()) {
            self.read_reports();
        }
        let Some(link) = self.links.get(peer).filter(|_| self.tcp.is_present(peer)) else {
            return false;
        };
        let Some(to) = link.switched_to else { return self.send_unswitched(peer, class, frame) };
        if !link.window.has_room(class) {
            return false;
        }
        let start = padding(frame.len());
        let asks = link.window.wants_report(start + frame.len());
        let kind = if asks { Kind::FrameWantingReport } else { Kind::Frame };
        self.send_packet((peer, to), kind, start + frame.len(), |out| {
            frame.write_with(&mut out[start..], stage)
        })
    }

    /// A program that only sends makes no poll, and its window must open all the same.
    #[inline(never)]
    fn read_reports(&mut self) {
        let mut deferred = std::mem::take(&mut self.deferred);
        self.poll_packets(&mut deferred);
        self.deferred = deferred;
    }

    /// Switches to the provider if that has connected and no frame waits for the stream.
    #[cold]
    fn send_unswitched(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        if let Some(to) = self.links.open(peer).address(Lane::Packets)
            && self.tcp.in_flight(peer) == 0
        {
            self.links.open(peer).window = Window::new(self.window_size(peer));
            let end = self.tcp.streams.frames_end(peer).to_le_bytes();
            if self.send_packet((peer, to), Kind::Switch, end.len(), |it| it.copy_from_slice(&end))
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
    fn window_size(&self, peer: Rank) -> Amount {
        let socket = self.is_over_tcp().then(|| self.tcp.streams.first_buffer(peer) / 2);
        let bytes = self.profile.window_bytes.min(socket.unwrap_or(usize::MAX));
        Amount { packets: self.profile.window_packets as u32, bytes: bytes.max(1) as u64 }
    }

    /// Returns whether the provider has taken it.
    #[inline]
    pub(super) fn send_packet(
        &mut self,
        (peer, to): (Rank, Address),
        kind: Kind,
        len: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(link) = self.links.get_mut(peer) else { return false };
        let (number, received) = (link.window.next(), link.received);
        let tag = Tag { source: self.rank, kind, number, received }.encode(self.key);
        let numbered = if kind == Kind::Report { UNNUMBERED } else { u64::from(number) };
        match self.mailbox.send(to, tag, u64::from(peer.0) << 32 | numbered, len, write) {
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
            link.window.push(len, kind == Kind::FrameWantingReport, is_held);
        }
        if self.profile.holds_sends {
            self.take_completions();
        }
        true
    }

    #[inline]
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
        self.take_completions();
        while let Some((tag, bytes)) = self.mailbox.next_received() {
            // One from outside the job, or from a rank that has been reported as gone, is dropped.
            let Some(Tag { source, kind, number, received }) = Tag::decode(tag, self.key) else {
                continue;
            };
            let Some(link) = self.links.get_mut(source) else { continue };
            let bytes = &bytes[padding(bytes.len())..];
            link.window.report(received);
            let (ahead, mut wants_more) = (distance(link.received, number), true);
            match kind {
                Kind::Report => link.is_greeted[Lane::Packets as usize] = true,
                Kind::Frame | Kind::FrameWantingReport if ahead == 0 => {
                    link.count(kind);
                    wants_more = events.frame(source, bytes, None);
                }
                _ if ahead < HORIZON => {
                    link.early.insert(link.received.wrapping_add(ahead), (kind, bytes.to_vec()));
                }
                _ => {}
            }
            if link.needs_attention() && !std::mem::replace(&mut link.is_listed, true) {
                self.listed.push(source);
            }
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
            self.answer_flush(peer);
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
        while let Some((kind, bytes)) = link.early.remove(&link.received) {
            if kind != Kind::Switch {
                events.frame(peer, &bytes, None);
            } else if bytes.first_chunk().map(|end| u64::from_le_bytes(*end))
                > Some(self.tcp.streams.received(peer))
            {
                link.early.insert(link.received, (kind, bytes));
                self.polls_to_streams = 0;
                break;
            }
            link.count(kind);
        }
        link.received != before
    }

    /// Tells `peer` how many of its packets have arrived, unless the provider has no room yet.
    fn report(&mut self, peer: Rank) {
        match self.links.open(peer).address(Lane::Packets).filter(|_| self.tcp.is_present(peer)) {
            Some(to) => _ = self.send_packet((peer, to), Kind::Report, 0, |_| {}),
            None => self.report_over_tcp(peer),
        }
    }

    pub(super) fn report_over_tcp(&mut self, peer: Rank) {
        let link = self.links.open(peer);
        (link.told, link.owes_report) = (link.received, false);
        self.tcp.say(peer, &Note::Received { packets: link.received });
    }
}

impl Link {
    #[inline]
    fn count(&mut self, kind: Kind) {
        self.received = self.received.wrapping_add(1);
        self.owes_report |= kind == Kind::FrameWantingReport;
    }

    #[inline]
    fn needs_attention(&self) -> bool {
        self.owes_report || !self.early.is_empty() || self.flushes.is_owed()
    }
}
