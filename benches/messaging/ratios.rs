//! What one thing costs beside another. The two take turns in short rounds, so that a virtual
//! machine's CPUs, which move, are in the same place for both.

use std::time::Duration;

use crate::SHM;
use crate::job::{Job, Shape};

const ROUNDS: usize = 41;
/// Long enough for the ranks of the last round to fall asleep.
const SETTLE: Duration = Duration::from_millis(10);

pub fn print() {
    let mut jobs =
        [SHM, Shape { local: 128, remote: 0 }, Shape { local: 2, remote: 1 }].map(Job::new);
    // Each has a job, a row, and the repeats that make 100,000 messages.
    let small = |job| (job, "latency_8", 50_000);
    let comparisons = [
        ("a 64 MiB loan, beside 8 bytes", (0, "loan_67108864", 50_000), small(0)),
        ("100,000 posted, beside 100", (0, "posted_100000", 1), (0, "posted_100", 1000)),
        ("100,000 unexpected, beside 100", (0, "early_100000", 1), (0, "early_100", 1000)),
        ("8 bytes with an idle tcp peer, beside none", small(2), small(0)),
        ("8 bytes with 126 idle local peers, beside none", small(1), small(0)),
    ];
    for (name, this, that) in comparisons {
        let mut nanoseconds = |(job, row, repeats): (usize, &str, u64)| {
            let job = jobs[job].started();
            std::thread::sleep(SETTLE);
            1e9 * job.time(row.parse().unwrap(), repeats)
        };
        let mut rounds: Vec<_> =
            (0..ROUNDS).map(|_| (nanoseconds(this), nanoseconds(that))).collect();
        rounds.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
        let (this, that) = rounds[ROUNDS / 2];
        println!("{name}: {:.2} times ({this:.0} ns and {that:.0} ns)", this / that);
    }

    let [_, crowd, mut mixed] = jobs;
    drop(crowd);
    let mut delays: Vec<_> = (0..200).map(|_| mixed.started().interrupt()).collect();
    delays.sort();
    let (median, most) = (delays[100], delays[189]);
    println!("an idle tcp peer's message is seen after {median:.0?}, and 95% within {most:.0?}");
}
