use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use proptest::collection::vec;
use proptest::prelude::*;

use super::pmi_wire::{MAX_LINE, Reply, join, split};
use super::*;
use crate::Settings;

const PATIENT: Duration = Duration::from_secs(60);

fn card(rank: u32, round: u32) -> Vec<u8> {
    vec![(rank + 10 * round) as u8; [0, 300, MAX_VALUE][(rank + round) as usize % 3]]
}

/// Runs ten rounds, ends every rank but the last, and has that one read all that was put.
fn exercise(ranks: Vec<impl Bootstrap + 'static>) {
    let publish = |mut bootstrap: Box<dyn Bootstrap>| {
        for round in 0..10 {
            bootstrap.put(&format!("k{round}"), &card(bootstrap.rank().0, round)).unwrap();
            bootstrap.barrier().unwrap();
        }
        (bootstrap.rank().0 + 1 == bootstrap.size()).then_some(bootstrap)
    };
    let running: Vec<_> =
        ranks.into_iter().map(|rank| thread::spawn(move || publish(Box::new(rank)))).collect();
    let mut last = running.into_iter().fold(None, |_, rank| rank.join().unwrap()).unwrap();
    for (rank, round) in (0..last.size()).flat_map(|rank| (0..10).map(move |round| (rank, round))) {
        assert_eq!(last.get(Rank(rank), &format!("k{round}")).unwrap(), card(rank, round));
    }
    assert!(last.get(Rank(0), "absent").is_err());
}

fn meet(path: &Path, rank: u32, size: u32, timeout: Duration) -> Exchange {
    directory::meet(path.into(), Rank(rank), size, timeout).unwrap()
}

fn refusal<T>(result: Result<T>) -> String {
    result.err().expect("this should fail").to_string()
}

#[test]
fn threads_read_each_others_values_after_the_writers_have_gone() {
    exercise(threads(5));
}

#[test]
fn a_dropped_thread_fails_the_barrier_of_the_others() {
    let mut ranks = threads(2);
    let mut first = ranks.remove(0);
    let waiter = thread::spawn(move || refusal(first.barrier()));
    drop(ranks);
    assert!(waiter.join().unwrap().contains("rank 1 has left"));
}

#[test]
fn one_bad_proposal_fails_every_rank_with_its_reason() {
    thread::scope(|scope| {
        for mut rank in threads(3) {
            scope.spawn(move || {
                let proposal =
                    if rank.rank() == Rank(2) { Err("no NIC".into()) } else { Ok(vec![]) };
                let decision = agree(&mut rank, "t", proposal, |_| Ok(vec![]));
                assert_eq!(refusal(decision), "cannot start: rank 2: no NIC");
            });
        }
    });
}

#[test]
fn ranks_meet_in_a_directory_and_leave_it_empty() {
    let place = tempfile::tempdir().unwrap();
    exercise((0..4).map(|rank| meet(place.path(), rank, 4, PATIENT)).collect());
    assert_eq!(fs::read_dir(&place).unwrap().count(), 0);
}

#[test]
fn letters_of_a_killed_job_mislead_nobody() {
    let place = tempfile::tempdir().unwrap();
    let letter = |to: u8| [&[7; 16][..], &[to; 16], &exchange::pack([&b"k0"[..], b"old"])].concat();
    for (rank, stale) in [(1, letter(0)), (2, letter(9)), (3, b"torn".to_vec())] {
        fs::write(place.path().join(format!("nearwire-from-{rank}")), stale).unwrap();
        fs::write(place.path().join(format!("nearwire-to-{rank}")), letter(9)).unwrap();
    }
    thread::scope(|scope| {
        for rank in 0..4 {
            // Each rank starts only once rank 0 has read the stale letter in its name.
            while place.path().join(format!("nearwire-from-{rank}")).exists() {
                thread::yield_now();
            }
            let mut bootstrap = meet(place.path(), rank, 4, PATIENT);
            scope.spawn(move || {
                bootstrap.put("k0", b"new").unwrap();
                bootstrap.barrier().unwrap();
                assert!((0..4).all(|rank| bootstrap.get(Rank(rank), "k0").unwrap() == b"new"));
            });
        }
    });
    assert_eq!(fs::read_dir(&place).unwrap().count(), 0);
}

#[test]
fn a_rank_that_never_comes_to_the_directory_is_named() {
    let place = tempfile::tempdir().unwrap();
    for (rank, absent) in [(0, "no word from rank 1, 2 in"), (1, "no word from rank 0 in")] {
        let message = refusal(meet(place.path(), rank, 3, Duration::from_millis(20)).barrier());
        assert!(message.contains(absent), "{message}");
        assert_eq!(fs::read_dir(&place).unwrap().count(), 0);
    }
}

