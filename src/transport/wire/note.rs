//! What the libfabric transport says to a peer over TCP, where it needs no provider to be heard.

use serde::{Deserialize, Serialize};

/// One of a rank's two libfabric endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Lane {
    Packets,
    Payloads,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Note {
    /// May this lane connect?
    Ask { lane: Lane, round: u32 },
    /// It may, to the endpoint that has this name. The answer to the `Ask` of that round.
    Ready { lane: Lane, round: u32, name: Vec<u8> },
    /// The asker has connected, or has stopped waiting for `Ready`.
    Done { lane: Lane },
    /// The sender's lane for payloads has connected.
    ReadyForPayloads,
    /// The payload that has this tag will not come by zero-copy transfer.
    Refused { tag: u64 },
    /// The two ranks make no more zero-copy transfers, and those under way have failed.
    StopZeroCopy,
    /// Asks for `Received`: once this many packets have arrived, or else at the next tick.
    Flush { packets: u32 },
    /// This many packets and zero-copy payloads have arrived.
    Received { packets: u32, payloads: u32 },
}
