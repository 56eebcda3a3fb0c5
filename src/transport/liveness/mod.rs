//! Who is still there, for the transports between nodes. It does no I/O.
//!
//! Whether a peer is alive is asked of its kernel, never guessed from its silence. Ranks then tell
//! each other who has left ([`detector`]), and each keeps the answers in its [`roster`].

mod detector;
mod news;
mod roster;
#[cfg(test)]
mod simulation;

pub(super) use detector::{Action, Detector};
pub(super) use news::{Gossip, News, RankSet};
pub(super) use roster::{PeerState, Roster};
