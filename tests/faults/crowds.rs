//! Nodes with many more ranks than CPUs.

use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::prelude::*;

fn on_cpus(count: usize, job: Job) -> Job {
    let allowed = sched_getaffinity(None).unwrap();
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(count);
    job.under(&["taskset", "-c", &cpus.map(|cpu| cpu.to_string()).collect::<Vec<_>>().join(",")])
}

/// Passes a token around, and then has every rank wait for nothing.
fn gives_way_and_idles(ep: &mut Endpoint) -> Result<()> {
    const LAPS: u32 = 20;
    let (me, size) = (ep.rank().0, ep.size());
    let (to, from) = (Rank((me + 1) % size), Rank((me + size - 1) % size));
    ep.barrier(&ep.world())?;
    let before = usage::cpu_time();
    for _ in 0..LAPS {
        match me {
            0 => signal(ep, to).and_then(|()| hear(ep, from))?,
            _ => hear(ep, from).and_then(|()| signal(ep, to))?,
        }
    }
    // A wait that spun would use a time slice of some milliseconds for each of a lap's 64 steps.
    let each_lap = (usage::cpu_time() - before) / LAPS;
    assert!(each_lap < Duration::from_millis(2), "a lap cost this rank {each_lap:?}");

    let mut nothing = ep.start_recv_vec::<u8>(from, DATA);
    ep.wait_timeout(&mut nothing, Duration::from_secs(1))?;
    let (before, started) = (usage::cpu_time(), Instant::now());
    ep.wait_timeout(&mut nothing, Duration::from_secs(3))?;
    let share = (usage::cpu_time() - before).div_duration_f64(started.elapsed());
    println!("idle, rank {me} used {:.3}% of a CPU", share * 100.0);
    assert!(share < 0.01, "{share}");
    Ok(())
}

#[test]
fn waits_give_way_and_idle_ranks_use_under_1_percent_of_a_cpu() {
    on_cpus(2, Job::new(Layout::Shm)).all(64, gives_way_and_idles);
}

#[test]
#[ignore = "loads libfabric 64 times"]
fn waits_give_way_and_idle_ranks_use_under_1_percent_of_a_cpu_with_the_fabric_too() {
    on_cpus(2, Job::new(Layout::Mixed)).all(64, gives_way_and_idles);
}

/// On one CPU, a rank that polled without giving way would keep the token's holder from running
/// for a whole time slice, which is many thousands of polls.
#[test]
fn ranks_that_poll_give_way_to_each_other() {
    on_cpus(1, Job::new(Layout::Shm)).all(6, |ep| {
        let (me, size) = (ep.rank().0, ep.size());
        let (to, from) = (Rank((me + 1) % size), Rank((me + size - 1) % size));
        let mut polls_in_lap = [0; 41];
        for polls in &mut polls_in_lap {
            if me == 0 {
                signal(ep, to)?;
            }
            while ep.try_probe(from, Tags::ANY)?.is_none() {
                *polls += 1;
            }
            hear(ep, from)?;
            if me != 0 {
                signal(ep, to)?;
            }
        }
        polls_in_lap.sort_unstable();
        let median = polls_in_lap[polls_in_lap.len() / 2];
        println!("rank {me} polled {median} times in the median lap");
        assert!(median < 500, "{polls_in_lap:?}");
        Ok(())
    });
}

/// The most shared memory that a node of `ranks` has for each, by docs/guarantees.md.
fn documented_shared_memory(ranks: usize) -> usize {
    let ring = (1 << (4 * MIB / (ranks - 1)).ilog2()).clamp(16 * KIB, MIB);
    (ranks - 1) * (ring + 256) + 16 * KIB
}

/// Every pair talks. Prints how long the start took, and the memory that each rank has then.
fn fits(ranks: u32) {
    let job = Job::new(Layout::Shm).under(&["prlimit", "--nofile=1024"]);
    let ended = job.run_unjoined(ranks, &[], || {
        let (before, descriptors) = (usage::private_memory(), usage::descriptors().count());
        let started = Instant::now();
        let mut ep = Endpoint::from_env()?;
        // Rank 0 is started first, so its wait covers the start of all the others.
        let start = started.elapsed();
        let (me, size) = (ep.rank().index(), ep.size() as usize);
        others(&ep).for_each(|to| post(&mut ep, to, DATA, payload(me, 100)));
        others(&ep).try_for_each(|from| expect(&mut ep, from, DATA, from.index(), 100))?;
        ep.barrier(&ep.world())?;

        let (shared, private) = (usage::shared_memory() / size, usage::private_memory() - before);
        let descriptors = usage::descriptors().count() - descriptors;
        assert!(shared <= documented_shared_memory(size), "{shared} bytes shared");
        assert!(private <= MIB + 2 * KIB * size && descriptors <= 4, "{private}, {descriptors}");
        if me == 0 {
            let (shared, private) = (shared / KIB, private / KIB);
            println!(
                "{size} ranks in {start:.0?}, each: {shared} KiB shared, {private} KiB private"
            );
        }
        Ok(())
    });
    println!("{}", ended.stdout.lines().find(|line| line.contains("each:")).unwrap());
}

#[test]
fn a_node_of_25_ranks_fits_the_documented_memory() {
    fits(25);
}

#[test]
#[ignore = "needs 2 GiB of memory"]
fn nodes_of_250_to_300_ranks_fit_the_documented_memory_and_1024_descriptors() {
    [250, 300].into_iter().for_each(fits);
}
