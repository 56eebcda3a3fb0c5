//! Start-up: the ranks agree on a provider, each finds an interface, and all publish addresses.
//!
//! Every step that can fail on one rank ends in a vote, so the job starts or fails as one. That
//! takes at most five barriers, and three more for each adapter that some rank cannot open.
#![forbid(unsafe_code)]

mod device;
mod interface;
mod provider;
mod reachability;
mod vote;

use std::net::IpAddr;

use nearwire_fabric::{Kind, Offer};

pub use self::device::Device;
pub use self::provider::{ProviderInfo, providers};
use self::provider::{Route, is_hardware};
use self::vote::{Decision, Proposal};
use super::Fabric;
use super::alarm::Alarm;
use super::bulk::Bulk;
use super::departures::descriptor_limit;
use super::detector::Detector;
use super::packets::Packets;
use super::roster::Roster;
use super::routes::Routes;
use super::tcp::{Patience, Streams};
use super::wire::address::EndpointAddress;
use crate::bootstrap::{Bootstrap, agree};
use crate::transport::Job;
use crate::{Error, Rank, Result, Settings};

/// The most busy ranks that one which waits for anyone watches, if it has descriptors to spare.
const MAX_REACH: u64 = 256;

/// The key under which a rank publishes how far it is from each NUMA node.
const DISTANCES: &str = "numa";

/// What the steps of start-up share.
struct Start<'a> {
    bootstrap: Box<dyn Bootstrap>,
    job: &'a Job,
    settings: &'a Settings,
    stack: u64,
    /// The ranks of this rank's node.
    node: &'a [Rank],
}

/// All that one rank has to open.
struct Opened {
    offer: Offer,
    device: Device,
    ip: IpAddr,
    routes: Routes,
    alarm: Alarm,
}

impl Fabric {
    /// Called by all ranks of the job, or by none. The ranks of a `node` share its adapters.
    pub fn start(
        bootstrap: Box<dyn Bootstrap>,
        job: &Job,
        node: &[Rank],
        settings: &Settings,
    ) -> Result<Self> {
        let stack = interface::network_stack(&job.host);
        let mut start = Start { bootstrap, job, settings, stack, node };
        start.bootstrap.put(DISTANCES, &device::own_distances())?;
        let mut notices = Vec::new();
        let routes = provider::routes(settings, &mut notices);
        let decision = start.vote(&routes)?;
        let routes = routes.map_err(Error::startup)?;

        for (round, provider) in decision.providers.iter().enumerate() {
            let own = routes.iter().filter(|route| route.provider() == provider).collect();
            let address_key = format!("card{round}");
            let opened = match start.open_together(own, decision.outsider, &address_key) {
                Ok(opened) => opened,
                Err(Error::Startup(why))
                    if is_hardware(provider) && round + 1 < decision.providers.len() =>
                {
                    notices.push(format!("the {provider} provider cannot be used: {why}"));
                    continue;
                }
                Err(error) => return Err(error),
            };
            let Opened { offer, device, ip, routes, alarm } = opened;
            let chosen = settings.provider.is_some() || std::env::var_os("FI_PROVIDER").is_some();
            if !(is_hardware(provider) || chosen || ip.is_loopback())
                && let Some(device) = interface::rdma_device()
            {
                notices.push(format!(
                    "{} has the RDMA device {device}, but the job uses the slower {provider} \
                     provider: `nearwire info` shows what libfabric offers on each host",
                    job.host
                ));
            }
            if routes.streams.is_cramped() {
                notices.push(format!(
                    "net.core.somaxconn on {} is too low for {} ranks: raise it, or a rank that \
                     does not poll for long may count as failed",
                    job.host, job.size
                ));
            }
            let max_reach = (descriptor_limit() / 4).min(MAX_REACH) as usize;
            let profile = offer.profile();
            let place_from = match profile.endpoints {
                1 => usize::MAX,
                _ => profile.shortest_tagged.max(routes.longest_copied() + 1),
            };
            return Ok(Self {
                bulk: Bulk::new(offer, job),
                routes,
                handshakes: Default::default(),
                detector: Detector::new(job.rank, job.size, max_reach),
                roster: Roster::new(start.bootstrap, address_key),
                alarm,
                job: job.clone(),
                provider: provider.clone(),
                device,
                place_from,
                ip,
                notices,
                starved_since: None,
                polls_to_streams: 0,
                stream_stride: 0,
                closing: false,
            });
        }
        Err(Error::startup("the ranks have no libfabric provider in common"))
    }
}

