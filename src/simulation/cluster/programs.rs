//! Runs the [random programs](random_programs) on simulated jobs, and shrinks one that fails.

#[path = "../../../tests/harness/payload.rs"]
#[allow(unused, reason = "the programs use a part")]
mod payload;
#[path = "../../../tests/random_programs/mod.rs"]
mod random_programs;

use std::sync::mpsc::channel;
use std::time::Duration;

use self::random_programs::{Program, RANKS};
use super::{Cluster, thread as system};
use crate::{self as api, Settings};

const SEEDS: std::ops::Range<u64> = 0..300;
const MOST_STEPS: usize = 60;

/// The subject's transcript, and then a hash of the run or what has gone wrong in it.
fn simulate(seed: u64, program: &Program) -> (String, anyhow::Result<u64>) {
    let cluster = Cluster {
        seed,
        ranks: RANKS,
        nodes: 1 + (seed % u64::from(RANKS)) as u32,
        settings: program.configure(Settings::default()),
        limit: Duration::from_secs(30),
    };
    let (program, (log, lines)) = (program.clone(), channel());
    let run = cluster.run(move |ep| {
        let log = log.clone();
        random_programs::run(&program, ep, move |line| _ = log.send(line + "\n"))
    });
    (lines.try_iter().collect(), run.map(|run| run.fingerprint))
}

/// Removes the steps that a program does not need in order to fail as it does.
fn shrink(seed: u64, mut program: Program, fault: &anyhow::Error) -> Program {
    for span in [16, 4, 1, 1] {
        for start in (0..program.steps.len()).step_by(span).rev() {
            let mut shorter = program.clone();
            shorter.steps.drain(start..program.steps.len().min(start + span));
            if simulate(seed, &shorter).1.is_err_and(|other| kind_of(&other) == kind_of(fault)) {
                program = shorter;
            }
        }
    }
    program
}

/// The capitals of a fault's first line. They name its outcomes and errors, and none of its numbers.
fn kind_of(fault: &anyhow::Error) -> String {
    fault
        .to_string()
        .chars()
        .take_while(|&it| it != '\n')
        .filter(char::is_ascii_uppercase)
        .collect()
}

#[test]
fn random_programs_get_the_messages_that_the_reference_gives() {
    for seed in random_programs::seeds(SEEDS) {
        let program = Program::new(seed, MOST_STEPS);
        if let (_, Err(fault)) = simulate(seed, &program) {
            eprintln!("seed {seed} fails: {fault}");
            let (transcript, outcome) = simulate(seed, &shrink(seed, program, &fault));
            panic!("seed {seed} shrinks to this:\n{transcript}{}", outcome.unwrap_err());
        }
    }
}

#[test]
fn a_seed_replays_a_random_program() {
    for seed in 0..30 {
        let program = Program::new(seed, MOST_STEPS);
        let [first, second] = [(); 2].map(|()| simulate(seed, &program));
        assert_eq!((first.0, first.1.ok()), (second.0, second.1.ok()), "seed {seed}");
    }
}
