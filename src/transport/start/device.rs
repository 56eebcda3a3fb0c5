//! Which of a host's adapters a rank takes: one of those nearest to its CPUs, in turn with the other
//! ranks of its node that have the same ones nearest.
#![forbid(unsafe_code)]

use std::fs;

use nearwire_fabric::Offer;

/// The device through which a rank reaches other hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The adapter or interface, as `NEARWIRE_INTERFACE` takes it.
    pub name: String,
    /// Why this rank took it, as a phrase: "the nearest of 4 to its CPUs".
    pub reason: String,
}

const NODES: &str = "/sys/devices/system/node";

/// The numbers in a file of sysfs.
fn numbers(text: &str) -> impl Iterator<Item = usize> {
    text.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok())
}

/// The members of a list such as `0-3,8`.
fn members(path: &str) -> Vec<usize> {
    let range = |text| Some(numbers(text).next()?..=numbers(text).last()?);
    fs::read_to_string(path).unwrap_or_default().split(',').filter_map(range).flatten().collect()
}

/// How far each NUMA node is from the CPUs that this thread may use, indexed by the node's number.
pub(super) fn own_distances() -> Vec<u8> {
    let (online, allowed) =
        (members(&format!("{NODES}/online")), rustix::thread::sched_getaffinity(None));
    let is_allowed = |&cpu: &usize| {
        allowed.as_ref().is_ok_and(|set| cpu < rustix::thread::CpuSet::MAX_CPU && set.is_set(cpu))
    };
    let mut distances = vec![u8::MAX; online.last().map_or(1, |last| last + 1)];
    for own in &online {
        if members(&format!("{NODES}/node{own}/cpulist")).iter().any(is_allowed) {
            let row = fs::read_to_string(format!("{NODES}/node{own}/distance")).unwrap_or_default();
            for (&node, distance) in online.iter().zip(numbers(&row)) {
                distances[node] = distances[node].min(distance.try_into().unwrap_or(u8::MAX));
            }
        }
    }
    distances
}

/// The NUMA node of an offer's device, if that is known.
pub(super) fn numa_node(offer: &Offer) -> Option<usize> {
    // Before libfabric 2.4, verbs gives no PCI address. Its domain is named after the device.
    let path = match offer.pci_address() {
        Some(address) => format!("/sys/bus/pci/devices/{address}/numa_node"),
        None => format!("/sys/class/infiniband/{}/device/numa_node", offer.domain()),
    };
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The index of this rank's device, and the reason for it, given each device's NUMA node and the
/// distances of this rank and of those `before` it on its node.
pub(super) fn choose(devices: &[Option<usize>], own: &[u8], before: &[Vec<u8>]) -> (usize, String) {
    let nearest = |distances: &[u8]| {
        let distance = |index: usize| devices[index].and_then(|node| distances.get(node).copied());
        let distance = |index| distance(index).unwrap_or(u8::MAX);
        let least = (0..devices.len()).map(distance).min();
        (0..devices.len()).filter(|&index| Some(distance(index)) == least).collect::<Vec<_>>()
    };
    let (candidates, all) = (nearest(own), devices.len());
    let turn = before.iter().filter(|other| nearest(other) == candidates).count();
    let reason = match candidates.len() {
        1 => format!("the nearest of {all} to its CPUs"),
        count if count == all => format!("its turn among {all} that are equally near"),
        count => format!("its turn among the {count} of {all} that are nearest to its CPUs"),
    };
    (candidates[turn % candidates.len()], reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choices(devices: &[Option<usize>], ranks: &[[u8; 3]]) -> Vec<usize> {
        let ranks: Vec<_> = ranks.iter().map(|distances| distances.to_vec()).collect();
        (0..ranks.len()).map(|nth| choose(devices, &ranks[nth], &ranks[..nth]).0).collect()
    }

    #[test]
    fn ranks_spread_over_their_nearest_devices_however_they_are_placed() {
        let (left, right, beside_right) = ([10, 32, 32], [32, 10, 12], [32, 12, 10]);
        let devices = [0, 0, 1, 1].map(Some);
        assert_eq!(choices(&devices, &[left, left, right, right]), [0, 1, 2, 3]);
        assert_eq!(choices(&devices, &[left, right, left, beside_right, left]), [0, 2, 1, 3, 0]);
        assert_eq!(choices(&devices, &[[10; 3]; 5]), [0, 1, 2, 3, 0]);
        assert_eq!(choices(&[None; 2], &[left, right, left]), [0, 1, 0]);
    }
}
