//! Start-up: the ranks agree on a provider, each finds an interface, and all publish their cards.
//!
//! Every step that can fail on one rank ends in a vote, so the job starts or fails as one. That
//! takes at most five barriers, and three more for each adapter that some rank cannot open.
#![forbid(unsafe_code)]

mod ballot;
mod interface;
mod knock;
mod provider;

use nearwire_fabric::{Mailbox, Options};

use self::ballot::{Ballot, Verdict};
pub use self::provider::{ProviderInfo, providers};
use self::provider::{Route, is_hardware};
use super::Fabric;
use super::alarm::Alarm;
use super::bulk::Bulk;
use super::lanes::Lanes;
use super::lifeline::{Lifelines, Patience};
use super::roster::Roster;
use super::wire::card::Card;
use crate::bootstrap::{Bootstrap, agree};
use crate::transport::Job;
use crate::{Error, Rank, Result, Settings};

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
    mailbox: Mailbox,
    lifelines: Lifelines,
    alarm: Alarm,
}

impl Fabric {
    /// Called by all ranks of the job, or by none.
    pub fn start(bootstrap: Box<dyn Bootstrap>, job: &Job, settings: &Settings) -> Result<Self> {
        let mut start =
            Start { bootstrap, job, settings, stack: interface::network_stack(&job.host) };
        let mut notices = Vec::new();
        let routes = provider::routes(settings, &mut notices);
        let verdict = start.vote(&routes)?;
        let routes = routes.map_err(Error::startup)?;

        for (round, provider) in verdict.providers.iter().enumerate() {
            let own = routes.iter().filter(|route| route.offer.provider() == provider).collect();
            let card_key = format!("card{round}");
            let opened = match start.open_together(own, verdict.outsider, &card_key) {
                Ok(opened) => opened,
                Err(Error::Startup(why))
                    if is_hardware(provider) && round + 1 < verdict.providers.len() =>
                {
                    notices.push(format!("the {provider} provider cannot be used: {why}"));
                    continue;
                }
                Err(error) => return Err(error),
            };
            let Opened { route: Route { offer, ip }, mailbox, lifelines, alarm } = opened;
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
            if lifelines.cramped {
                notices.push(format!(
                    "net.core.somaxconn on {} is too low for {} ranks: raise it, or a rank that \
                     does not poll for long may count as failed",
                    job.host, job.size
                ));
            }
            return Ok(Self {
                bulk: Bulk::new(offer, job),
                mailbox,
                lanes: Lanes::new(job.size),
                lifelines,
                roster: Roster::new(start.bootstrap, card_key),
                alarm,
                job: job.clone(),
                provider: provider.clone(),
                ip,
                notices,
                pool_had_room: true,
                last_visited: job.rank,
                closing: false,
            });
        }
        Err(Error::startup("the ranks have no libfabric provider in common"))
    }
}

impl Start<'_> {
    fn vote(&mut self, routes: &Result<Vec<Route>, String>) -> Result<Verdict> {
        let ballot = routes.as_ref().map_err(|reason| self.on_host(reason)).map(|routes| {
            let mut providers: Vec<_> = routes.iter().map(|route| route.offer.provider()).collect();
            providers.dedup();
            Ballot { stack: self.stack, providers }.encode()
        });
        let verdict = agree(&mut *self.bootstrap, "providers", ballot, ballot::judge)?;
        let verdict = Verdict::decode(&verdict).filter(|each| each.outsider.0 < self.job.size);
        verdict.ok_or_else(|| Error::startup("rank 0 runs another version of nearwire"))
    }

    fn on_host(&self, reason: &str) -> String {
        format!("on {}, {reason}", self.job.host)
    }

    fn patience(&self) -> Patience {
        Patience { timeout: self.settings.connect_timeout, retries: self.settings.connect_retries }
    }

    /// Opens one of `routes`, which have the same provider, and publishes the card under `key`.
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
            let (doors, doors_key);
            ((_listeners, doors), doors_key) =
                (knock::open_doors(self.stack, &ips), format!("{key}d"));
            self.bootstrap.put(&doors_key, &doors.encode())?;
            self.bootstrap.barrier()?;
            self.choose(&routes, &doors_key, outsider)
        };

        let opened = route.and_then(|route| self.open(route)).map_err(|why| self.on_host(&why));
        if let Ok(Opened { mailbox, lifelines, .. }) = &opened {
            let (allowance, host) = (self.job.allowance, self.job.host.clone());
            let (name, listeners) = (mailbox.name().to_vec(), lifelines.addresses());
            self.bootstrap.put(key, &Card { allowance, host, name, listeners }.encode())?;
        }
        let ballot = opened.as_ref().map(|_| Vec::new()).map_err(String::clone);
        agree(&mut *self.bootstrap, &format!("{key}ok"), ballot, |_| Ok(Vec::new()))?;
        opened.map_err(Error::startup)
    }

    /// The route that reaches another host.
    fn choose<'r>(
        &mut self,
        routes: &[&'r Route],
        doors_key: &str,
        outsider: Rank,
    ) -> Result<&'r Route, String> {
        let mut ips: Vec<_> = routes.iter().map(|route| route.ip).collect();
        if ips.len() > 1 {
            let partner =
                knock::find_partner(&mut *self.bootstrap, doors_key, self.stack, outsider);
            ips = vec![knock::knock(&ips, partner?, self.patience())?];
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
        let mailbox = Mailbox::open(offer, options, provider::pool(offer.provider()))
            .map_err(|error| format!("{offer:?} cannot be opened: {error}"))?;
        let lifelines =
            Lifelines::listen(*ip, self.job, self.patience(), self.settings.host_timeout)
                .map_err(|error| format!("cannot listen on {ip}: {error}"))?;
        let alarm = Alarm::new().map_err(|error| format!("cannot make an epoll set: {error}"))?;
        Ok(Opened { route: route.clone(), mailbox, lifelines, alarm })
    }
}
