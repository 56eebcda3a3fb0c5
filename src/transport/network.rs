//! The transport that a job has between its nodes, and what start-up found out about it.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use super::exit::Owner;
use super::ofi::Ofi;
use super::tcp::Tcp;
use super::{Awaited, Device, Events, Transport};

pub(crate) struct Network {
    pub(super) carrier: Owner<Carrier>,
    /// As `NEARWIRE_PROVIDER` takes it.
    pub provider: String,
    pub device: Device,
    pub(super) notices: Vec<String>,
}

impl Network {
    /// What the user should hear about it.
    pub fn notices(&self) -> Vec<String> {
        let latest =
            if let Carrier::Ofi(ofi) = &*self.carrier.lock() { ofi.notice() } else { None };
        self.notices.iter().cloned().chain(latest).collect()
    }

    /// The simulation's network, if the calling thread is simulated.
    #[cfg(test)]
    pub(super) fn simulated(job: &super::Job) -> Option<Self> {
        let port = crate::simulation::cluster::thread::port(job)?;
        Some(Self {
            carrier: super::exit::share(Carrier::Simulated(port.into())),
            provider: "simulated".into(),
            device: Device { name: "simulated".into(), reason: "the job is simulated".into() },
            notices: Vec::new(),
        })
    }
}

/// Whichever of the two transports it is.
pub(super) enum Carrier {
    Tcp(Box<Tcp>),
    Ofi(Box<Ofi>),
    #[cfg(test)]
    Simulated(Box<crate::simulation::cluster::network::Port>),
}

impl Carrier {
    #[inline]
    pub fn poll(&mut self, events: &mut impl Events) -> bool {
        match self {
            Self::Tcp(tcp) => tcp.poll(events),
            Self::Ofi(ofi) => ofi.poll(events),
            #[cfg(test)]
            Self::Simulated(port) => port.poll(events),
        }
    }

    pub fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        match self {
            Self::Tcp(tcp) => tcp.tick(now, awaited, events),
            Self::Ofi(ofi) => ofi.tick(now, awaited, events),
            #[cfg(test)]
            Self::Simulated(port) => port.tick(now, awaited, events),
        }
    }

    /// Whether a rank that ends without closing, and has `waited` so long, has to stay longer for
    /// its completed sends to arrive.
    pub fn lingers(&mut self, waited: Duration) -> bool {
        match self {
            Self::Tcp(tcp) => tcp.lingers(waited),
            Self::Ofi(ofi) => ofi.lingers(waited),
            #[cfg(test)]
            Self::Simulated(_) => false,
        }
    }
}

impl Deref for Carrier {
    type Target = dyn Transport;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Tcp(tcp) => &**tcp,
            Self::Ofi(ofi) => &**ofi,
            #[cfg(test)]
            Self::Simulated(port) => &**port,
        }
    }
}

impl DerefMut for Carrier {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Tcp(tcp) => &mut **tcp,
            Self::Ofi(ofi) => &mut **ofi,
            #[cfg(test)]
            Self::Simulated(port) => &mut **port,
        }
    }
}
