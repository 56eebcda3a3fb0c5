//! This host's network interfaces, and the setting that chooses among them.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

/// An address of this host.
#[derive(Clone, Debug)]
pub(super) struct Interface {
    pub name: String,
    pub ip: IpAddr,
}

/// The addresses that a peer could use: IPv4 first, then the fastest link first. Ties go by
/// address, so that hosts on the same networks agree.
pub(super) fn interfaces() -> std::io::Result<Vec<Interface>> {
    let mut found: Vec<_> = if_addrs::get_if_addrs()?
        .into_iter()
        .map(|each| Interface { ip: each.ip(), name: each.name })
        .filter(|each| !matches!(each.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
        .collect();
    found.sort_by_cached_key(|each| (each.ip.is_ipv6(), Reverse(speed(&each.name)), each.ip));
    Ok(found)
}

fn speed(name: &str) -> Option<u32> {
    fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?.trim().parse().ok()
}

impl Interface {
    /// Whether `choice` is this interface's name or address, or a subnet that holds it.
    pub fn matches(&self, choice: &str) -> bool {
        choice == self.name || choice.parse() == Ok(self.ip) || self.is_in(choice) == Some(true)
    }

    fn is_in(&self, subnet: &str) -> Option<bool> {
        let (network, prefix) = subnet.split_once('/')?;
        let (differing, bits) = match (network.parse().ok()?, self.ip) {
            (IpAddr::V4(a), IpAddr::V4(b)) => ((a.to_bits() ^ b.to_bits()).into(), 32u32),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits(), 128),
            _ => return None,
        };
        Some(differing.unbounded_shr(bits.checked_sub(prefix.parse().ok()?)?) == 0)
    }
}

/// A number that is equal for processes which share a loopback interface.
pub(super) fn network_stack(host: &str) -> u64 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
    let namespace = fs::read_link("/proc/thread-self/ns/net").ok();
    let mut hasher = DefaultHasher::new();
    match boot.zip(namespace) {
        Some(stack) => stack.hash(&mut hasher),
        None => host.hash(&mut hasher),
    }
    hasher.finish()
}

/// The name of one of this host's RDMA devices.
pub(super) fn rdma_device() -> Option<String> {
    let classes = ["/sys/class/infiniband", "/sys/class/cxi"].into_iter();
    let device = classes.filter_map(|class| fs::read_dir(class).ok()).flatten().flatten().next()?;
    Some(device.file_name().to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_chosen_by_name_address_or_subnet() {
        let ib = Interface { name: "ib0".into(), ip: [10, 1, 130, 7].into() };
        for choice in ["ib0", "10.1.130.7", "10.1.0.0/16", "10.1.128.0/17", "0.0.0.0/0"] {
            assert!(ib.matches(choice), "{choice}");
        }
        for choice in ["ib", "10.1.0.0/17", "10.1.130.7/33", "10.1.0.0/x", "::/0", ""] {
            assert!(!ib.matches(choice), "{choice}");
        }
        let v6 = Interface { name: "eth0".into(), ip: "fd00:1::9".parse().unwrap() };
        assert!(v6.matches("fd00:1::/32") && v6.matches("::/0") && !v6.matches("fd00:2::/32"));
    }
}
