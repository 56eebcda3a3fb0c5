//! In a larger job each rank watches only a few others, and still all learn who closed or died.

use std::thread;

use rustix::process::Signal;

use crate::prelude::*;
use crate::victim::{Victim, assert_lost, await_death};

const RANKS: u32 = 48;

/// Neither is watched by rank 0.
const FAR: Rank = Rank(21);
const ALSO_FAR: Rank = Rank(26);

/// How many connections this network namespace has tried to make.
fn calls() -> usize {
    let table = std::fs::read_to_string("/proc/net/snmp").unwrap();
    let [names, values] =
        [0, 1].map(|nth| table.lines().filter(|it| it.starts_with("Tcp:")).nth(nth));
    let mut columns = names.unwrap().split(' ').zip(values.unwrap().split(' '));
    columns.find(|&(name, _)| name == "ActiveOpens").unwrap().1.parse().unwrap()
}

#[test]
fn a_wildcard_hears_of_a_distant_death_past_stopped_ranks_and_not_of_a_close() {
    Job::new(Layout::Fabric).run(RANKS, &[FAR.0], |mut ep| {
        let processes = Victim::all(&mut ep)?;
        match ep.rank() {
            Rank(0) => {
                cue::poll_until(&mut ep, "the victim has left the collective")?;
                processes[ALSO_FAR.index()].await_end();
                let signal_even_ranks =
                    |signal| processes[2..].iter().step_by(2).for_each(|it| it.signal(signal));
                signal_even_ranks(Signal::STOP);
                processes[FAR.index()].kill();
                assert_lost(ep.recv(Source::Any, DATA, &mut 0u8), FAR);
                assert_fails!(ep.recv(ALSO_FAR, DATA, &mut 0u8), Error::PeerClosed { .. });
                signal_even_ranks(Signal::CONT);
                assert_eq!(ep.failures()?.len(), 1);
                Ok(())
            }
            FAR => {
                cue::give("the victim has left the collective");
                await_death(&mut ep)
            }
            ALSO_FAR => Ok(()),
            _ => {
                assert_fails!(hear(&mut ep, Rank(0)), Error::PeerClosed { .. });
                Ok(())
            }
        }
    });
}

#[test]
fn a_rank_that_computes_while_all_others_end_learns_how_each_did() {
    let script = r#"ip link set lo up && exec "$@""#;
    let job = Job::new(Layout::Fabric).under(&[
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        script,
        "sh",
    ]);
    job.run(RANKS, &[FAR.0], |mut ep| {
        if ep.rank() == FAR {
            std::process::exit(1);
        } else if ep.rank() != Rank(0) {
            let me = ep.rank();
            return ep.close().map(|()| cue::give(&format!("rank {me} has closed")));
        }
        others(&ep)
            .filter(|&rank| rank != FAR)
            .for_each(|rank| cue::take(&format!("rank {rank} has closed")));
        thread::sleep(MOMENT);
        // Each rank has 18 witnesses, and two that close at once may call each other.
        assert!(calls() <= 22 * RANKS as usize, "{} calls", calls());
        assert_lost(ep.recv(Source::Any, DATA, &mut 0u8), FAR);
        assert_fails!(ep.recv(ALSO_FAR, DATA, &mut 0u8), Error::PeerClosed { .. });
        assert_fails!(ep.recv(Source::Any, DATA, &mut 0u8), Error::Deadlock(_));
        assert_eq!(ep.failures()?.len(), 1);
        Ok(())
    });
}
