//! This host's network interfaces, and the setting that chooses among them.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use if_addrs::{IfAddr, Ifv4Addr, Ifv6Addr};
use ipnet::IpNet;

/// An address of this host.
#[derive(Clone, Debug)]
pub(super) struct Interface {
    pub name: String,
    pub ip: IpAddr,
    pub subnet: Option<IpNet>,
}

/// The addresses that a peer could use: IPv4 first, then the fastest link first. Ties go by
/// address, so that hosts on the same networks agree.
pub(super) fn interfaces() -> std::io::Result<Vec<Interface>> {
    let mut found: Vec<_> = if_addrs::get_if_addrs()?
        .into_iter()
        .map(|each| {
            let (IfAddr::V4(Ifv4Addr { prefixlen, .. }) | IfAddr::V6(Ifv6Addr { prefixlen, .. })) =
                each.addr;
            let subnet = IpNet::new(each.ip(), prefixlen).ok().map(|it| it.trunc());
            Interface { ip: each.ip(), name: each.name, subnet }
        })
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
        let is_in = choice.parse::<IpNet>().is_ok_and(|subnet| subnet.contains(&self.ip));
        is_in || choice == self.name || choice.parse() == Ok(self.ip)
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
        let ib = Interface { name: "ib0".into(), ip: [10, 1, 130, 7].into(), subnet: None };
        for choice in ["ib0", "10.1.130.7", "10.1.0.0/16", "10.1.128.0/17", "0.0.0.0/0"] {
            assert!(ib.matches(choice), "{choice}");
        }
        for choice in ["ib", "10.1.0.0/17", "10.1.130.7/33", "10.1.0.0/x", "::/0", ""] {
            assert!(!ib.matches(choice), "{choice}");
        }
        let v6 = Interface { name: "eth0".into(), ip: "fd00:1::9".parse().unwrap(), subnet: None };
        assert!(v6.matches("fd00:1::/32") && v6.matches("::/0") && !v6.matches("fd00:2::/32"));
    }
}
