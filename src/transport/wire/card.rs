//! What a rank publishes at start-up. Each card begins with the version.

use std::net::SocketAddr;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::transport::WIRE_VERSION;

/// The most addresses in a list.
pub(crate) const MAX_ADDRESSES: usize = 16;

/// How to reach a rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Address {
    pub allowance: u64,
    pub host: Arc<str>,
    /// Where it listens for TCP connections.
    pub listeners: Vec<SocketAddr>,
}

pub(crate) fn encode(card: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(&(WIRE_VERSION, card)).expect("a card is plain data")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let malformed = |_| "its card is malformed".to_owned();
    match postcard::take_from_bytes(bytes).map_err(malformed)? {
        (WIRE_VERSION, card) => postcard::from_bytes(card).map_err(malformed),
        (other, _) => Err(format!("it speaks version {other} of nearwire, not {WIRE_VERSION}")),
    }
}
