//! What each provider can do and what it needs, beyond what its `fi_info` states.
//!
//! No other code tests a provider's name.
#![forbid(unsafe_code)]

/// What a provider runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An RDMA or tag-matching adapter.
    Adapter,
    /// The kernel's TCP. It reports a send as complete while that can still be lost with its sender.
    Tcp,
    /// The kernel's sockets, used as an adapter is, so that this can be run without one.
    Emulation,
    /// Memory that does not leave the host.
    OneHost,
    /// rxd, which stops retransmitting to a peer that has long been busy.
    Unreliable,
}

/// How a provider wakes a caller that sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wakeup {
    /// By the completion queue's descriptor, if it grants one.
    Descriptor,
    /// The same, but only `fi_wait` clears the descriptor, and that takes a wait set.
    WaitSet,
    /// It may grant a descriptor, but arriving messages do not make that readable.
    Never,
}

/// How a provider keeps jobs apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JobKey {
    /// The site sees to that, or nothing does.
    None,
    /// By the authorization keys in its `fi_info`.
    AuthKey,
    /// By `FI_OPX_UUID`, or from libfabric 1.18 on by Slurm's job.
    OpxUuid,
}

/// One provider's row of [`PROFILES`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// As in `fi_info`.
    pub name: &'static str,
    /// What it runs on.
    pub kind: Kind,
    /// Its eager limit: a longer packet would be cut into segments, or wait for a rendezvous.
    pub packet_len: usize,
    /// How many full packets it may have for one peer. With more, a send may wait for that peer.
    pub most_packets: usize,
    /// It accepts `FI_TRANSMIT_COMPLETE`, but completes a send once it has copied it. The copy is
    /// lost if the process ends.
    pub completes_early: bool,
    /// How many endpoints a process should open. With one, none can be closed to take a caller's
    /// buffer back, so none should be given such a buffer.
    pub endpoints: u32,
    /// It keeps a long message that has no receive yet without its payload, holds up no other for it,
    /// and comes to no harm if the sender has gone by the time that it is matched.
    pub holds_unexpected: bool,
    /// Closing an endpoint that is in use takes seconds.
    pub closes_slowly: bool,
    /// The variable that lists its devices, if one of them is shared memory.
    pub(crate) devices_variable: Option<&'static str>,
    /// The shortest tagged message that it may be trusted with.
    pub shortest_tagged: usize,
    /// Before this version of libfabric, it may be trusted with none.
    pub tagged_since: (u32, u32),
    /// The first send to a peer waits for that peer to poll, and aborts the process after a while.
    pub connect_blocks: bool,
    /// It has an offer for each device, and leaves the choice to the caller.
    pub offers_each_device: bool,
    /// It also runs on plain sockets, where a TCP provider is better.
    pub needs_rdma_device: bool,
    pub(crate) wakeup: Wakeup,
    pub(crate) job_key: JobKey,
    /// The length to cut its queues to. Otherwise they have its own, or the site's.
    pub(crate) queue_len: Option<usize>,
    /// It caches registrations only if the caller does not offer `FI_MR_LOCAL`.
    pub(crate) caches_registrations: bool,
    /// Without `FI_REMOTE_COMM` it opens shared memory too, and then has no descriptor.
    pub(crate) wants_remote_only: bool,
    /// Closing an endpoint that peers have talked to may crash, or wait long for them.
    pub(crate) close_is_fragile: bool,
}

/// The profile of an adapter with no peculiarity, and of any provider that is not known.
const ADAPTER: Profile = Profile {
    name: "",
    kind: Kind::Adapter,
    packet_len: 16 << 10,
    most_packets: 256,
    completes_early: false,
    endpoints: 2,
    holds_unexpected: false,
    closes_slowly: false,
    devices_variable: None,
    shortest_tagged: 1,
    tagged_since: (0, 0),
    connect_blocks: false,
    offers_each_device: false,
    needs_rdma_device: false,
    wakeup: Wakeup::Descriptor,
    job_key: JobKey::None,
    queue_len: None,
    caches_registrations: false,
    wants_remote_only: false,
    close_is_fragile: false,
};

/// Each endpoint takes tens of megabytes, and closing one waits for its peers to close theirs.
const PSM: Profile = Profile {
    packet_len: 64_000,
    most_packets: 32,
    completes_early: true,
    holds_unexpected: true,
    closes_slowly: true,
    devices_variable: Some("PSM3_DEVICES"),
    connect_blocks: true,
    wakeup: Wakeup::Never,
    job_key: JobKey::AuthKey,
    close_is_fragile: true,
    ..ADAPTER
};

/// rxm allocates its queues whole. When a connection ends, it does not clean up after a message
/// that it has cut into segments and half received, as it does up to 128 KiB. A longer one that
/// is unexpected keeps a pointer to the connection, which a later receive follows.
const RXM: Profile = Profile { shortest_tagged: (128 << 10) + 1, queue_len: Some(256), ..ADAPTER };

