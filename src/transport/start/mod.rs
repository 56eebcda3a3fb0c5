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

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nearwire_fabric::Offer;
use serde::de::DeserializeOwned;

pub use self::device::Device;
pub use self::provider::{ProviderInfo, providers};
use self::provider::{Route, is_hardware, is_named};
use self::vote::{Decision, Proposal};
use super::liveness::Roster;
use super::network::{Carrier, Network};
use super::ofi::Ofi;
use super::tcp::Tcp;
use super::wire::card;
use super::{Job, exit};
use crate::bootstrap::{Bootstrap, agree};
use crate::{Error, Rank, Result, Settings};

/// In a job of up to this many ranks the provider connects them all as they start, when each is known
/// to poll. Every rank of such a job watches every other anyway.
const SMALL_JOB: u32 = 17;

/// The key under which a rank publishes how far it is from each NUMA node.
const DISTANCES: &str = "numa";

/// The transport keeps it, to fetch addresses on first use.
type SharedBootstrap = Arc<Mutex<Box<dyn Bootstrap>>>;

/// What the steps of start-up share.
struct Start<'a> {
    bootstrap: SharedBootstrap,
    job: &'a Job,
    settings: &'a Settings,
    stack: u64,
    /// The ranks of this rank's node.
    node: &'a [Rank],
    left_out: &'a [Rank],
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
        #[cfg(test)]
        if let Some(network) = Self::simulated(job) {
            return Ok(network);
        }
        let (bootstrap, stack) = (Arc::new(bootstrap.into()), interface::network_stack(&job.host));
        let start = Start { bootstrap, job, settings, stack, node, left_out };
        start.bootstrap().put(DISTANCES, &card::encode(&device::own_distances()))?;
        let mut notices = Vec::new();
        let routes = provider::routes(settings, &mut notices);
        let Decision { outsider, providers } = start.vote(&routes)?;
        let routes = routes.map_err(Error::startup)?;

        for (round, provider) in providers.iter().enumerate() {
            let own = routes.iter().filter(|route| route.provider() == provider).collect();
            match start.open_together(own, outsider, &format!("card{round}")) {
                Err(Error::Startup(why))
                    if is_hardware(provider) && round + 1 < providers.len() =>
                {
                    notices.push(format!("the {provider} provider cannot be used: {why}"));
                }
                opened => {
                    let (carrier, device, own_notices) = opened?;
                    notices.extend(own_notices);
                    let (carrier, provider) = (exit::share(carrier), provider.clone());
                    return Ok(Self { carrier, provider, device, notices });
                }
            }
        }
        Err(Error::startup("the ranks have no provider in common"))
    }
}

/// The card that `rank` has published under `key`.
fn fetch<T: DeserializeOwned>(from: &SharedBootstrap, rank: Rank, key: &str) -> Result<T, String> {
    // The bootstrap may be the program's own, and must not unwind through the engine.
    let get = || from.lock().unwrap_or_else(PoisonError::into_inner).get(rank, key);
    let card = catch_unwind(AssertUnwindSafe(get)).map_err(|_| "the bootstrap has panicked")?;
    card::decode(&card.map_err(|error| error.to_string())?)
}

impl Start<'_> {
    fn bootstrap(&self) -> MutexGuard<'_, Box<dyn Bootstrap>> {
        self.bootstrap.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn vote(&self, routes: &Result<Vec<Route>, String>) -> Result<Decision> {
        let proposal = routes.as_ref().map_err(|reason| self.on_host(reason)).map(|routes| {
            let mut providers: Vec<_> = routes.iter().map(|it| it.provider().to_owned()).collect();
            providers.dedup();
            card::encode(&Proposal { stack: self.stack, providers })
        });
        let decision = agree(&mut **self.bootstrap(), "providers", proposal, |cards| {
            let proposals = cards.iter().map(|it| card::decode(it)).collect::<Result<_, _>>();
            vote::decide(proposals?).map(|decision| card::encode(&decision))
        });
        card::decode(&decision?).map_err(Error::startup)
    }

    /// This rank's `outcome` if every rank has succeeded, and otherwise the same error for all.
    fn together<T>(&self, topic: String, outcome: Result<T, String>) -> Result<T> {
        let proposal = outcome.as_ref().map(|_| Vec::new()).map_err(|reason| self.on_host(reason));
        agree(&mut **self.bootstrap(), &topic, proposal, |_| Ok(Vec::new()))?;
        outcome.map_err(Error::startup)
    }

    fn on_host(&self, reason: &str) -> String {
        format!("on {}, {reason}", self.job.host)
    }

    /// Opens one of `routes`, which have the same provider, and publishes the address under `key`.
    fn open_together(
        &self,
        mut routes: Vec<&Route>,
        outsider: Option<u32>,
        key: &str,
    ) -> Result<(Carrier, Device, Vec<String>)> {
        let _listeners;
        let route = if let Some(outsider) = outsider {
            routes.retain(|route| !route.ip.is_loopback());
            _listeners = self.listen(&routes, &format!("{key}d"))?;
            self.choose(&routes, &format!("{key}d"), outsider)
        } else {
            let route = routes.into_iter().min_by_key(|route| !route.ip.is_loopback());
            route.ok_or_else(|| "the provider has no device".into())
        };
        let opened = route.and_then(|route| self.open(route, key));
        let mut opened = self.together(format!("{key}ok"), opened)?;
        if let (Carrier::Ofi(ofi), ..=SMALL_JOB) = (&mut opened.0, self.job.size) {
            self.together(format!("{key}c"), ofi.connect_all())?;
        }
        Ok(opened)
    }

    /// Returns the transport, its device, and what the user should hear about it.
    fn open(&self, route: &Route, key: &str) -> Result<(Carrier, Device, Vec<String>), String> {
        let (offer, device) = self.choose_device(route)?;
        let (bootstrap, own_key) = (self.bootstrap.clone(), key.to_owned());
        let directory = Box::new(move |peer| fetch(&bootstrap, peer, &own_key));
        let roster = Roster::new(self.job, self.left_out, directory);
        let tcp = Tcp::listen((route.ip, route.provider()), roster, self.job, self.settings)
            .map_err(|error| format!("cannot listen on {}: {error}", route.ip))?;
        let published = self.bootstrap().put(key, &card::encode(&tcp.address()));
        published.map_err(|error| error.to_string())?;
        let notices = self.rdma_notice(route).into_iter().chain(tcp.notice()).collect();
        let carrier = match offer {
            Some(offer) => Carrier::Ofi(Ofi::open(offer, tcp, self.settings)?.into()),
            None => Carrier::Tcp(tcp.into()),
        };
        Ok((carrier, device, notices))
    }

    /// This rank's offer among those of `route`, and the device that it is for.
    fn choose_device<'r>(&self, route: &'r Route) -> Result<(Option<&'r Offer>, Device), String> {
        if route.offers.len() > 1 {
            let before = self.node.iter().filter(|&&rank| rank < self.job.rank);
            let before = before.map(|&rank| fetch(&self.bootstrap, rank, DISTANCES));
            let before = before.collect::<Result<Vec<_>, _>>()?;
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

    fn rdma_notice(&self, route: &Route) -> Option<String> {
        let is_meant = is_hardware(route.provider()) || is_named(self.settings);
        let device = interface::rdma_device().filter(|_| !(is_meant || route.ip.is_loopback()))?;
        Some(format!(
            "{} has the RDMA device {device}, but the job uses TCP, which is slower: \
             `nearwire info` shows what libfabric offers on each host",
            self.job.host
        ))
    }
}
