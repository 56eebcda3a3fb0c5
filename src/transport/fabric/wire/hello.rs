//! All that is ever said on a lifeline: a hello from the caller, then at most one farewell each way.

use super::Reader;
use crate::Rank;
use crate::transport::WIRE_VERSION;

const MAGIC: [u8; 4] = *b"nwll";

/// Says who calls whom, in which job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub key: u128,
    pub from: Rank,
    pub to: Rank,
}

impl Hello {
    pub const LEN: usize = 32;

    pub fn encode(self) -> [u8; Self::LEN] {
        let mut out = [0; Self::LEN];
        out[..4].copy_from_slice(&MAGIC);
        out[4..8].copy_from_slice(&WIRE_VERSION.to_le_bytes());
        out[8..24].copy_from_slice(&self.key.to_le_bytes());
        out[24..28].copy_from_slice(&self.from.0.to_le_bytes());
        out[28..].copy_from_slice(&self.to.0.to_le_bytes());
        out
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let mut reader = Reader(bytes);
        if reader.array()? != MAGIC || reader.u32()? != WIRE_VERSION {
            return None;
        }
        let key = u128::from_le_bytes(reader.array()?);
        Some(Self { key, from: Rank(reader.u32()?), to: Rank(reader.u32()?) })
    }
}

/// Says why a lifeline is about to end. Without one, its end means that the peer has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Farewell {
    /// The rank has closed, after it received the packets before this sequence number.
    Closed(Option<u32>),
    /// The rank lives on, but has no use for this line.
    Spare,
}

impl Farewell {
    pub const LEN: usize = 5;

    pub fn encode(self) -> [u8; Self::LEN] {
        let (kind, number) = match self {
            Self::Closed(Some(acknowledged)) => (b'A', acknowledged),
            Self::Closed(None) => (b'C', 0),
            Self::Spare => (b'S', 0),
        };
        let [a, b, c, d] = number.to_le_bytes();
        [kind, a, b, c, d]
    }

    pub fn decode(&[kind, a, b, c, d]: &[u8; Self::LEN]) -> Option<Self> {
        match kind {
            b'A' => Some(Self::Closed(Some(u32::from_le_bytes([a, b, c, d])))),
            b'C' => Some(Self::Closed(None)),
            b'S' => Some(Self::Spare),
            _ => None,
        }
    }
}
