//! What a rank publishes at start-up.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::{Reader, put_short};
use crate::Rank;
use crate::transport::WIRE_VERSION;

/// The most addresses in a list.
pub(crate) const MAX_ADDRESSES: usize = 16;

/// How to reach a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EndpointAddress {
    pub allowance: u64,
    /// At most 255 bytes are sent.
    pub host: Arc<str>,
    /// Where it listens for TCP connections. Never empty.
    pub listeners: Vec<SocketAddr>,
}

impl EndpointAddress {
    /// The listener that `caller` should use.
    pub fn listener_for(&self, caller: Rank) -> SocketAddr {
        self.listeners[caller.index() % self.listeners.len()]
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = WIRE_VERSION.to_le_bytes().to_vec();
        out.extend(self.allowance.to_le_bytes());
        let fits = (0..=self.host.len().min(255)).rfind(|&end| self.host.is_char_boundary(end));
        put_short(&mut out, self.host[..fits.unwrap_or(0)].as_bytes());
        put_addresses(&mut out, &self.listeners);
        out
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let mut reader = Reader(bytes);
        match reader.u32() {
            Some(WIRE_VERSION) | None => {}
            Some(other) => return Err(format!("it speaks version {other}, not {WIRE_VERSION}")),
        }
        Self::read(reader).ok_or_else(|| "its endpoint address is malformed".into())
    }

    fn read(mut reader: Reader<'_>) -> Option<Self> {
        Some(Self {
            allowance: reader.u64()?,
            host: str::from_utf8(reader.short()?).ok()?.into(),
            listeners: addresses(reader).filter(|listeners| !listeners.is_empty())?,
        })
    }
}

/// Where a rank listens at start-up, so that a peer can find out which of its addresses lead to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Candidates {
    /// Equal for ranks that share a network stack.
    pub stack: u64,
    /// The most preferred first.
    pub addresses: Vec<SocketAddr>,
}

impl Candidates {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = self.stack.to_le_bytes().to_vec();
        put_addresses(&mut out, &self.addresses);
        out
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        Some(Self { stack: reader.u64()?, addresses: addresses(reader)? })
    }
}

fn put_addresses(out: &mut Vec<u8>, addresses: &[SocketAddr]) {
    for address in addresses {
        match address.ip() {
            IpAddr::V4(ip) => put_short(out, &ip.octets()),
            IpAddr::V6(ip) => put_short(out, &ip.octets()),
        }
        out.extend(address.port().to_le_bytes());
    }
}

/// The addresses that fill the rest of `reader`.
fn addresses(mut reader: Reader<'_>) -> Option<Vec<SocketAddr>> {
    let mut addresses = Vec::new();
    while !reader.0.is_empty() && addresses.len() < MAX_ADDRESSES {
        let octets = reader.short()?;
        let ip = match <[u8; 4]>::try_from(octets) {
            Ok(v4) => IpAddr::from(v4),
            Err(_) => IpAddr::from(<[u8; 16]>::try_from(octets).ok()?),
        };
        addresses.push(SocketAddr::new(ip, u16::from_le_bytes(reader.array()?)));
    }
    reader.0.is_empty().then_some(addresses)
}
