//! The records to and from one peer, on one TCP connection.
//!
//! A frame is in flight until the kernel has put it on the wire. What waits for the peer's window
//! does not count as sent, because the kernel discards it if this process ends.
//!
//! A short started send that closely follows another is left to Nagle's algorithm. The kernel
//! joins such frames while a segment is unacknowledged, and sends them with no further call.
//!
//! If both ranks connect at once, each sends on the connection that it made. The higher rank closes
//! its own once all of that is acknowledged, and goes on with the other. So a rank that has two
//! connections reads the accepted one, and writes the one that it made.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io::IoSlice;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SendFlags, send, sendmsg, sockopt};

use super::dial::Dial;
use super::input::{Input, LONG_RECORD};
use super::socket::Socket;
use crate::buffer::Part;
use crate::transport::wire::record::Record;
use crate::transport::{Class, Frame};

/// How many bytes may wait to go on the wire before data is refused, and before control frames are.
const UNSENT_LIMIT: u64 = 256 << 10;
const CONTROL_LIMIT: u64 = 2 * UNSENT_LIMIT + MAX_RECORD as u64;

/// The longest record: 1 MiB with its headers. Each write costs as much as copying 30 KiB more.
pub(crate) const MAX_RECORD: usize = (1 << 20) + 224;

/// What the heads of long messages leave of the peer's window and of the socket, for messages.
const RESERVE: usize = 64 << 10;

/// Frames that follow each other closer than this come faster than the kernel can send them.
const BURST_GAP: Duration = Duration::from_micros(5);

/// A longer frame fills segments by itself, and Nagle's algorithm would only hold up its end.
const JOIN_LEN: usize = 32 << 10;

/// From this length on, the kernel takes a payload straight from its owner's memory.
const DIRECT_LEN: usize = 4 << 10;

#[derive(Default)]
pub(crate) struct Stream {
    pub dial: Option<Dial>,
    pub dialled: Option<Socket>,
    pub accepted: Option<Socket>,
    /// Whether this is the higher rank of the two. It is set with `accepted`.
    pub yields: bool,
    /// The start of a record whose end has not arrived.
    pub input: Input,
    /// How many bytes have been read.
    pub received: u64,
    /// Until `received` reaches this, the next record is expected to be long, as a recent one was.
    glimpses_until: u64,
    /// How many reads there have been since the last tick or sleep.
    pub reads: u32,
    /// Whether nothing has been written since the last read, which would have acknowledged it.
    pub unanswered: bool,
    /// While it is listed as read lately, what `received` was at the last look.
    pub last_seen: Option<u64>,
    /// What the kernel has not taken.
    output: Vec<u8>,
    /// How many bytes the kernel has taken, and how many of those it has put on the wire.
    written: u64,
    transmitted: u64,
    /// Up to here in the stream, bytes were spare in the peer's window, and count against no limit.
    spare_until: u64,
    /// Where each frame in flight ends in the stream.
    frame_ends: VecDeque<u64>,
    /// How many frames were in flight when the stream was severed.
    stranded: u64,
    /// Where the last frame ends.
    pub due: u64,
    /// The size of the socket's send buffer, before any traffic made it grow.
    pub first_buffer: usize,
    /// When the kernel was last given a started send, unless the program has polled since.
    last_started: Option<Instant>,
    nagle: bool,
    /// No more frames are taken, and those in flight stay so.
    pub severed: bool,
    /// The connection is gone, and no other will be made.
    pub ended: bool,
    /// The peer's calls are turned away too.
    pub banned: bool,
    /// Whether the peer has answered a probe since the connection ended.
    pub outlived: bool,
    pub said_goodbye: bool,
    pub heard_goodbye: bool,
    /// Whether it is in the list of streams to flush.
    pub listed: bool,
    /// How many bytes the peer's kernel had acknowledged at the last tick, and since when.
    pub acknowledged: Option<(u64, Instant)>,
    /// The peer has had time to see the connection, so it would have said goodbye on it.
    pub noticed: bool,
}

impl Stream {
    #[inline]
    pub fn writer(&self) -> Option<&Socket> {
        self.dialled.as_ref().or(self.accepted.as_ref())
    }

    #[inline]
    pub fn reader(&self) -> Option<&Socket> {
        self.accepted.as_ref().or(self.dialled.as_ref())
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.writer().is_some()
    }

