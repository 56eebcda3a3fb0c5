//! The launcher, with shell scripts for ranks.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::process::{NEARWIRE, Running, eventually, fails, nearwire, output};

/// Sends one PMI request, and leaves the answer in `$reply`.
const PMI: &str = r#"pmi() { echo "cmd=$*" >&"$PMI_FD"; read -r reply <&"$PMI_FD"; }"#;

fn job(options: &str, script: &str) -> Command {
    let mut command = nearwire(&format!("run {options} -- bash -c"));
    command.arg(format!("{PMI}\n{script}"));
    command
}

fn sorted(text: String) -> Vec<String> {
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn nodes_are_runs_of_ranks_joined_on_loopback_unless_the_user_chose() {
    let script = "echo $PMI_RANK/$PMI_SIZE $NEARWIRE_NODE $NEARWIRE_INTERFACE";
    let lines = sorted(output(&mut job("-n 3 --nodes 2", script)));
    assert_eq!(lines, ["0/3 node0 lo", "1/3 node0 lo", "2/3 node1 lo"]);
    let chosen = output(job("-n 1 --nodes 1", script).env("NEARWIRE_INTERFACE", "ib0"));
    assert_eq!(chosen, "0/1 node0 ib0\n");
}

#[test]
fn only_rank_0_reads_the_input() {
    let input = tempfile::NamedTempFile::new().unwrap();
    fs::write(&input, "hello").unwrap();
    let script = "[ $PMI_RANK = 0 ] && pmi barrier_in; echo $PMI_RANK:$(cat)";
    let lines = sorted(output(job("-n 2", script).stdin(File::open(&input).unwrap())));
    assert_eq!(lines, ["0:hello", "1:"]);
}

#[test]
fn ranks_get_cpus_of_their_own_only_if_there_are_enough() {
    let script = "grep Cpus_allowed_list /proc/self/status";
    let distinct = |options: String| {
        let mut sets = sorted(output(&mut job(&options, script)));
        sets.dedup();
        sets.len()
    };
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).count();
    assert_eq!(distinct(format!("-n {cpus}")), cpus);
    assert_eq!(distinct(format!("-n {}", cpus + 1)), 1);
    assert_eq!(distinct(format!("-n {cpus} --pin none")), 1);
}

#[test]
fn a_failed_rank_is_named_and_ends_even_ranks_that_ignore_the_request() {
    let script = "trap '' TERM; pmi barrier_in; [ $PMI_RANK = 1 ] && exit 7; sleep 1000";
    let ended = fails(&mut job("-n 3", script), 7, "rank 1 exited with status 7");
    assert!(!ended.stderr.contains("rank 2"), "{ended:?}");
}

#[test]
fn keep_going_lets_the_survivors_finish() {
    let script = "[ $PMI_RANK = 0 ] && kill -KILL $$; sleep 2; echo done";
    let ended = fails(&mut job("-n 3 --keep-going", script), 137, "rank 0 was killed by SIGKILL");
    assert_eq!(ended.stdout, "done\ndone\n");
}

#[test]
fn a_barrier_fails_once_a_rank_has_ended_or_finalized() {
    for leave in ["exit", "pmi finalize; until [ -e $0 ]; do sleep 0.01; done; exit"] {
        let place = tempfile::tempdir().unwrap();
        let script =
            format!("if [ $PMI_RANK = 1 ]; then {leave}; fi; pmi barrier_in; echo $reply; >$0");
        let reply = output(job("-n 2", &script).arg(place.path().join("done")));
        assert_eq!(reply, "cmd=barrier_out rc=-1 msg=rank_1_has_left_the_job\n");
    }
}

#[test]
fn three_hundred_ranks_exchange_values_within_1024_descriptors() {
    let script = format!(
        "{PMI}; pmi put key=k$PMI_RANK value=$PMI_RANK; pmi barrier_in
         next=$(((PMI_RANK + 1) % PMI_SIZE)); pmi get key=k$next
         [ ${{reply##*=}} = $next ] && echo ok"
    );
    let mut limited = Command::new("prlimit");
    limited.args(["--nofile=1024", NEARWIRE, "run", "-n", "300", "bash", "-c", &script]);
    assert_eq!(output(&mut limited), "ok\n".repeat(300));
}

#[test]
fn bad_requests_are_refused() {
    let script = r#"for request in dance "get key=absent" "put key=k"; do pmi $request; echo $reply
        done; trap '' PIPE; printf %5000s >&$PMI_FD; read -r <&$PMI_FD || exit 9"#;
    let ended = fails(&mut job("-n 1", script), 9, "request of over 2048 bytes");
    assert_eq!(ended.stdout.matches("rc=-1").count(), 3, "{ended:?}");
}

#[test]
fn an_interrupt_reaches_every_rank() {
    let script = "trap 'echo caught; exit' INT; echo ready; while :; do sleep 0.05; done";
    // A test runner in the background of a shell hands down an ignored SIGINT.
    let mut command = Command::new("env");
    command.args(["--default-signal", NEARWIRE, "run", "-n", "2", "bash", "-c", script]);
    let running = Running::start(&mut command);
    running.lines(2);
    kill(running.id(), Signal::SIGINT).unwrap();
    let ended = running.finish();
    assert_eq!((ended.code, &*ended.stdout), (Some(130), "ready\nready\ncaught\ncaught\n"));
}

#[test]
fn no_process_outlives_a_launcher_that_is_killed() {
    for kill_the_supervisor in [false, true] {
        let running =
            Running::start(&mut job("-n 2", "setsid sleep 1000 & echo $PPID $$ $!; wait"));
        let ids = running.lines(2).join(" ");
        let ids: Vec<i32> = ids.split(' ').map(|id| id.parse().unwrap()).collect();
        let victim = if kill_the_supervisor { Pid::from_raw(ids[0]) } else { running.id() };
        kill(victim, Signal::SIGKILL).unwrap();
        assert_ne!(running.finish().code, Some(0));
        // A zombie that init has yet to collect has no executable.
        let alive = |id| Path::new(&format!("/proc/{id}/exe")).exists();
        eventually("the job's processes to end", || (!ids.iter().any(alive)).then_some(()));
    }
}

#[test]
fn children_inherited_from_a_shell_are_not_ended_with_the_job() {
    // The reader goes on only once the launcher, which has the shell's id, has ended.
    let script =
        r#"exec "$0" run -n 1 echo kept > >(while [ -e /proc/$$/exe ]; do sleep 0.01; done; cat)"#;
    assert_eq!(
        Running::start(Command::new("bash").args(["-c", script, NEARWIRE])).lines(1),
        ["kept"]
    );
}

#[test]
fn an_interrupt_that_the_launcher_was_told_to_ignore_ends_nothing() {
    let mut command = Command::new("env");
    command.args(["--ignore-signal=INT", NEARWIRE, "run", "-n", "1"]);
    assert_eq!(output(command.args(["sh", "-c", "kill -INT $PPID; echo on"])), "on\n");
}

#[test]
fn impossible_jobs_are_refused_with_the_reason() {
    fails(&mut nearwire("run -n 2 -- /no/such/program"), 1, "cannot start /no/such/program");
    fails(&mut nearwire("run -n 2 --nodes 3 -- true"), 1, "--nodes 3 needs at least 3 ranks");
    fails(&mut nearwire("run -n 0 -- true"), 2, "0 is not in 1..");
}
