//! The transport that a job has between its nodes, and what start-up found out about it.

use std::sync::Arc;
use std::time::Instant;

use super::ofi::SharedWithExit;
use super::tcp::Tcp;
use super::{Awaited, Class, Device, Events, Frame, Link, Nap, Placement, Transport};
use crate::{Rank, Result};

pub(super) enum Carrier {
    Tcp(Box<Tcp>),
    Ofi(SharedWithExit),
}

pub(crate) struct Network {
    pub(super) carrier: Carrier,
    /// As `NEARWIRE_PROVIDER` takes it.
    pub provider: String,
    pub device: Device,
    pub(super) notices: Vec<String>,
}

/// Makes the same call on whichever transport it is.
macro_rules! carried {
    ($carrier:expr, $call:ident($($argument:expr),*)) => {
        match $carrier {
            Carrier::Tcp(tcp) => tcp.$call($($argument),*),
            Carrier::Ofi(ofi) => ofi.lock().$call($($argument),*),
        }
    };
}

impl Network {
    /// What the user should hear about it.
    pub fn notices(&self) -> Vec<String> {
        let latest = match &self.carrier {
            Carrier::Tcp(_) => None,
            Carrier::Ofi(ofi) => ofi.lock().notice(),
        };
        self.notices.iter().cloned().chain(latest).collect()
    }
}

impl Transport for Network {
    fn connect(&mut self, peer: Rank) -> Result<Link> {
        carried!(&mut self.carrier, connect(peer))
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        carried!(&mut self.carrier, host(peer))
    }

    #[inline]
    fn send(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        carried!(&mut self.carrier, send(peer, class, frame))
    }

    fn fragment(&self, peer: Rank, len: usize) -> usize {
        carried!(&self.carrier, fragment(peer, len))
    }

    fn head_room(&mut self, peer: Rank, len: usize) -> usize {
        carried!(&mut self.carrier, head_room(peer, len))
    }

    #[inline]
    fn in_flight(&self, peer: Rank) -> u64 {
        carried!(&self.carrier, in_flight(peer))
    }

    unsafe fn place(&mut self, placement: Placement, receivers_tag: Option<u64>) -> Option<u64> {
        // SAFETY: the caller's promise is passed on unchanged.
        unsafe { carried!(&mut self.carrier, place(placement, receivers_tag)) }
    }

    fn recall(&mut self, token: u64, is_under_way: bool) {
        carried!(&mut self.carrier, recall(token, is_under_way));
    }

    #[inline]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        carried!(&mut self.carrier, poll(events))
    }

    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        carried!(&mut self.carrier, tick(now, awaited, events));
    }

    fn prepare_nap(&mut self) -> Option<Nap> {
        carried!(&mut self.carrier, prepare_nap())
    }

    fn disown(&mut self, peer: Rank) {
        carried!(&mut self.carrier, disown(peer));
    }

    fn settled(&mut self) -> bool {
        carried!(&mut self.carrier, settled())
    }

    fn close(&mut self) {
        carried!(&mut self.carrier, close());
    }
}
