//! Start-up: the ranks agree on a provider, each finds an interface, and all publish addresses.
//!
//! Every step that can fail on one rank ends in a vote, so the job starts or fails as one. That
//! takes at most five barriers, and three more for each adapter that some rank cannot open.
#![forbid(unsafe_code)]

mod interface;
mod provider;
mod reachability;
mod vote;

use nearwire_fabric::{Mailbox, Options};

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

/// What the steps of start-up share.
struct Start<'a> {
    bootstrap: Box<dyn Bootstrap>,
    job: &'a Job,
    settings: &'a Settings,
    stack: u64,
}

/// All that one rank has to open.
struct Opened {
    route: Route,
    mailbox: Option<Mailbox>,
    streams: Streams,
    alarm: Alarm,
}

impl Fabric {
    /// Called by all ranks of the job, or by none.
    pub fn start(bootstrap: Box<dyn Bootstrap>, job: &Job, settings: &Settings) -> Result<Self> {
        let mut start =
            Start { bootstrap, job, settings, stack: interface::network_stack(&job.host) };
        let mut notices = Vec::new();
        let routes = provider::routes(settings, &mut notices);
        let decision = start.vote(&routes)?;
        let routes = routes.map_err(Error::startup)?;

        for (round, provider) in decision.providers.iter().enumerate() {
            let own = routes.iter().filter(|route| route.offer.provider() == provider).collect();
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
            let Opened { route: Route { offer, ip }, mailbox, streams, alarm } = opened;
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
            if streams.is_cramped() {
                notices.push(format!(
                    "net.core.somaxconn on {} is too low for {} ranks: raise it, or a rank that \
                     does not poll for long may count as failed",
                    job.host, job.size
                ));
            }
            let max_reach = (descriptor_limit() / 4).min(MAX_REACH) as usize;
            return Ok(Self {
                bulk: Bulk::new(offer, job),
                routes: Routes { packets: mailbox.map(|it| Packets::new(it, job.size)), streams },
                detector: Detector::new(job.rank, job.size, max_reach),
                roster: Roster::new(start.bootstrap, address_key),
                alarm,
                job: job.clone(),
                provider: provider.clone(),
                ip,
                notices,
                starved_since: None,
                polls_to_streams: 0,
                closing: false,
            });
        }
        Err(Error::startup("the ranks have no libfabric provider in common"))
    }
}

impl Start<'_> {
    fn vote(&mut self, routes: &Result<Vec<Route>, String>) -> Result<Decision> {
        let proposal = routes.as_ref().map_err(|reason| self.on_host(reason)).map(|routes| {
            let mut providers: Vec<_> = routes.iter().map(|route| route.offer.provider()).collect();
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
        if let Ok(Opened { mailbox, streams, .. }) = &opened {
            let (allowance, host) = (self.job.allowance, self.job.host.clone());
            let (name, listeners) =
                (mailbox.as_ref().map_or(Vec::new(), |it| it.name().to_vec()), streams.addresses());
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

    fn open(&self, route: &Route) -> Result<Opened, String> {
        let Route { offer, ip } = route;
        let options = Options { peers: self.job.size as usize, job: self.job.id };
        let mailbox = provider::pool(offer.provider())
            .map(|pool| Mailbox::open(offer, options, pool))
            .transpose()
            .map_err(|error| format!("{offer:?} cannot be opened: {error}"))?;
        let streams = Streams::listen(*ip, self.job, self.patience(), self.settings.host_timeout)
            .map_err(|error| format!("cannot listen on {ip}: {error}"))?;
        let alarm = Alarm::new().map_err(|error| format!("cannot make an epoll set: {error}"))?;
        if !alarm.include(Some(streams.descriptor())) {
            return Err("cannot add to an epoll set".into());
        }
        Ok(Opened { route: route.clone(), mailbox, streams, alarm })
    }
}
