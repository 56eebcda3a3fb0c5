//! Chooses each rank's CPUs. Two ranks share a core only if there are more ranks than cores.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fs;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::Pin;

/// One set for each rank, or none if the ranks are not to be pinned.
pub fn plan(ranks: usize, pin: Pin) -> Vec<CpuSet> {
    let set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().try_for_each(|cpu| set.set(cpu)).expect("these came from a CpuSet");
        set
    };
    divide(allowed_cores(), ranks, pin).into_iter().map(set).collect()
}

/// The CPUs that this process may use, grouped by core, with neighbouring cores together.
fn allowed_cores() -> Vec<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)) {
        let first_of = |list| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{list}");
            fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse::<usize>().ok()
        };
        let core = first_of("thread_siblings_list").unwrap_or(cpu);
        cores.entry((first_of("core_siblings_list"), core)).or_default().push(cpu);
    }
    cores.into_values().collect()
}

fn divide(cores: Vec<Vec<usize>>, ranks: usize, pin: Pin) -> Vec<Vec<usize>> {
    let units = if ranks <= cores.len() {
        cores
    } else {
        cores.into_iter().flatten().map(|cpu| vec![cpu]).collect()
    };
    let start = |rank| rank * units.len() / ranks;
    match pin {
        Pin::Share if ranks <= units.len() => {
            (0..ranks).map(|rank| units[start(rank)..start(rank + 1)].concat()).collect()
        }
        Pin::Core if ranks <= units.len() => units[..ranks].to_vec(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_whole_cores_then_threads_then_no_pinning() {
        let four_cores = |ranks, pin| divide((0..4).map(|n| vec![n, n + 4]).collect(), ranks, pin);
        assert_eq!(four_cores(2, Pin::Share), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(four_cores(2, Pin::Core), [[0, 4], [1, 5]]);
        assert_eq!(four_cores(8, Pin::Share), [[0], [4], [1], [5], [2], [6], [3], [7]]);
        assert!(four_cores(9, Pin::Share).is_empty() && four_cores(2, Pin::None).is_empty());
    }
}
