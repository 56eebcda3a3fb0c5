//! Jobs under other people's launchers, each in a network namespace of its own.

use std::process::Command;

use crate::process::{NEARWIRE, checks, fails, output, program};

fn isolated(launcher: &str) -> Command {
    let mut command = program("unshare", "--net sh -c");
    command.args([r#"ip link set lo up && exec "$@""#, "sh"]).args(launcher.split_whitespace());
    command
}

fn slurm(client: &str) -> Command {
    program(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/with-slurm"), client)
}

/// On one node, and then on two, where the ranks also fetch each other's cards.
fn passes(launcher: impl Fn() -> Command, rank: &str) {
    checks(launcher().args(["-n", "3"]), 3, 3, 0);
    let split = format!(r#"NEARWIRE_NODE=$(({rank} / 2)) exec "$@""#);
    checks(launcher().args(["-n", "4", "sh", "-c", &split, "sh"]), 4, 2, 4);
}

#[test]
#[ignore = "needs root and MPICH"]
fn check_passes_under_mpich() {
    passes(|| isolated("mpiexec.mpich"), "PMI_RANK");
}

const MPIRUN: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";

#[test]
#[ignore = "needs root and Open MPI"]
fn check_passes_under_open_mpi() {
    passes(|| isolated(MPIRUN), "PMIX_RANK");
}

#[test]
#[ignore = "needs root and Open MPI"]
fn bench_measures_the_ranks_of_mpirun() {
    let bench = ["-n", "3", NEARWIRE, "bench", "--only", "latency_8"];
    let table = output(isolated(MPIRUN).args(bench));
    assert!(table.starts_with("Ranks 0 and 2,") && table.matches("latency_8").count() == 1);
}

#[test]
#[ignore = "needs root and Slurm"]
fn check_passes_under_slurm_with_pmi2() {
    passes(|| slurm("srun --mpi=pmi2"), "SLURM_PROCID");
}

#[test]
#[ignore = "needs root and Slurm"]
fn check_passes_under_slurm_with_pmix() {
    passes(|| slurm("srun --mpi=pmix"), "SLURM_PROCID");
}

#[test]
#[ignore = "needs root and Slurm"]
fn four_tasks_without_pmi_fail_and_name_the_option() {
    let mut job = slurm("srun -n 4");
    let ended = fails(job.args([NEARWIRE, "check"]), 1, "add --mpi=pmix or --mpi=pmi2 to srun");
    assert_eq!(ended.stdout, "");
    checks(&mut slurm("srun -n 1"), 1, 0, 0);
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_manuals_batch_script_runs() {
    let manual = include_str!("../../../docs/clusters.md");
    let script = &manual[manual.find("#!/bin/bash").unwrap()..];
    let script = script[..script.find("```").unwrap()].replace("./my-program", "echo started");
    let place = tempfile::tempdir().unwrap();
    std::fs::write(place.path().join("job.sh"), script).unwrap();
    let commands = std::path::Path::new(NEARWIRE).parent().unwrap().display();
    let mut batch = slurm("sbatch --wait --nodes=1 --ntasks-per-node=3 --output=log job.sh");
    output(
        batch.current_dir(&place).env("PATH", format!("{commands}:/usr/sbin:/usr/bin:/sbin:/bin")),
    );
    let log = std::fs::read_to_string(place.path().join("log")).unwrap();
    assert_eq!(log, "ok: 3 ranks, 3 shm pairs, 0 fabric pairs\nstarted\nstarted\nstarted\n");
}
