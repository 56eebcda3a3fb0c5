//! Finds an interface that reaches the peers, by trying.
//!
//! Each rank listens on its candidate addresses, and connects to those of one rank on another
//! host. The kernel's choice of source for the best address that answers is the interface to use.
#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::provider::list;
use crate::Rank;
use crate::bootstrap::Bootstrap;
use crate::transport::tcp::{Answer, Dial, Patience, Socket};
use crate::transport::wire::address::{Candidates, MAX_ADDRESSES};

/// Listeners on `ips`, which must stay open until every rank has probed.
pub(super) fn listen(stack: u64, ips: &[IpAddr]) -> (Vec<Socket>, Candidates) {
    let listeners = ips.iter().filter_map(|&ip| Socket::listen(ip).ok());
    let (sockets, addresses) = listeners.take(MAX_ADDRESSES).unzip();
    (sockets, Candidates { stack, addresses })
}

/// A rank on another host, and where it listens. The load is spread where the job's layout allows.
pub(super) fn find_partner(
    bootstrap: &mut dyn Bootstrap,
    key: &str,
    stack: u64,
    outsider: Rank,
) -> Result<(Rank, Candidates), String> {
    let (rank, size) = (bootstrap.rank().0, bootstrap.size());
    for partner in [(rank + size / 2) % size, (rank + 1) % size, outsider.0, 0].map(Rank) {
        let bytes = bootstrap.get(partner, key).map_err(|error| error.to_string())?;
        let candidates =
            Candidates::decode(&bytes).ok_or(format!("rank {partner}'s address is malformed"))?;
        if candidates.stack != stack {
            return Ok((partner, candidates));
        }
    }
    Err("the ranks disagree on which of them share a host".into())
}

/// Returns the local address from which the partner's best listener can be reached.
pub(super) fn probe(
    own: &[IpAddr],
    (partner, candidates): (Rank, Candidates),
    patience: Patience,
) -> Result<IpAddr, String> {
    // An address that both hosts have, such as a container bridge's, leads back to this one.
    let foreign = candidates.addresses.iter().filter(|address| !own.contains(&address.ip()));
    let mut dials: Vec<_> = foreign.map(|&address| (Dial::new(address, patience), None)).collect();
    while !dials.is_empty() {
        dials.retain_mut(|(dial, source)| {
            if source.is_some() {
                return true;
            }
            let answer = dial.advance(Instant::now());
            if let Some(Answer::Connected(socket)) = &answer {
                let local = socket.local_address().ok();
                *source = local.map(|local| local.ip()).filter(|ip| own.contains(ip));
            }
            answer.is_none() || source.is_some()
        });
        // A better address gets one whole attempt before a worse one is taken.
        let best = dials.iter().find(|(dial, source)| source.is_some() || !dial.is_slow());
        if let Some(&(_, Some(source))) = best {
            return Ok(source);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(format!(
        "none of its addresses ({}) reaches any of rank {partner}'s ({}): check routes and \
         firewalls, or name the network in NEARWIRE_INTERFACE",
        list(own),
        list(candidates.addresses.iter().map(|address| address.ip())),
    ))
}
