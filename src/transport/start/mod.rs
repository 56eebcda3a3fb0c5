//! Start-up: the ranks agree on a provider, each finds an interface, and all publish addresses.
//!
//! Every step that can fail on one rank ends in a vote, so the job starts or fails as one. That
//! takes at most seven barriers, and up to five more for each adapter that some rank cannot open.
#![forbid(unsafe_code)]

mod device;
mod interface;
mod provider;
mod reachability;
mod vote;

use std::net::IpAddr;

use nearwire_fabric::Offer;

pub use self::device::Device;
pub use self::provider::{ProviderInfo, providers};
use self::provider::{Route, is_hardware, is_named};
use self::vote::{Decision, Proposal};
use super::liveness::Roster;
use super::network::{Carrier, Network};
use super::ofi::{Endpoints, Ofi, share_with_exit};
use super::tcp::{Patience, Streams, Tcp};
use super::wire::address::EndpointAddress;
use crate::bootstrap::{Bootstrap, agree};
use crate::transport::Job;
use crate::{Error, Rank, Result, Settings};

/// In a job of up to this many ranks the provider connects them all as they start, when each is known
/// to poll. Every rank of such a job watches every other anyway.
const SMALL_JOB: u32 = 17;

/// The key under which a rank publishes how far it is from each NUMA node.
const DISTANCES: &str = "numa";

/// What the steps of start-up share.
struct Start<'a> {
    /// Lent to the transport once that has been made.
    bootstrap: Option<Box<dyn Bootstrap>>,
    job: &'a Job,
    settings: &'a Settings,
    stack: u64,
    /// The ranks of this rank's node.
    node: &'a [Rank],
    left_out: &'a [Rank],
}

/// All that one rank has to open.
struct Opened {
    device: Device,
    ip: IpAddr,
    streams: Streams,
    /// `None` for plain TCP.
    endpoints: Option<Endpoints>,
}

impl Network {
    /// Called by all ranks of the job, or by none. The ranks of a `node` share its adapters, and
    /// another transport serves those that are `left_out`.
    pub fn start(
        bootstrap: Box<dyn Bootstrap>,
        job: &Job,
        (node, left_out): (&[Rank], &[Rank]),
        settings: &Settings,
    ) -> Result<Self> {
        let stack = interface::network_stack(&job.host);
        let mut start = Start { bootstrap: Some(bootstrap), job, settings, stack, node, left_out };
        start.bootstrap().put(DISTANCES, &device::own_distances())?;
        let mut notices = Vec::new();
        let routes = provider::routes(settings, &mut notices);
        let decision = start.vote(&routes)?;
        let routes = routes.map_err(Error::startup)?;

        for (round, provider) in decision.providers.iter().enumerate() {
            let own = routes.iter().filter(|route| route.provider() == provider).collect();
            let address_key = format!("card{round}");
            let opened = start.open_together(own, decision.outsider, &address_key);
            match opened.and_then(|it| start.connect(it, provider, address_key, &mut notices)) {
                Err(Error::Startup(why))
                    if is_hardware(provider) && round + 1 < decision.providers.len() =>
                {
                    notices.push(format!("the {provider} provider cannot be used: {why}"));
                }
                started => return started,
            }
        }
        Err(Error::startup("the ranks have no provider in common"))
    }
}

