//! The `tasks` example, which shares a work queue between real processes.

use std::process::Command;

use crate::examples::example;
use crate::process::{fails, nearwire, output};

/// The known value of the prime-counting function.
const ANSWER: &str = "78498 primes below 1000000\n";

fn tasks(layout: &str) -> Command {
    let mut job = nearwire(&format!("run {layout} --"));
    job.arg(example("tasks")).args(["--below", "1000000"]);
    job
}

#[test]
fn the_count_is_right_for_any_number_of_ranks() {
    for ranks in [1, 2, 5] {
        let stdout = output(&mut tasks(&format!("-n {ranks}")));
        assert!(stdout.ends_with(ANSWER), "{stdout}");
    }
}

#[test]
fn the_task_of_a_killed_worker_is_done_by_another() {
    for ranks in [2, 4] {
        let mut job = tasks(&format!("-n {ranks} --keep-going"));
        let ended = fails(job.args(["--kill", "1"]), 128 + 9, "rank 1 was killed by SIGKILL");
        assert!(
            ended.stdout.contains("tasks again") && ended.stdout.ends_with(ANSWER),
            "{ended:#?}"
        );
    }
}
