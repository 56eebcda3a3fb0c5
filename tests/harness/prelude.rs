//! What every scenario needs.

pub use std::time::Duration;

pub use macro_rules_attribute::apply;
pub use nearwire::{Endpoint, Error, Rank, Result, Source, Status, Tag, Tags};

pub use super::job::{Job, Layout};
pub use super::payload::*;
pub(crate) use super::{assert_fails, everywhere, on_each_transport};
pub use super::{cue, usage};

pub const DATA: Tag = Tag(1);
pub const OTHER: Tag = Tag(2);
pub const SIGNAL: Tag = Tag(u64::MAX - 1);

/// Long enough for something that must not happen to show.
pub const MOMENT: Duration = Duration::from_millis(30);

/// Starts a send that goes on by itself.
pub fn post(ep: &mut Endpoint, to: Rank, tag: Tag, data: Vec<u8>) {
    drop(ep.start_send(to, tag, data));
}

/// Once `to` has [heard](hear) this, all that was sent to it before has arrived.
pub fn signal(ep: &mut Endpoint, to: Rank) -> Result<()> {
    ep.send(to, SIGNAL, b"")
}

pub fn hear(ep: &mut Endpoint, from: Rank) -> Result<()> {
    ep.recv::<[u8]>(from, SIGNAL, &mut []).map(drop)
}

/// Receives the next message, which must be `payload(seed, len)`.
#[track_caller]
pub fn expect(ep: &mut Endpoint, from: Rank, tag: Tag, seed: usize, len: usize) -> Result<()> {
    let (bytes, status) = ep.recv_vec(from, tag)?;
    assert_eq!(status, Status { source: from, tag, len });
    assert_payload(&bytes, seed, len);
    Ok(())
}

pub fn others(ep: &Endpoint) -> impl Iterator<Item = Rank> + use<> {
    let me = ep.rank();
    (0..ep.size()).map(Rank).filter(move |&rank| rank != me)
}

/// Whether the job's nodes talk through a libfabric provider.
pub fn uses_libfabric(ep: &mut Endpoint) -> Result<bool> {
    Ok(ep.provider()?.is_some_and(|name| name != "none"))
}