#[test]
fn a_half_described_rendezvous_is_refused() {
    assert!(refusal(detect(&Settings::default().rank(1).size(2))).contains("NEARWIRE_RENDEZVOUS"));
    let beyond = Settings::default().rendezvous("/").rank(2).size(2);
    assert!(refusal(detect(&beyond)).contains("no rank 2 of 2"));
}

#[test]
fn an_allgather_that_loses_or_reorders_parts_is_refused() {
    for parts in [vec![], vec![vec![], vec![]]] {
        let mut exchange = Exchange::over(Rank(0), 2, move |_| Ok(parts.clone())).unwrap();
        exchange.put("k", b"v").unwrap();
        assert!(refusal(exchange.barrier()).contains("in order of rank"));
    }
}

#[test]
fn oversized_values_and_odd_keys_are_refused() {
    let mut alone = threads(1).remove(0);
    assert!(refusal(alone.put("k", &[0; MAX_VALUE + 1])).contains("the limit is 16384"));
    assert!(refusal(alone.put("two words", b"")).contains("letters or digits"));
}

#[test]
fn several_tasks_without_pmi_are_refused_but_one_runs_alone() {
    let launcher = |set: &[(&str, &str)]| {
        Launcher::from_variables(|name| Some(set.iter().find(|(n, _)| *n == name)?.1.into()))
    };
    assert!(refusal(launcher(&[("SLURM_NTASKS", "4")])).contains("--mpi=pmi2"));
    let flux = [("SLURM_STEP_NUM_TASKS", "1"), ("FLUX_JOB_SIZE", "4")];
    assert!(refusal(launcher(&flux)).contains("-o pmi=simple"));
    assert!(refusal(launcher(&[("PALS_RANKID", "0"), ("PMI_SIZE", "4")])).contains("--pmi=pmix"));
    let step_of_one = [("SLURM_NTASKS", "4"), ("SLURM_STEP_NUM_TASKS", "1")];
    assert_eq!(launcher(&step_of_one), Ok(Launcher::None));
    assert_eq!(launcher(&[("SLURM_NTASKS", "4"), ("PMIX_NAMESPACE", "j")]), Ok(Launcher::Pmix));
    assert_eq!(launcher(&[("PMI_FD", "5"), ("PMIX_NAMESPACE", "j")]), Ok(Launcher::Pmi));
}

#[test]
fn a_bad_reply_from_the_launcher_is_an_error_that_says_why() {
    for (reply, reason) in [
        ("rc=-1 cmd=response_to_init msg=not_today\n".into(), "not today"),
        ("cmd=response_to_init rc=14\n".into(), "code 14"),
        ("cmd=barrier_out\n".into(), "in place of response_to_init"),
        ("cmd=response_to_init rc=0\ncmd=my_kvsname\n".into(), "has no kvsname"),
        ("cmd=response_to".into(), "closed the connection"),
        ("x".repeat(MAX_LINE + 1), "longer than 4096"),
    ] {
        let (client, mut launcher) = UnixStream::pair().unwrap();
        launcher.write_all(String::as_bytes(&reply)).unwrap();
        launcher.shutdown(std::net::Shutdown::Write).unwrap();
        let message = refusal(pmi::Pmi::connect(client, Rank(0), 1));
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn a_value_that_never_ends_is_refused_at_the_limit() {
    let (piece, mut value) = (split(&[1; 1000]).next().unwrap(), Vec::new());
    let error = (0..100).find_map(|_| join(&mut value, &piece).err()).unwrap();
    assert_eq!((error.contains("longer than"), value.len()), (true, MAX_VALUE));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_value_survives_pmi_in_short_pieces(pieces in 0..5_usize, extra in 0..3_usize, seed: u8) {
        let len = (pieces * 256 + extra).saturating_sub(1);
        let value: Vec<u8> = (0..len).map(|at| (at / 3) as u8 ^ seed).collect();
        let (mut back, mut ended) = (Vec::new(), false);
        for piece in split(&value) {
            prop_assert!(!ended && piece.len() < 600);
            let line = format!("value={piece} msg=success cmd=get_result rc=0\n");
            let reply = Reply::read(&mut line.as_bytes(), "get_result").unwrap();
            ended = join(&mut back, reply.field("value").unwrap()).unwrap();
        }
        prop_assert_eq!((back, ended), (value, true));
    }

    #[test]
    fn any_input_is_refused_or_within_limits(
        line in "(cmd=get_result |rc=[01] |value=[mzé]?[0-9a-gé]{0,9} |=| ){0,5}\n?",
        bytes in vec(prop_oneof![4 => Just(0_u8), 1 => 0..4_u8, 1 => any::<u8>()], 0..48),
    ) {
        fuzz(line.as_bytes());
        fuzz(&bytes);
    }
}