impl Start<'_> {
    fn bootstrap(&mut self) -> &mut dyn Bootstrap {
        self.bootstrap.as_deref_mut().expect("a transport that has failed gives it back")
    }

    fn vote(&mut self, routes: &Result<Vec<Route>, String>) -> Result<Decision> {
        let proposal = routes.as_ref().map_err(|reason| self.on_host(reason)).map(|routes| {
            let mut providers: Vec<_> = routes.iter().map(|route| route.provider()).collect();
            providers.dedup();
            Proposal { stack: self.stack, providers }.encode()
        });
        let decision = agree(self.bootstrap(), "providers", proposal, vote::decide)?;
        let decision = Decision::decode(&decision).filter(|each| each.outsider.0 < self.job.size);
        decision.ok_or_else(|| Error::startup("rank 0 runs another version of nearwire"))
    }

    fn on_host(&self, reason: &str) -> String {
        format!("on {}, {reason}", self.job.host)
    }

    fn patience(&self) -> Patience {
        Patience { timeout: self.settings.connect_timeout, retries: self.settings.connect_retries }
    }

    /// Opens one of `routes`, which have the same provider, and publishes the address under `key`.
    fn open_together(
        &mut self,
        mut routes: Vec<&Route>,
        outsider: Rank,
        key: &str,
    ) -> Result<Opened> {
        let mut _listeners = Vec::new();
        let route = if outsider == Rank(0) {
            routes.sort_by_key(|route| !route.ip.is_loopback());
            routes.first().copied().ok_or_else(|| "the provider has no device".to_owned())
        } else {
            routes.retain(|route| !route.ip.is_loopback());
            let ips: Vec<_> = routes.iter().map(|route| route.ip).collect();
            let (candidates, candidates_key);
            ((_listeners, candidates), candidates_key) =
                (reachability::listen(self.stack, &ips), format!("{key}d"));
            self.bootstrap().put(&candidates_key, &candidates.encode())?;
            self.bootstrap().barrier()?;
            self.choose(&routes, &candidates_key, outsider)
        };

        let opened = route.and_then(|route| self.open(route)).map_err(|why| self.on_host(&why));
        if let Ok(Opened { streams, .. }) = &opened {
            let (allowance, host) = (self.job.allowance, self.job.host.clone());
            let address = EndpointAddress { allowance, host, listeners: streams.addresses() };
            self.bootstrap().put(key, &address.encode())?;
        }
        let proposal = opened.as_ref().map(|_| Vec::new()).map_err(String::clone);
        agree(self.bootstrap(), &format!("{key}ok"), proposal, |_| Ok(Vec::new()))?;
        opened.map_err(Error::startup)
    }

    /// The route that reaches another host.
    fn choose<'r>(
        &mut self,
        routes: &[&'r Route],
        candidates_key: &str,
        outsider: Rank,
    ) -> Result<&'r Route, String> {
        let mut ips: Vec<_> = routes.iter().map(|route| route.ip).collect();
        if ips.len() > 1 {
            let stack = self.stack;
            let partner =
                reachability::find_partner(self.bootstrap(), candidates_key, stack, outsider);
            ips = vec![reachability::probe(&ips, partner?, self.patience())?];
        }
        routes.iter().copied().find(|route| ips.contains(&route.ip)).ok_or_else(|| {
            "only the loopback interface is available, and it does not reach the job's other \
             hosts: see NEARWIRE_INTERFACE"
                .into()
        })
    }

    /// This rank's offer among those of `route`, and the device that it is for.
    fn choose_device<'r>(&mut self, route: &'r Route) -> Result<(Option<&'r Offer>, Device)> {
        if route.offers.len() > 1 {
            let me = self.job.rank;
            let before = self.node.iter().filter(|&&rank| rank < me);
            let before = before.map(|&rank| self.bootstrap().get(rank, DISTANCES));
            let before = before.collect::<Result<Vec<_>>>()?;
            let devices: Vec<_> = route.offers.iter().map(device::numa_node).collect();
            let (index, reason) = device::choose(&devices, &device::own_distances(), &before);
            let offer = &route.offers[index];
            return Ok((Some(offer), Device { name: offer.domain().into(), reason }));
        }
        let offer = route.offers.first();
        let name = offer.map_or(route.interface.as_str(), Offer::domain);
        let reason = match (&self.settings.interface, offer.map_or(Some(route.ip), Offer::ip)) {
            (Some(choice), ip) if ip.is_some() || choice == name => {
                format!("NEARWIRE_INTERFACE is {choice}")
            }
            (_, Some(ip)) if ip.is_loopback() => "the whole job is on this host".into(),
            (_, Some(_)) => "the fastest that reaches the other hosts".into(),
            (_, None) => "the provider's own choice".into(),
        };
        Ok((offer, Device { name: name.into(), reason }))
    }

    fn open(&mut self, route: &Route) -> Result<Opened, String> {
        let ((offer, device), ip) =
            (self.choose_device(route).map_err(|it| it.to_string())?, route.ip);
        let endpoints = offer.map(|offer| Endpoints::open(offer, self.job)).transpose()?;
        let streams = Streams::listen(ip, self.job, self.patience(), self.settings.host_timeout)
            .map_err(|error| format!("cannot listen on {ip}: {error}"))?;
        Ok(Opened { device, ip, streams, endpoints })
    }

    /// Makes the transport, whose peers have published their addresses under `key`.
    fn connect(
        &mut self,
        Opened { device, ip, streams, endpoints }: Opened,
        provider: &str,
        key: String,
        notices: &mut Vec<String>,
    ) -> Result<Network> {
        let (job, vote_key) = (self.job, format!("{key}c"));
        let own_notices = self.notices(provider, ip, &streams);
        let mut roster = Roster::new(job, self.bootstrap.take(), key);
        self.left_out.iter().for_each(|&peer| roster.strike_off(peer));
        let tcp = Tcp::new(streams, roster, job, (ip, provider.into()));
        let carrier = match endpoints {
            None => Carrier::Tcp(tcp.into()),
            Some(endpoints) => {
                let mut ofi = Ofi::new(endpoints, tcp, job, self.settings.stall_report);
                if job.size <= SMALL_JOB {
                    self.connect_all(&mut ofi, &vote_key)?;
                }
                Carrier::Ofi(share_with_exit(ofi))
            }
        };
        notices.extend(own_notices);
        Ok(Network { carrier, provider: provider.into(), device, notices: std::mem::take(notices) })
    }

    /// If that fails on any rank, the bootstrap is left for the next provider.
    fn connect_all(&mut self, ofi: &mut Ofi, key: &str) -> Result<()> {
        let peers = (0..self.job.size).map(Rank).filter(|&peer| ofi.tcp.is_present(peer));
        let connected = ofi.connect_all(&peers.collect::<Vec<_>>());
        let proposal = connected.map(|()| Vec::new()).map_err(|why| self.on_host(&why));
        self.bootstrap = ofi.tcp.roster.bootstrap.take();
        agree(self.bootstrap(), key, proposal, |_| Ok(Vec::new()))?;
        ofi.tcp.roster.bootstrap = self.bootstrap.take();
        Ok(())
    }

    fn notices(&self, provider: &str, ip: IpAddr, streams: &Streams) -> Vec<String> {
        let (host, size, mut notices) = (&self.job.host, self.job.size, Vec::new());
        if !(is_hardware(provider) || is_named(self.settings) || ip.is_loopback())
            && let Some(device) = interface::rdma_device()
        {
            notices.push(format!(
                "{host} has the RDMA device {device}, but the job uses TCP, which is slower: \
                 `nearwire info` shows what libfabric offers on each host"
            ));
        }
        if streams.is_cramped() {
            notices.push(format!(
                "net.core.somaxconn on {host} is too low for {size} ranks: raise it, or a rank that \
                 does not poll for long may count as failed"
            ));
        }
        notices
    }
}
