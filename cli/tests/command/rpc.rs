//! The `rpc` example, which checks its own answers.

use std::process::Command;

use crate::examples::example;
use crate::process::{fails, nearwire, output};

const DONE: &str = "a slow call timed out\n10000 calls were answered rightly";

fn rpc(layout: &str) -> Command {
    let mut job = nearwire(&format!("run {layout} --"));
    job.arg(example("rpc")).args(["--calls", "10"]);
    job
}

#[test]
fn every_call_is_answered() {
    for layout in ["-n 1", "-n 2", "-n 4 --nodes 2"] {
        let stdout = output(&mut rpc(layout));
        assert!(stdout.starts_with(DONE), "{stdout}");
    }
}

#[test]
fn the_calls_of_a_killed_worker_go_to_others() {
    for layout in ["-n 3 --keep-going", "-n 3 --nodes 3 --keep-going"] {
        let ended = fails(rpc(layout).args(["--kill", "1"]), 128 + 9, "rank 1 was killed");
        assert!(ended.stdout.starts_with(DONE) && ended.stdout.contains("rank 1 on"), "{ended:#?}");
    }
}
