//! Finds an interface that reaches the peers, by trying.
//!
//! Each rank listens on its candidate addresses, and connects to those of one rank on another
//! host. The kernel's choice of source for the best address that answers is the interface to use.
#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::Start;
use super::provider::{Route, list};
use crate::transport::tcp::{Answer, Dial, Patience, Socket};
use crate::transport::wire::card::{self, MAX_ADDRESSES};
use crate::{Rank, Result};

impl Start<'_> {
    /// Publishes under `key` where this rank listens. The sockets must stay open until every rank has
    /// [chosen](Self::choose).
    pub(super) fn listen(&self, routes: &[&Route], key: &str) -> Result<Vec<Socket>> {
        let listeners = routes.iter().filter_map(|route| Socket::listen(route.ip).ok());
        let (sockets, addresses): (_, Vec<_>) = listeners.take(MAX_ADDRESSES).unzip();
        self.bootstrap().put(key, &card::encode(&(self.stack, addresses)))?;
        self.bootstrap().barrier().map(|()| sockets)
    }

    /// The route that reaches another host, such as that of the `outsider`.
    pub(super) fn choose<'r>(
        &self,
        routes: &[&'r Route],
        key: &str,
        outsider: u32,
    ) -> Result<&'r Route, String> {
        let mut ips: Vec<_> = routes.iter().map(|route| route.ip).collect();
        if ips.len() > 1 {
            ips = vec![probe(&ips, self.find_partner(key, outsider)?, self.settings.into())?];
        }
        routes.iter().copied().find(|route| ips.contains(&route.ip)).ok_or_else(|| {
            "only the loopback interface is available, and it does not reach the job's other \
             hosts: see NEARWIRE_INTERFACE"
                .into()
        })
    }

    /// A rank on another host, and where it listens. The load is spread where the job's layout allows.
    fn find_partner(&self, key: &str, outsider: u32) -> Result<(Rank, Vec<SocketAddr>), String> {
        let (rank, size) = (self.job.rank.0, self.job.size);
        for partner in [rank + size / 2, rank + 1, outsider, 0].map(|it| Rank(it % size)) {
            let (stack, addresses): (u64, _) = super::fetch(&self.bootstrap, partner, key)?;
            if stack != self.stack {
                return Ok((partner, addresses));
            }
        }
        Err("the ranks disagree on which of them share a host".into())
    }
}

/// Returns the local address from which the partner's best listener can be reached.
fn probe(
    own: &[IpAddr],
    (partner, addresses): (Rank, Vec<SocketAddr>),
    patience: Patience,
) -> Result<IpAddr, String> {
    // An address that both hosts have, such as a container bridge's, leads back to this one.
    let foreign = addresses.iter().filter(|address| !own.contains(&address.ip()));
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
        list(addresses.iter().map(|address| address.ip())),
    ))
}
