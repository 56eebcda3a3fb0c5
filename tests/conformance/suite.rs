//! What nearwire promises, the same on shared memory, on the fabric, in a mixed job, and with every
//! message forced to rendezvous.
//!
//! Each test's name ends in its layout, so `cargo test --test conformance ::fabric_only` runs one.
//! `NEARWIRE_PROVIDER` chooses the provider, and `NW_TEST_DEADLINE` the seconds that a job may take.

#[path = "../harness/mod.rs"]
#[allow(dead_code, reason = "each suite uses a part")]
mod harness;

mod allocation;
mod callbacks;
mod cancel;
mod collectives;
mod delivery;
mod groups;
mod layouts;
mod load;
mod loans;
mod matching;
mod probes;
mod requests;
mod scopes;
mod threads;

/// What every scenario needs.
mod prelude {
    pub use std::time::Duration;

    pub use macro_rules_attribute::apply;
    pub use nearwire::{Endpoint, Error, Rank, Result, Source, Status, Tag, Tags};

    pub use crate::harness::payload::*;
    pub use crate::harness::{Job, Layout, cue, usage};
    pub(crate) use crate::harness::{assert_fails, everywhere, on_each_transport};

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
}
