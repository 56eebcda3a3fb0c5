//! Which providers this host can use, best first.
#![forbid(unsafe_code)]

use std::net::IpAddr;

use nearwire_fabric::{Kind, Offer, PROFILES, Profile};

use super::interface::{Interface, interfaces, rdma_device};
use crate::{Error, Result, Settings};

/// The name of plain TCP, which needs no libfabric.
const NONE: &str = "none";

const INSTALL: &str = "install libfabric 1.17 or later \
    (libfabric1 on Debian and Ubuntu, libfabric on Fedora, RHEL and conda-forge)";

/// A libfabric provider on one device or address of this host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProviderInfo {
    /// The name that `NEARWIRE_PROVIDER` takes, such as `verbs;ofi_rxm`.
    pub name: String,
    /// The device or interface, as `NEARWIRE_INTERFACE` takes it.
    pub device: String,
    /// The address, if the provider uses IP addresses.
    pub address: Option<IpAddr>,
    /// Whether it drives an RDMA or tag-matching adapter, rather than the kernel's sockets.
    pub hardware: bool,
    /// The major and minor version of libfabric.
    pub libfabric: (u32, u32),
}

/// The providers that libfabric offers on this host, best first. This loads libfabric.
///
/// # Errors
///
/// [`Error::System`], saying what to install, if libfabric is missing.
pub fn providers() -> Result<Vec<ProviderInfo>> {
    let offers = ranked_offers().map_err(Error::system)?;
    let libfabric = nearwire_fabric::version().map_err(Error::system)?;
    let mut found = Vec::new();
    for offer in offers {
        let (name, device) = (offer.provider().to_owned(), offer.domain().to_owned());
        let hardware = is_hardware(&name);
        let info = ProviderInfo { name, device, address: offer.ip(), hardware, libfabric };
        if !found.contains(&info) {
            found.push(info);
        }
    }
    Ok(found)
}

pub(super) fn is_hardware(provider: &str) -> bool {
    provider != NONE && Profile::of(provider).kind == Kind::Adapter
}

/// libfabric's own list of the providers that may be used, if it has been given one.
fn filter() -> Option<String> {
    std::env::var("FI_PROVIDER").ok().filter(|filter| !filter.is_empty())
}

/// Whether the user has said which provider to use.
pub(super) fn is_named(settings: &Settings) -> bool {
    settings.provider.is_some() || filter().is_some()
}

/// Where an offer's provider stands in the order of preference, if it is known and suits this host.
fn preference(offer: &Offer) -> Option<usize> {
    let usable = |profile: &Profile| !profile.needs_rdma_device || rdma_device().is_some();
    PROFILES.iter().position(|profile| profile.name == offer.provider() && usable(profile))
}

fn ranked_offers() -> Result<Vec<Offer>, String> {
    let mut offers = nearwire_fabric::discover().map_err(|error| format!("{error}: {INSTALL}"))?;
    offers.retain(|offer| !matches!(offer.profile().kind, Kind::OneHost | Kind::Unreliable));
    offers.sort_by_cached_key(|offer| preference(offer).unwrap_or(usize::MAX));
    Ok(offers)
}

/// A way to open an endpoint, with the address that its streams would have.
#[derive(Clone, Debug)]
pub(super) struct Route {
    /// One for each device that would serve as well as the first. None for plain TCP.
    pub offers: Vec<Offer>,
    pub interface: String,
    pub ip: IpAddr,
}

impl Route {
    pub fn provider(&self) -> &str {
        self.offers.first().map_or(NONE, Offer::provider)
    }
}

/// The routes that the settings allow, the best provider and the best interface first.
///
/// A provider that is named is the only one. Otherwise adapters come first, and plain TCP last.
pub(super) fn routes(settings: &Settings, notices: &mut Vec<String>) -> Result<Vec<Route>, String> {
    let interfaces = interfaces().map_err(|error| format!("cannot list interfaces: {error}"))?;
    let is_plain = settings.provider.as_deref() == Some(NONE);
    if is_named(settings) && !is_plain {
        return libfabric_routes(settings, &interfaces, notices);
    }
    // Loading libfabric takes long, and is of no use on a host that has no adapter.
    let adapters = (!is_plain && rdma_device().is_some())
        .then(|| libfabric_routes(settings, &interfaces, notices));
    let choice = settings.interface.as_deref();
    let chosen = interfaces.iter().filter(|it| choice.is_none_or(|choice| it.matches(choice)));
    let plain =
        chosen.map(|it| Route { offers: Vec::new(), interface: it.name.clone(), ip: it.ip });
    let routes: Vec<_> = adapters.iter().flatten().flatten().cloned().chain(plain).collect();
    match (adapters, choice) {
        _ if !routes.is_empty() => Ok(routes),
        (Some(Err(reason)), Some(_)) => Err(reason),
        (_, Some(choice)) => Err(format!(
            "no interface matches NEARWIRE_INTERFACE={choice}: the interfaces are {}",
            describe(&interfaces)
        )),
        (_, None) => Err("no network interface is up".into()),
    }
}