    #[inline]
    fn queued(&self) -> u64 {
        self.written + self.output.len() as u64
    }

    #[inline]
    fn backlog(&self) -> u64 {
        self.queued().saturating_sub(self.transmitted.max(self.spare_until))
    }

    #[inline]
    pub fn in_flight(&self) -> u64 {
        self.frame_ends.len() as u64 + self.stranded
    }

    /// Whether all that the program has sent, and that can still arrive, is on the wire.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.severed || self.transmitted >= self.due
    }

    /// Whether [`Self::flush`] should be called at each poll.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        !self.is_settled() || self.is_open() && !self.output.is_empty()
    }

    /// How many bytes the peer's kernel has acknowledged, and whether that is all of them.
    pub fn delivered(&self) -> (u64, bool) {
        let outstanding = self.writer().map_or(0, Socket::unacknowledged);
        (self.written.saturating_sub(outstanding), outstanding == 0 && self.output.is_empty())
    }

    /// How long it is since the peer's kernel acknowledged anything new, and whether it owes an
    /// acknowledgement. `None` if that was since the last call.
    pub fn time_without_progress(&mut self, now: Instant) -> Option<(Duration, bool)> {
        let (bytes, all) = match self.acknowledged {
            Some((bytes, _)) if self.noticed && bytes == self.queued() => (bytes, true),
            _ => self.delivered(),
        };
        match self.acknowledged {
            Some((before, since)) if before == bytes && !(all && self.noticed) => {
                Some((now.saturating_duration_since(since), !all))
            }
            _ => {
                self.acknowledged = Some((bytes, now));
                None
            }
        }
    }

    /// How many of `len` more bytes both kernels would take, and still have room for messages.
    pub fn spare_window(&mut self, len: usize) -> usize {
        // A window's far edge does not move back, so the kernel is asked only when that is near.
        if self.spare_until < self.queued() + len as u64 {
            let window = self.writer().map_or(0, Socket::window);
            let spare @ 1.. = self.room(window).saturating_sub(RESERVE) else { return 0 };
            self.spare_until = self.queued() + spare as u64;
        }
        len.min((self.spare_until - self.queued()) as usize)
    }

    /// About how many more bytes the kernel would take, within `window`. It counts its own overhead in
    /// the buffer.
    pub fn room(&self, window: usize) -> usize {
        let Some(socket) = self.writer() else { return 0 };
        let buffer = socket.send_buffer() / 4 * 3;
        buffer.min(window).saturating_sub(socket.unacknowledged() as usize + self.output.len())
    }

    /// Queues a record of the transport's own, which is never refused.
    pub fn push(&mut self, record: &[u8]) {
        if !self.ended {
            self.output.extend_from_slice(record);
        }
    }

    /// Takes a frame, if there is room, and gives it to the kernel.
    #[inline]
    pub fn write(&mut self, class: Class, frame: &Frame<'_>) -> bool {
        let limit = if class == Class::Control { CONTROL_LIMIT } else { UNSENT_LIMIT };
        if self.backlog() >= limit {
            self.hand_over(&[]);
            self.transmit();
        }
        if self.severed || self.backlog() >= limit {
            return false;
        }
        self.due = self.queued() + (Record::PREFIX + frame.len()) as u64;
        self.frame_ends.push_back(self.due);
        Record::begin_frame(frame, &mut self.output);
        let direct = match frame.payload {
            Part::Bytes(payload) if payload.len() >= DIRECT_LEN => payload,
            payload => {
                let start = self.output.len();
                self.output.resize(start + payload.len(), 0);
                payload.copy_to(&mut self.output[start..]);
                &[]
            }
        };

        let is_started = class == Class::Started;
        let joins = is_started
            && frame.len() < JOIN_LEN
            && self.last_started.is_some_and(|it| it.elapsed() < BURST_GAP);
        if joins {
            self.set_nagle(true);
        }
        self.hand_over(direct);
        // No send waits for a control frame, so the kernel is asked about that one at the next poll.
        if !joins && (self.nagle || class != Class::Control) {
            self.transmit();
        }
        self.last_started = is_started.then(Instant::now);
        true
    }

    /// Sends all that the kernel will take, and ends a burst. Returns whether anything went on the wire.
    pub fn flush(&mut self) -> bool {
        self.last_started = None;
        self.hand_over(&[]);
        self.transmit()
    }

    /// Has the kernel send what it holds back. Returns whether anything went on the wire.
    fn transmit(&mut self) -> bool {
        self.set_nagle(false);
        let before = self.transmitted;
        if before < self.written
            && let Some(socket) = self.writer()
        {
            self.transmitted = self.written.saturating_sub(socket.unsent()).max(before);
        }
        while self.frame_ends.front().is_some_and(|&end| end <= self.transmitted) {
            self.frame_ends.pop_front();
        }
        self.transmitted > before
    }

    /// Gives the kernel the output and then `more`, and keeps what it does not take.
    fn hand_over(&mut self, more: &[u8]) {
        self.drop_duplicate();
        let sent = match self.writer().filter(|_| !self.output.is_empty()) {
            None => Ok(0),
            Some(socket) if more.is_empty() => send(socket, &self.output, SendFlags::NOSIGNAL),
            Some(socket) => {
                let parts = [&self.output, more].map(IoSlice::new);
                sendmsg(socket, &parts, &mut Default::default(), SendFlags::NOSIGNAL)
            }
        };
        // After an error, what the peer sent before it is still read. The reader finds the end.
        let taken = sent.unwrap_or(0);
        self.written += taken as u64;
        self.unanswered &= taken == 0 || self.dialled.is_some() && self.accepted.is_some();
        let of_output = self.output.drain(..taken.min(self.output.len())).len();
        self.output.extend_from_slice(&more[taken - of_output..]);
    }

    /// The peer reads the two connections as one stream, so the move may come inside a record.
    fn drop_duplicate(&mut self) {
        if self.yields
            && self.accepted.is_some()
            && self.dialled.as_ref().is_some_and(|socket| socket.unacknowledged() == 0)
        {
            (self.dialled, self.nagle, self.spare_until) = (None, false, 0);
        }
    }

    fn set_nagle(&mut self, on: bool) {
        if self.nagle != on
            && let Some(socket) = self.writer()
        {
            let _ = sockopt::set_tcp_nodelay(socket, !on);
            self.nagle = on;
        }
    }

    /// As [`Input::read`]. `None` if nothing has arrived, and an error once nothing more can.
    #[inline]
    pub fn read(
        &mut self,
        input: &mut Input,
        first: &mut [u8],
    ) -> Result<Option<(usize, bool)>, Errno> {
        let Some(socket) = self.reader() else { return Ok(None) };
        match input.read(socket, first, self.received < self.glimpses_until) {
            Ok((0, _)) if !self.yields && self.dialled.is_some() && self.accepted.is_some() => {
                self.accepted = None;
                Ok(None)
            }
            Ok((0, _)) => Err(Errno::PIPE),
            Ok(read @ (len, _)) => {
                (self.received, self.unanswered) = (self.received + len as u64, true);
                let is_long = Record::first_len(input.bytes()).is_some_and(|it| it >= LONG_RECORD);
                if is_long || !first.is_empty() {
                    self.glimpses_until = self.received + LONG_RECORD as u64;
                }
                Ok(Some(read))
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Has the kernel acknowledge at once what has come.
    pub fn acknowledge(&mut self) {
        self.unanswered = false;
        self.reader().map(|socket| sockopt::set_tcp_quickack(socket, true));
    }

    /// Takes no more frames. Those that are on the wire by now have left.
    pub fn sever(&mut self) {
        let unsent = self.writer().map(Socket::unsent).filter(|_| !self.severed);
        let left = unsent.map_or(0, |unsent| self.written.saturating_sub(unsent));
        let ends = std::mem::take(&mut self.frame_ends);
        self.stranded += ends.into_iter().filter(|&end| end > left).count() as u64;
        self.severed = true;
    }

    /// Closes the connection and frees the buffers.
    pub fn end(&mut self) {
        self.sever();
        (self.dial, self.dialled, self.accepted, self.ended) = (None, None, None, true);
        (self.input, self.output) = Default::default();
    }

    /// Whether it has a connection, or may still get one.
    pub fn is_live(&self) -> bool {
        self.is_open() || !self.ended
    }

    /// Gives back the memory that a burst has taken.
    pub fn trim(&mut self) {
        self.input.shrink_to_fit();
        self.output.shrink_to(256);
        self.frame_ends.shrink_to(16);
    }
}
