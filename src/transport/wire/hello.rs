//! What the caller says first on a TCP connection. Records follow it, both ways.

use crate::Rank;
use crate::transport::{Job, WIRE_VERSION};

pub(crate) const LEN: usize = 32;

/// Says who calls whom, in the job that has this `key`.
pub(crate) fn encode(key: u128, from: Rank, to: Rank) -> Vec<u8> {
    let [version, from, to] = [WIRE_VERSION, from.0, to.0].map(u32::to_le_bytes);
    [b"nwll", &version[..], &key.to_le_bytes(), &to, &from].concat()
}

/// The rank that has said `hello`, unless that is a stranger's, or meant for another rank.
pub(crate) fn caller(hello: &[u8], job: &Job) -> Option<Rank> {
    let from = Rank(u32::from_le_bytes(*hello.last_chunk()?));
    let is_peer = from.0 < job.size && from != job.rank;
    (is_peer && hello == encode(job.key, from, job.rank)).then_some(from)
}
