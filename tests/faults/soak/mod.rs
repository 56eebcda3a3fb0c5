//! Eight ranks on two nodes exchange numbered messages of all lengths and kinds, while they are
//! stopped, resumed and killed at random. Between survivors, nothing may be lost, repeated,
//! reordered or changed, and nothing may hang. Some requests are dropped, some batches are floods,
//! and two ranks exit straight after their last sends.
//!
//! By default the runs are brief. `scripts/soak` makes them long, through these variables:
//! `NW_TEST_SEED`, `NW_TEST_KILLS` and `NW_TEST_MESSAGES`.

mod traffic;

use std::thread::sleep;

use fastrand::Rng;
use rustix::process::Signal;

use crate::harness::job::has_passed;
use crate::prelude::*;
use crate::victim::Victim;
use traffic::Traffic;

const RANKS: u32 = 8;
const SEED: &str = "NW_TEST_SEED";

fn number(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

#[test]
fn survivors_lose_nothing_while_ranks_are_stopped_and_killed() {
    let (mut seed, mut kills) = (number(SEED, 1), 0);
    while kills < number("NW_TEST_KILLS", 10) {
        println!("seed {seed}");
        kills += job_with_kills(seed);
        seed += 1;
    }
    println!("{kills} kills");
}

/// Returns how many ranks it killed.
fn job_with_kills(seed: u64) -> u64 {
    let job = Job::new(Layout::Mixed).keep_going().set(SEED, seed.to_string());
    // A flood overruns the smaller budget, and then ranks that flood each other make it give way.
    let job = if seed % 2 == 1 { job.set("NEARWIRE_UNEXPECTED_BUDGET", "1MiB") } else { job };
    let running = job.start(RANKS, || {
        let ep = Endpoint::from_env()?;
        Victim::report(ep.rank());
        let mut traffic = Traffic::new(ep, seed);
        while !cue::is_given("stop") {
            traffic.round()?;
        }
        traffic.finish()
    });

    let (ranks, mut random) = (Victim::all_of(&running, RANKS), Rng::with_seed(seed));
    let pause = |random: &mut Rng| sleep(Duration::from_micros(1 << random.u32(..19)));
    let mut alive: Vec<_> = (0..RANKS).collect();
    random.shuffle(&mut alive);
    let mut killed = Vec::new();
    sleep(MOMENT);
    for left in (0..random.u32(3..=6)).rev() {
        for _ in 0..random.u32(..4) {
            let stopped = &ranks[random.usize(..ranks.len())];
            stopped.signal(Signal::STOP);
            pause(&mut random);
            stopped.signal(Signal::CONT);
            pause(&mut random);
        }
        // The survivors may have all noticed the last death, or none, or be closing.
        if random.bool() {
            sleep(Duration::from_millis(800));
        }
        if left == 0 && random.bool() {
            job.give("stop");
            pause(&mut random);
        }
        killed.extend(alive.pop().inspect(|&rank| ranks[rank as usize].kill()));
    }
    sleep(Duration::from_millis(random.u64(..1000)));
    job.give("stop");

    let ended = running.finish();
    let blamed = |rank: &u32| ended.stdout.contains(&format!("lost rank {rank}\n"));
    let sound = alive.iter().all(|rank| has_passed(&ended, *rank) && !blamed(rank));
    assert!(sound && !ended.stderr.contains("panicked"), "killed {killed:?}\n{}", ended.stderr);
    ended.stderr.matches("was killed by SIGKILL").count() as u64
}

#[test]
fn memory_and_descriptors_stay_flat_over_a_long_job() {
    let quota = number("NW_TEST_MESSAGES", 400_000).div_ceil(RANKS.into());
    let ended = Job::new(Layout::Mixed).run(RANKS, &[], |ep| {
        let mut traffic = Traffic::new(ep, number(SEED, 1));
        let mut usage_after = |messages| {
            while traffic.sent() < messages && !traffic.is_ending() {
                traffic.round()?;
            }
            let memory = [usage::private_memory(), usage::shared_memory()];
            Ok::<_, Error>((memory.map(|bytes| bytes / KIB), usage::descriptors().count()))
        };
        let (warm, worn) = (usage_after(quota / 4)?, usage_after(quota)?);
        println!(
            "([private KiB, node's KiB], descriptors): {warm:?} at a quarter, {worn:?} at last"
        );
        // A rank's peak depends on which large messages happen to be in flight together.
        assert!(warm.0.iter().zip(worn.0).all(|(warm, worn)| worn < warm + 16 * KIB));
        // Connections to the four remote peers open on first use, and each takes up to six.
        assert!(worn.1 <= warm.1 + 4 * 6);
        traffic.finish()
    });
    assert!(!ended.stdout.contains("lost rank"));
    ended.stdout.lines().filter(|line| line.contains(':')).for_each(|line| println!("{line}"));
}
