//! `nearwire check`, and the ways in which a job starts on one machine.

use nearwire::{Endpoint, Rank, Tag};
use serde_json::{Value, json};

use crate::process::*;

#[test]
fn two_nodes_use_both_transports_on_each_provider() {
    for provider in ["tcp", "sockets"] {
        let mut job = nearwire("run -n 4 --nodes 2 --");
        let stdout = checks(job.env("FI_PROVIDER", provider), 4, 2, 4);
        assert!(stdout.starts_with(&format!("provider: {provider}")), "{stdout}");
        assert!(stdout.contains("for ranks 0 1 2 3: NEARWIRE_INTERFACE is lo"), "{stdout}");
    }
}

#[test]
fn with_no_launcher_the_job_is_one_rank() {
    checks(&mut program("env", ""), 1, 0, 0);
}

#[test]
fn a_size_of_one_excuses_a_missing_pmi_but_does_not_split_a_job() {
    checks(&mut program("env", "SLURM_NTASKS=4 NEARWIRE_SIZE=1"), 1, 0, 0);
    checks(&mut nearwire("run -n 2 -- env NEARWIRE_SIZE=1"), 2, 1, 0);
    checks(nearwire("run -n 2 --").env("NEARWIRE_RANK", "5"), 2, 1, 0);
}

#[test]
fn more_than_sixteen_ranks_use_shorter_messages_and_say_so_in_json() {
    let stdout = output(nearwire("run -n 32 --").args([NEARWIRE, "check", "--json"]));
    let expected = json!({
        "ok": true, "ranks": 32, "shm_pairs": 496, "fabric_pairs": 0,
        "longest_message": 1 << 20, "provider": null, "notices": [],
    });
    assert_eq!(serde_json::from_str::<Value>(&stdout).unwrap(), expected);
}

#[test]
fn a_wrong_payload_fails_the_check() {
    if is_rank() {
        let mut ep = Endpoint::from_env().unwrap();
        for len in [0, 1, 8] {
            ep.send(Rank(0), Tag(len), &vec![0u8; len as usize]).unwrap();
        }
        while ep.recv_vec::<u8>(Rank(0), nearwire::Tags::ANY).is_ok() {}
        return;
    }
    let mut job = nearwire("run -n 2 -- sh -c");
    job.arg(r#"[ $PMI_RANK = 0 ] && exec "$0" check; exec "$@""#).arg(NEARWIRE).args(this_test());
    let ended = fails(&mut job, 1, "from rank 1 is wrong at byte 0");
    assert!(!ended.stdout.contains("ok:"), "{ended:?}");
}

#[test]
fn ranks_started_by_hand_meet_in_a_directory() {
    let place = tempfile::tempdir().unwrap();
    let start = |rank: u32| {
        let mut check = nearwire("check");
        check.env("NEARWIRE_RENDEZVOUS", place.path()).env("NEARWIRE_RANK", rank.to_string());
        check.env("NEARWIRE_SIZE", "3").env("NEARWIRE_NODE", (rank / 2).to_string());
        Running::start(check.env("NEARWIRE_INTERFACE", "lo"))
    };
    let ended = [2, 1, 0].map(start).map(Running::finish);
    assert!(ended.iter().all(|rank| rank.code == Some(0)), "{ended:#?}");
    assert!(ended[2].stdout.ends_with("ok: 3 ranks, 1 shm pairs, 2 fabric pairs\n"));
    assert_eq!(place.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_rank_that_never_joins_fails_the_others_start() {
    let mut job = nearwire("run -n 3 --keep-going -- sh -c");
    job.args([r#"[ $PMI_RANK = 1 ] || exec "$0" check"#, NEARWIRE]);
    let ended = fails(&mut job, 1, "rank 1 has left the job");
    assert_eq!(ended.stderr.matches("cannot start").count(), 2, "{ended:?}");
}

#[test]
fn a_second_endpoint_is_refused_and_the_first_works_on() {
    if is_rank() {
        let mut first = Endpoint::from_env().unwrap();
        let refusal = Endpoint::from_env().unwrap_err().to_string();
        assert!(refusal.contains("already used its launcher's PMI connection"), "{refusal}");
        return first.barrier(&first.world()).unwrap();
    }
    let stdout = output(nearwire("run -n 2 --nodes 2 --").args(this_test()));
    assert_eq!(stdout.matches("1 passed").count(), 2);
}

#[test]
fn a_second_program_on_one_pmi_connection_is_refused() {
    let mut job = nearwire("run -n 1 -- sh -c");
    fails(job.args([r#""$0" check && "$0" check"#, NEARWIRE]), 1, "has already used this rank's");
}

#[test]
fn a_launchers_variables_without_its_service_are_an_error() {
    fails(nearwire("check").env("SLURM_NTASKS", "4"), 1, "--mpi=pmi2");
    fails(nearwire("check").env("PMI_FD", "0"), 1, "PMI_FD=0 is not the launcher's socket");
    fails(nearwire("check").env("PMI_FD", "x"), 1, "is no number");
}
