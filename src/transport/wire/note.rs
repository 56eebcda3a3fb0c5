//! What the libfabric transport says to a peer over TCP, where it needs no provider to be heard.

use super::{Reader, put_short};

/// One of a rank's two libfabric endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Packets,
    Payloads,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// May this lane connect?
    Ask { lane: Lane, round: u32 },
    /// It may, to the endpoint that has this name. The answer to the `Ask` of that round.
    Ready { lane: Lane, round: u32, name: Vec<u8> },
    /// The asker has connected, or has stopped waiting for `Ready`.
    Done { lane: Lane },
    /// The sender's lane for payloads has connected.
    CanPlace,
    /// The payload that has this tag will not be placed.
    Refused { tag: u64 },
    /// No more payloads are placed between the two ranks, and those under way have failed.
    StopPlacing,
    /// Asks for `Received`, once this many packets and payloads have arrived. All of them have left.
    Flush { packets: u32, payloads: u32 },
    /// This many packets have arrived.
    Received { packets: u32 },
}

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, first, second) = match *self {
            Self::Ask { lane, round } => (0, lane as u32, round),
            Self::Ready { lane, round, .. } => (1, lane as u32, round),
            Self::Done { lane } => (2, lane as u32, 0),
            Self::CanPlace => (3, 0, 0),
            Self::StopPlacing => (4, 0, 0),
            Self::Flush { packets, payloads } => (5, packets, payloads),
            Self::Received { packets } => (6, packets, 0),
            Self::Refused { tag } => (7, tag as u32, (tag >> 32) as u32),
        };
        let mut out = [kind, first, second].map(u32::to_le_bytes).concat();
        if let Self::Ready { name, .. } = self {
            put_short(&mut out, name);
        }
        out
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let (kind, first, second) = (reader.u32()?, reader.u32()?, reader.u32()?);
        let lane = [Lane::Packets, Lane::Payloads].get(first as usize).copied();
        let note = match kind {
            0 => Self::Ask { lane: lane?, round: second },
            1 => Self::Ready { lane: lane?, round: second, name: reader.short()?.to_vec() },
            2 => Self::Done { lane: lane? },
            3 => Self::CanPlace,
            4 => Self::StopPlacing,
            5 => Self::Flush { packets: first, payloads: second },
            6 => Self::Received { packets: first },
            7 => Self::Refused { tag: u64::from(first) | u64::from(second) << 32 },
            _ => return None,
        };
        reader.0.is_empty().then_some(note)
    }
}