fn describe(interfaces: &[Interface]) -> String {
    list(interfaces.iter().map(|each| format!("{} ({})", each.name, each.ip)))
}

fn libfabric_routes(
    settings: &Settings,
    interfaces: &[Interface],
    notices: &mut Vec<String>,
) -> Result<Vec<Route>, String> {
    let (mut offers, filter) = (ranked_offers()?, filter());
    let narrowed = filter.as_ref().map_or(String::new(), |f| format!(" under FI_PROVIDER={f}"));
    let offered = list(offers.iter().map(Offer::provider).chain([NONE]));

    let only_filter = filter.as_deref().filter(|_| offers.is_empty());
    let is_refused = |name: &&str| Profile::of(name).kind == Kind::Unreliable;
    if let Some(name) = settings.provider.as_deref().or(only_filter).filter(is_refused) {
        return Err(format!(
            "the {name} provider is not supported, because udp;ofi_rxd can hang a send: \
             unset NEARWIRE_PROVIDER and FI_PROVIDER, or choose tcp"
        ));
    }

    // libfabric's own filter lets a provider through both with and without a layer that it names.
    let has = |name: &str| offers.iter().any(|offer| offer.provider() == name);
    let named = settings.provider.as_deref().or(filter.as_deref().filter(|name| has(name)));
    let exact = named.is_some_and(has);
    offers.retain(|offer| match named {
        Some(name) if exact => offer.provider() == name,
        Some(name) => offer.provider().split(';').next() == Some(name),
        None => filter.is_some() || preference(offer).is_some() && is_hardware(offer.provider()),
    });
    let version = nearwire_fabric::version().map_err(|error| error.to_string())?;
    for profile in PROFILES {
        if offers.iter().any(|offer| offer.provider() == profile.name)
            && let Some(setting) = profile.missing_setting(|name| std::env::var(name).ok(), version)
        {
            let notice = format!("the {} provider needs {setting}", profile.name);
            offers.retain(|offer| offer.provider() != profile.name);
            if offers.is_empty() {
                return Err(notice);
            }
            notices.push(notice);
        }
    }
    if offers.is_empty() {
        return Err(match named {
            Some(name) => format!(
                "libfabric has no provider {name}{narrowed}: \
                 install it, or set NEARWIRE_PROVIDER to one of: {offered}"
            ),
            None => format!("libfabric has no usable provider{narrowed}: {INSTALL}"),
        });
    }

    let choice = settings.interface.as_deref();
    let mut routes = Vec::new();
    for same in offers.chunk_by(|a, b| a.provider() == b.provider()) {
        // verbs also offers each device by a native address, with which it cannot open a domain.
        let addressed = same.iter().any(|offer| offer.ip().is_some());
        let usable = same.iter().filter(|offer| offer.ip().is_some() == addressed);
        for interface in interfaces {
            let fits = |offer: &&Offer, interface| suits(offer, interface, choice, named.is_some());
            let Some(first) = usable.clone().find(|offer| fits(offer, interface)) else { continue };
            let mut offers = vec![first.clone()];
            // Devices in other subnets may be on rails that do not meet.
            let neighbours = || interfaces.iter().filter(|other| other.subnet == interface.subnet);
            for offer in usable.clone().filter(|it| neighbours().any(|other| fits(it, other))) {
                let is_new = offers.iter().all(|known| known.domain() != offer.domain());
                if is_new && offer.profile().offers_each_device {
                    offers.push(offer.clone());
                }
            }
            offers.sort_by(|a, b| a.domain().cmp(b.domain()));
            routes.push(Route { offers, interface: interface.name.clone(), ip: interface.ip });
        }
    }
    if routes.is_empty() {
        let providers = list(offers.iter().map(Offer::provider));
        return Err(format!(
            "no device for {providers} matches NEARWIRE_INTERFACE={}: the devices are {}, and \
             the interfaces {}",
            choice.unwrap_or_default(),
            list(offers.iter().map(Offer::domain)),
            describe(interfaces),
        ));
    }
    Ok(routes)
}

/// An adapter without IP addresses leaves the streams the choice of any interface. Choosing an
/// interface rules such an adapter out, unless its provider is `named`.
fn suits(offer: &Offer, interface: &Interface, choice: Option<&str>, named: bool) -> bool {
    let by_device = choice.is_none_or(|choice| choice == offer.domain());
    let by_interface = choice.is_some_and(|choice| interface.matches(choice));
    match offer.ip() {
        Some(ip) => ip == interface.ip && (by_device || by_interface),
        None => by_device || (by_interface && named),
    }
}

/// The items without repeats, for a message.
pub(super) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let mut distinct = Vec::new();
    for item in items.into_iter().map(|item| item.to_string()) {
        if !distinct.contains(&item) {
            distinct.push(item);
        }
    }
    if distinct.is_empty() { "none".into() } else { distinct.join(", ") }
}
