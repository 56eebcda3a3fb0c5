//! Prints the median time of each queue in each case, and its ratio to that of each peer.
//!
//! On a virtual machine the two CPUs may share a cache one second and not the next. So the queues
//! take turns, ratios are taken within a round, and rounds are sorted by a probe of the distance
//! before and after. Arguments select cases, by a whole name or else by part of one, and a number
//! among them sets the rounds.

use std::collections::BTreeMap;

use ring_benches::{Case, cases, probe};

const ROUNDS: usize = 31;
const PEERS: [&str; 3] = ["rtrb", "ArrayQueue", "iceoryx2"];
/// The pairs for which a geometric mean is printed.
const RIVALS: [(&str, &str); 2] = [("Spsc", "rtrb"), ("Mpmc", "ArrayQueue")];
/// A one-way latency between those of cores that share a cache and cores that do not.
const FAR_NS: u128 = 160;

/// Nanoseconds a message, for each queue of a case.
type Round = Vec<f64>;

fn main() {
    let (numbers, names): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| word.parse::<usize>().is_ok());
    let rounds = numbers.first().map_or(ROUNDS, |number| number.parse().unwrap());
    let cases = cases();
    let selects = |name: &String, case: &Case| {
        let is_whole = cases.iter().any(|case| case.name == *name);
        if is_whole { case.name == *name } else { case.name.contains(name) }
    };

    print!("{:18} {:5} {:>6} {:10} {:>7} {:>7}", "case", "cores", "rounds", "queue", "ns", "M/s");
    PEERS.iter().for_each(|peer| print!(" {:>12}", format!("/ {peer}")));
    println!();
    let mut ratios = BTreeMap::<_, Vec<f64>>::new();
    for case in cases.iter().filter(|c| names.is_empty() || names.iter().any(|n| selects(n, c))) {
        let placements = ["near", "far"].into_iter().zip(measure(case, rounds));
        for (cores, rounds) in placements.filter(|(_, rounds)| !rounds.is_empty()) {
            report(case, cores, &rounds);
            for (queue, peer) in RIVALS {
                ratios
                    .entry((queue, peer, cores))
                    .or_default()
                    .extend(ratio(case, &rounds, queue, peer));
            }
        }
    }
    for ((queue, peer, cores), ratios) in ratios.iter().filter(|(_, ratios)| !ratios.is_empty()) {
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        println!(
            "{queue} / {peer}, {cores}: {mean:.2} in the geometric mean of {} cases",
            ratios.len()
        );
    }
}

fn measure(case: &Case, count: usize) -> [Vec<Round>; 2] {
    let messages = case.messages;
    let is_far = || probe().as_nanos() > FAR_NS;
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..count {
        let far = is_far();
        let times = case.runs.iter().map(|(_, run)| run(messages).as_nanos() as f64);
        let round = times.map(|time| time / messages as f64).collect();
        if is_far() == far {
            rounds[usize::from(far)].push(round);
        }
    }
    rounds
}

fn report(case: &Case, cores: &str, rounds: &[Round]) {
    for (i, (queue, _)) in case.runs.iter().enumerate() {
        let (name, ns) = (&case.name, median(rounds.iter().map(|round| round[i])));
        print!("{name:18} {cores:5} {:6} {queue:10} {ns:7.1} {:7.1}", rounds.len(), 1000.0 / ns);
        for peer in PEERS {
            let ratio = ratio(case, rounds, queue, peer).map(|ratio| format!("{ratio:.2}"));
            print!(" {:>12}", ratio.unwrap_or_default());
        }
        println!();
    }
}

/// The time of `queue` over that of `peer`, if the case has both.
fn ratio(case: &Case, rounds: &[Round], queue: &str, peer: &str) -> Option<f64> {
    let index = |wanted| case.runs.iter().position(|(name, _)| *name == wanted);
    let (i, j) = (index(queue)?, index(peer)?);
    Some(median(rounds.iter().map(|round| round[i] / round[j])))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
