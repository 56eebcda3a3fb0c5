//! Start-up records with any bytes at all in them. Each is refused, or is within its limits.

use crate::Rank;
use crate::engine::startup::{found_job, read_decision};
use crate::transport::Job;
use crate::transport::shm::meeting::read_roster;

const SIZE: u32 = 5000;

fn job() -> Job {
    Job { rank: Rank(1), size: SIZE, id: 0, key: 0, host: "here".into(), allowance: 0 }
}

/// Reads `bytes` as a roster of handshakes, as a decision, and as introductions, each of those
/// after a byte that gives its length.
pub fn records(bytes: &[u8]) {
    if let Ok(roster) = read_roster(&mut &bytes[..], &job()) {
        assert!(roster.iter().filter(|member| member.rank() == job().rank).count() == 1);
        assert!(roster.iter().all(|member| member.rank().0 < SIZE && member.pool <= 1 << 40));
    }
    assert_eq!(read_decision(bytes, Rank(100)).is_some(), bytes.len() > 32 + 100 / 8);

    let (mut proposals, mut rest) = (Vec::new(), bytes);
    while let Some(&len) = rest.split_off_first() {
        proposals.extend(rest.split_off(..rest.len().min(len.into())).map(<[u8]>::to_vec));
    }
    let ranks = (0..proposals.len() as u32).map(Rank);
    if let Ok(decision) = found_job(proposals) {
        ranks.for_each(|rank| assert!(read_decision(&decision, rank).is_some()));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Settings;
    use crate::transport::WIRE_VERSION;
    use crate::transport::shm::meeting::Member;

    fn roster(ranks: &[u32]) -> Vec<u8> {
        let member = |&rank| Member::new(&Job { rank: Rank(rank), ..job() }, &Settings::default());
        let members: Vec<_> = ranks.iter().map(member).collect();
        [&(ranks.len() as u32).to_le_bytes(), bytemuck::cast_slice(&members)].concat()
    }

    /// That of a rank which may use the first 64 CPUs of `machine`, for `quota` CPUs' worth of time.
    fn introduction(machine: u32, quota: u32) -> Vec<u8> {
        let words = [WIRE_VERSION, quota, 0, 0, machine, 0, u32::MAX, u32::MAX];
        words.into_iter().flat_map(u32::to_le_bytes).chain([0; 120]).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn damaged_records_are_refused_or_within_limits(
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
            cut in prop_oneof![3 => Just(0), 1 => 0..100usize],
        ) {
            let introductions = [&[152], &introduction(0, 2)[..]].concat().repeat(3);
            for mut bytes in [roster(&[0, 1, 7]), introductions] {
                damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
                records(&bytes[..bytes.len() - cut]);
            }
        }
    }

    #[test]
    fn a_roster_must_be_short_ordered_in_range_and_list_its_reader() {
        let read = |bytes: &[u8]| read_roster(&mut &bytes[..], &job()).map_err(|it| it.to_string());
        assert_eq!(read(&roster(&[0, 1, 7])).unwrap().len(), 3);
        for ranks in [&[1, 0][..], &[1, 1], &[0, 2], &[1, SIZE], &[]] {
            assert!(read(&roster(ranks)).is_err(), "{ranks:?}");
        }
        assert!(read(&u32::MAX.to_le_bytes()).unwrap_err().contains("are over 4096"));
    }

    #[test]
    fn a_machine_is_crowded_by_its_count_of_cpus_or_by_its_quota() {
        let machines = [(64, u32::MAX, false), (65, u32::MAX, true), (2, 2, false), (3, 2, true)];
        let (mut proposals, mut expected) = (Vec::new(), Vec::new());
        for (machine, (ranks, quota, crowded)) in (0..).zip(machines) {
            proposals.extend(vec![introduction(machine, quota); ranks]);
            expected.extend(vec![crowded; ranks]);
        }
        let decision = found_job(proposals).unwrap();
        for (rank, crowded) in (0..).map(Rank).zip(expected) {
            assert_eq!(read_decision(&decision, rank).unwrap().1, crowded, "rank {rank}");
        }
    }
}
