//! A stream is a series of records. Each is a kind, a 24-bit length and a body.

use serde::{Deserialize, Serialize};

use super::note::Note;
use crate::buffer::Part;
use crate::transport::liveness::Gossip;
use crate::transport::{Frame, MAX_FRAME_HEADER};

const FRAME: u8 = 0;
const CONTROL: u8 = 1;

/// A record's prefix, and a frame's longest header.
pub(crate) const LONGEST_HEAD: usize = Record::PREFIX + MAX_FRAME_HEADER;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    /// The protocol's.
    Frame(&'a [u8]),
    Control(Control),
}

/// What the transports say for themselves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Control {
    /// The libfabric transport's.
    Note(Note),
    /// The failure detector's.
    Gossip(Gossip),
    /// The sender is closing.
    Goodbye,
}

impl Control {
    pub fn record(&self) -> Vec<u8> {
        let body = postcard::to_stdvec(self).expect("a record is plain data");
        [&prefix(CONTROL, body.len())[..], &body].concat()
    }
}

impl<'a> Record<'a> {
    /// What a record takes besides its body.
    pub const PREFIX: usize = 4;

    /// Appends all of a frame's record but the payload.
    #[inline]
    pub fn begin_frame(frame: &Frame<'_>, out: &mut Vec<u8>) {
        let mut head = [0; LONGEST_HEAD];
        let (start, header) = head.split_at_mut(Self::PREFIX);
        start.copy_from_slice(&prefix(FRAME, frame.len()));
        Frame { payload: Part::EMPTY, ..*frame }.write(&mut header[..frame.header_len]);
        out.extend_from_slice(&head[..Self::PREFIX + frame.header_len]);
    }

    /// The length of the record with which `bytes` begin, if they have its prefix.
    #[inline]
    pub fn first_len(bytes: &[u8]) -> Option<usize> {
        Some(Self::PREFIX + (u32::from_le_bytes(*bytes.first_chunk()?) as usize >> 8))
    }

    /// The part of `bytes` that is whole records.
    #[inline]
    pub fn whole(bytes: &[u8]) -> &[u8] {
        let mut rest = bytes;
        while let Some(after) = Self::first_len(rest).and_then(|len| rest.get(len..)) {
            rest = after;
        }
        &bytes[..bytes.len() - rest.len()]
    }

    /// If `bytes` are the start of a frame, what has come of that, and how many bytes have not.
    #[inline]
    pub fn frame_start(bytes: &[u8]) -> Option<(&[u8], usize)> {
        let missing = Self::first_len(bytes)?.checked_sub(bytes.len())?;
        (bytes[0] == FRAME && missing > 0).then(|| (&bytes[Self::PREFIX..], missing))
    }

    /// All that comes before the payload, in a frame with `len` bytes of that.
    pub fn frame_head(header: [u8; MAX_FRAME_HEADER], len: usize) -> [u8; LONGEST_HEAD] {
        let mut head = [0; LONGEST_HEAD];
        head[..Self::PREFIX].copy_from_slice(&prefix(FRAME, MAX_FRAME_HEADER + len));
        head[Self::PREFIX..].copy_from_slice(&header);
        head
    }

    /// Takes the first record off `records`. `None` if that is empty or malformed.
    #[inline]
    pub fn take(records: &mut &'a [u8]) -> Option<Self> {
        let record = records.split_off(..Self::first_len(records)?)?;
        match (record[0], &record[Self::PREFIX..]) {
            (FRAME, body) => Some(Self::Frame(body)),
            (CONTROL, body) => postcard::from_bytes(body).ok().map(Self::Control),
            _ => None,
        }
    }
}

#[inline]
fn prefix(kind: u8, body_len: usize) -> [u8; Record::PREFIX] {
    ((body_len as u32) << 8 | kind as u32).to_le_bytes()
}
