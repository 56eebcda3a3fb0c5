//! What the caller says first on a TCP connection. Records follow it, both ways.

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
