//! What each provider can do and what it needs, beyond what its `fi_info` states.
//!
//! No other code tests a provider's name.
#![forbid(unsafe_code)]

/// What a provider runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An RDMA or tag-matching adapter.
    Adapter,
    /// The kernel's TCP. It is used only if it is named.
    Tcp,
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
    /// How many buffers wait for packets from all peers. A few stay in the cache, but the provider has
    /// to keep a packet that finds none.
    pub receives: usize,
    /// How many packets it takes for a peer that does not poll. With more, it may block, or keep them
    /// until it is next polled.
    pub window_packets: usize,
    /// The same in bytes. Over TCP, the size of a socket's buffer is a limit too.
    pub window_bytes: usize,
    /// Even within that window it may keep a send that it has taken until it is next polled. So only
    /// a completion shows that a packet has left, and none can be injected.
    pub holds_sends: bool,
    /// How many endpoints a process should open. With one, none can be closed to take a caller's
    /// buffer back, so none should be given such a buffer.
    pub endpoints: u32,
    /// Closing an endpoint that is in use takes seconds.
    pub closes_slowly: bool,
    /// The shortest payload that is given to it in a caller's own buffer.
    pub shortest_zero_copy: usize,
    /// Before this version of libfabric, it may be trusted with no such payload.
    pub zero_copy_since: (u32, u32),
    /// The first send to a peer waits for that peer to poll, and aborts the process after a while.
    pub connect_blocks: bool,
    /// It has an offer for each device, and leaves the choice to the caller.
    pub offers_each_device: bool,
    /// It also runs on plain sockets, where a TCP provider is better.
    pub needs_rdma_device: bool,
    /// It aborts the process on some errors, unless it has an event queue to report them in.
    pub(crate) needs_event_queue: bool,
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
    receives: 32,
    window_packets: 256,
    window_bytes: 4 << 20,
    holds_sends: true,
    endpoints: 2,
    closes_slowly: false,
    shortest_zero_copy: 16 << 10,
    zero_copy_since: (0, 0),
    connect_blocks: false,
    offers_each_device: false,
    needs_rdma_device: false,
    needs_event_queue: false,
    wakeup: Wakeup::Descriptor,
    job_key: JobKey::None,
    queue_len: None,
    caches_registrations: false,
    wants_remote_only: false,
    close_is_fragile: false,
};

/// Each endpoint takes tens of megabytes, and closing one waits for its peers to close theirs. Its
/// own thread sends what it has had to keep. Its shared-memory device blocks a sender once 256
/// buffers of 8 KiB are unread.
const PSM: Profile = Profile {
    packet_len: 8064,
    receives: 64,
    window_packets: 216,
    holds_sends: false,
    closes_slowly: true,
    shortest_zero_copy: 64_001,
    connect_blocks: true,
    wakeup: Wakeup::Never,
    job_key: JobKey::AuthKey,
    close_is_fragile: true,
    ..ADAPTER
};

/// rxm allocates its queues whole, has 128 buffers for each connection, and takes 17 MiB more once it has
/// to keep a packet. When a connection ends, it does not clean up after a message that it has cut into
/// segments and half received, as it does up to 128 KiB.
const RXM: Profile = Profile {
    receives: 128,
    window_packets: 128,
    holds_sends: false,
    shortest_zero_copy: (128 << 10) + 1,
    queue_len: Some(256),
    ..ADAPTER
};

/// It completes a send that a full socket has refused, and keeps its last 9,000 bytes.
const TCP: Profile = Profile {
    kind: Kind::Tcp,
    packet_len: (512 << 10) + 64,
    receives: 8,
    window_packets: 1024,
    holds_sends: false,
    shortest_zero_copy: 64 << 10,
    queue_len: Some(256),
    ..ADAPTER
};

/// It crashes as it closes, as it does over verbs.
const RXM_OVER_TCP: Profile = Profile { kind: Kind::Tcp, close_is_fragile: true, ..RXM };

/// The known providers. The adapters among them may be chosen unasked, best first.
pub const PROFILES: [Profile; 11] = [
    Profile { name: "cxi", closes_slowly: true, offers_each_device: true, ..ADAPTER },
    // On Omni-Path each endpoint takes a hardware context, and a full node has none to spare. It
    // refuses a short send that it cannot put on the wire at once.
    Profile {
        name: "opx",
        holds_sends: false,
        endpoints: 1,
        wakeup: Wakeup::Never,
        job_key: JobKey::OpxUuid,
        ..ADAPTER
    },
    Profile { name: "psm2", endpoints: 1, ..PSM },
    Profile {
        name: "efa",
        offers_each_device: true,
        needs_event_queue: true,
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
    Profile { name: "tcp;ofi_rxm", zero_copy_since: (1, 18), ..RXM_OVER_TCP },
    Profile { name: "net;ofi_rxm", ..RXM_OVER_TCP },
    // It reads nothing until a header is whole, so it hangs if TCP's window closes inside one. It
    // must never have enough under way to close that window.
    Profile {
        name: "sockets",
        packet_len: 8 << 10,
        receives: 64,
        window_bytes: 24 << 10,
        holds_sends: true,
        endpoints: 1,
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