impl Start<'_> {
    fn vote(&mut self, routes: &Result<Vec<Route>, String>) -> Result<Decision> {
        let proposal = routes.as_ref().map_err(|reason| self.on_host(reason)).map(|routes| {
            let mut providers: Vec<_> = routes.iter().map(|route| route.provider()).collect();
            providers.dedup();
            Proposal { stack: self.stack, providers }.encode()
        });
        let decision = agree(&mut *self.bootstrap, "providers", proposal, vote::decide)?;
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
            self.bootstrap.put(&candidates_key, &candidates.encode())?;
            self.bootstrap.barrier()?;
            self.choose(&routes, &candidates_key, outsider)
        };

        let opened = route.and_then(|route| self.open(route)).map_err(|why| self.on_host(&why));
        if let Ok(Opened { routes: Routes { packets, streams }, .. }) = &opened {
            let (allowance, host) = (self.job.allowance, self.job.host.clone());
            let (name, listeners) = (
                packets.as_ref().map_or(Vec::new(), |it| it.mailbox.name().to_vec()),
                streams.addresses(),
            );
            self.bootstrap
                .put(key, &EndpointAddress { allowance, host, name, listeners }.encode())?;
        }
        let proposal = opened.as_ref().map(|_| Vec::new()).map_err(String::clone);
        agree(&mut *self.bootstrap, &format!("{key}ok"), proposal, |_| Ok(Vec::new()))?;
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
            let partner = reachability::find_partner(
                &mut *self.bootstrap,
                candidates_key,
                self.stack,
                outsider,
            );
            ips = vec![reachability::probe(&ips, partner?, self.patience())?];
        }
        routes.iter().copied().find(|route| ips.contains(&route.ip)).ok_or_else(|| {
            "only the loopback interface is available, and it does not reach the job's other \
             hosts: see NEARWIRE_INTERFACE"
                .into()
        })
    }

    /// This rank's offer among those of `route`, and the reason for it.
    fn choose_device<'r>(&mut self, route: &'r Route) -> Result<(&'r Offer, String)> {
        if let [only] = &route.offers[..] {
            let reason = match (&self.settings.interface, only.ip()) {
                (Some(choice), ip) if ip.is_some() || choice == only.domain() => {
                    format!("NEARWIRE_INTERFACE is {choice}")
                }
                (_, Some(ip)) if ip.is_loopback() => "the whole job is on this host".into(),
                (_, Some(_)) => "the fastest that reaches the other hosts".into(),
                (_, None) => "the provider's own choice".into(),
            };
            return Ok((only, reason));
        }
        let before = self.node.iter().filter(|&&rank| rank < self.job.rank);
        let before = before.map(|&rank| self.bootstrap.get(rank, DISTANCES));
        let before = before.collect::<Result<Vec<_>>>()?;
        let devices: Vec<_> = route.offers.iter().map(device::numa_node).collect();
        let (index, reason) = device::choose(&devices, &device::own_distances(), &before);
        Ok((&route.offers[index], reason))
    }

    fn open(&mut self, route: &Route) -> Result<Opened, String> {
        let ((offer, reason), ip) =
            (self.choose_device(route).map_err(|it| it.to_string())?, route.ip);
        let packets = (offer.profile().kind != Kind::Tcp)
            .then(|| Packets::new(offer, self.job))
            .transpose()
            .map_err(|error| format!("{offer:?} cannot be opened: {error}"))?;
        let streams = Streams::listen(ip, self.job, self.patience(), self.settings.host_timeout)
            .map_err(|error| format!("cannot listen on {ip}: {error}"))?;
        let alarm = Alarm::new().map_err(|error| format!("cannot make an epoll set: {error}"))?;
        if !alarm.include(Some(streams.descriptor())) {
            return Err("cannot add to an epoll set".into());
        }
        let device = Device { name: offer.domain().into(), reason };
        Ok(Opened { offer: offer.clone(), device, ip, routes: Routes { packets, streams }, alarm })
    }
}