const TCP: Profile = Profile { kind: Kind::Tcp, queue_len: Some(256), ..ADAPTER };

/// The providers that may be chosen unasked, best first.
pub const PROFILES: [Profile; 11] = [
    Profile { name: "cxi", holds_unexpected: true, offers_each_device: true, ..ADAPTER },
    // On Omni-Path each endpoint takes a hardware context, and a full node has none to spare.
    Profile {
        name: "opx",
        completes_early: true,
        endpoints: 1,
        wakeup: Wakeup::Never,
        job_key: JobKey::OpxUuid,
        ..ADAPTER
    },
    Profile { name: "psm2", endpoints: 1, ..PSM },
    Profile {
        name: "efa",
        holds_unexpected: true,
        offers_each_device: true,
        caches_registrations: true,
        wants_remote_only: true,
        ..ADAPTER
    },
    // It reposts the buffer of an unread message to the connection that it has just freed.
    Profile { name: "verbs;ofi_rxm", offers_each_device: true, close_is_fragile: true, ..RXM },
    Profile { name: "psm3", needs_rdma_device: true, ..PSM },
    // This became `tcp` in libfabric 1.18.
    Profile { name: "net", wakeup: Wakeup::WaitSet, ..TCP },
    Profile { name: "tcp", ..TCP },
    // It crashed if a connection ended during a long send.
    Profile { name: "tcp;ofi_rxm", kind: Kind::Tcp, tagged_since: (1, 18), ..RXM },
    // It crashes as `verbs;ofi_rxm` does.
    Profile { name: "net;ofi_rxm", kind: Kind::Emulation, close_is_fragile: true, ..RXM },
    // It reads nothing until a header is whole, so it hangs if TCP's window closes inside one. It
    // must never have enough under way to close that window.
    Profile {
        name: "sockets",
        kind: Kind::Emulation,
        packet_len: 8 << 10,
        most_packets: 3,
        shortest_tagged: usize::MAX,
        wakeup: Wakeup::Never,
        ..TCP
    },
];

impl Profile {
    /// The profile of `provider`. That of one which is not in [`PROFILES`] has no name.
    pub fn of(provider: &str) -> Self {
        let by_layer = |layer| match layer {
            "udp" | "ofi_rxd" => Some(Self { kind: Kind::Unreliable, ..ADAPTER }),
            "shm" | "sm2" => Some(Self { kind: Kind::OneHost, ..ADAPTER }),
            "ofi_rxm" => Some(RXM),
            _ => None,
        };
        let known = PROFILES.into_iter().find(|profile| profile.name == provider);
        known.or_else(|| provider.split(';').find_map(by_layer)).unwrap_or(ADAPTER)
    }

    /// Whether a long message to a rank of the same host would go through its own shared memory.
    /// There a sender can wait inside the provider until its receiver polls, even one that has died.
    pub fn blocks_within_host(&self, variable: impl Fn(&str) -> Option<String>) -> bool {
        self.devices_variable.is_some_and(|name| variable(name).is_none_or(|it| it.contains("shm")))
    }

    /// What to set before the provider is used, given the environment and libfabric's version.
    pub fn missing_setting(
        &self,
        variable: impl Fn(&str) -> Option<String>,
        version: (u32, u32),
    ) -> Option<&'static str> {
        // With anything else, opx silently takes a key that all jobs share.
        let is_key = |key: String| {
            (1..=32).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        let slurm = || variable("SLURM_JOB_ID").filter(|_| version >= (1, 18));
        (self.job_key == JobKey::OpxUuid
            && !variable("FI_OPX_UUID").or_else(slurm).is_some_and(is_key))
        .then_some("FI_OPX_UUID set to at most 32 hex digits that are new for each job")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psm3_blocks_within_a_host_unless_its_shared_memory_is_off() {
        let blocks = |provider, devices: Option<&str>| {
            Profile::of(provider).blocks_within_host(|_| devices.map(String::from))
        };
        assert!(blocks("psm3", None) && blocks("psm3", Some("self,shm")));
        assert!(!blocks("psm3", Some("self,nic")) && !blocks("cxi", None));
    }

    #[test]
    fn opx_needs_a_key_that_it_will_really_use() {
        let is_ready = |set: &[(&str, &str)], version| {
            let variable = |name: &str| Some(set.iter().find(|it| it.0 == name)?.1.into());
            Profile::of("opx").missing_setting(variable, version).is_none()
        };
        let (slurm, dashes) = (("SLURM_JOB_ID", "4711"), "00112233-4455-6677-8899-aabbccddeeff");
        assert!(is_ready(&[("FI_OPX_UUID", &dashes.replace('-', ""))], (1, 17)));
        assert!(is_ready(&[slurm], (1, 18)) && !is_ready(&[slurm], (1, 17)));
        assert!(!is_ready(&[], (2, 0)) && !is_ready(&[("FI_OPX_UUID", dashes), slurm], (2, 0)));
    }
}
