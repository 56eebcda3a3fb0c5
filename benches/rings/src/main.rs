//! Prints the median time of each queue in each case, and its ratio to that of each peer.
//!
//! On a virtual machine the two CPUs may share a cache one second and not the next. So the queues
//! take turns, ratios are taken within a round, and rounds are sorted by a probe of the distance
//! before and after. An argument selects cases by name.

use ring_benches::{Case, cases, probe};

const ROUNDS: usize = 31;
const PEERS: [&str; 3] = ["rtrb", "ArrayQueue", "iceoryx2"];
/// A one-way latency between those of cores that share a cache and cores that do not.
const FAR_NS: u128 = 160;

/// Nanoseconds a message, for each queue of a case.
type Round = Vec<f64>;

fn main() {
    let wanted = std::env::args().nth(1).unwrap_or_default();
    print!("{:16} {:5} {:>6} {:10} {:>7} {:>7}", "case", "cores", "rounds", "queue", "ns", "M/s");
    PEERS.iter().for_each(|peer| print!(" {:>12}", format!("/ {peer}")));
    println!();
    for case in cases().iter().filter(|case| case.name.contains(&wanted)) {
        let [near, far] = measure(case);
        report(case, "near", &near);
        report(case, "far", &far);
    }
}

fn measure(case: &Case) -> [Vec<Round>; 2] {
    let messages = if case.name.starts_with("latency") { 20_000 } else { 200_000 };
    let is_far = || probe().as_nanos() > FAR_NS;
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        let far = is_far();
        let times = case.runs.iter().map(|(_, run)| run(messages).as_nanos() as f64);
        let round = times.map(|time| time / messages as f64).collect();
        if is_far() == far {
            rounds[usize::from(far)].push(round);
        }
    }
    rounds
}

fn report(Case { name, runs }: &Case, cores: &str, rounds: &[Round]) {
    if rounds.is_empty() {
        return;
    }
    for (i, (queue, _)) in runs.iter().enumerate() {
        let ns = median(rounds.iter().map(|round| round[i]));
        print!("{name:16} {cores:5} {:6} {queue:10} {ns:7.1} {:7.1}", rounds.len(), 1000.0 / ns);
        for j in PEERS.iter().filter_map(|peer| runs.iter().position(|(queue, _)| queue == peer)) {
            print!(" {:12.2}", median(rounds.iter().map(|round| round[i] / round[j])));
        }
        println!();
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
