//! criterion benchmarks of the rows of `nearwire bench`, between real processes.
//!
//! `cargo bench --bench messaging [FILTER]`. This process is rank 0, and starts the others. With
//! `-- ratios` it prints the [`ratios`] instead.

mod interruption;
mod job;
mod ratios;

use std::time::Duration;

use criterion::Criterion;
use nearwire_cli::bench::Row;

use job::{Job, Shape};

const SHM: Shape = Shape { local: 2, remote: 0 };
const FABRIC: Shape = Shape { local: 1, remote: 1 };

fn main() {
    if job::serve_if_started_as_a_rank() {
        return;
    }
    if std::env::args().any(|argument| argument == "ratios") {
        return ratios::print();
    }
    let mut criterion = Criterion::default().configure_from_args();
    let others = ["loan_67108864", "posted_100", "posted_100000", "early_100", "early_100000"];
    let others = others.map(|name| name.parse::<Row>().unwrap());
    for (transport, shape, others) in [("shm", SHM, &others[..]), ("fabric", FABRIC, &[])] {
        let (mut job, mut group) = (Job::new(shape), criterion.benchmark_group(transport));
        for row in Row::all_usual().chain(others.iter().copied()) {
            // The time that criterion shows is for one of the things that the row counts.
            group.bench_function(row.to_string(), |bencher| {
                let job = job.started();
                bencher.iter_custom(|repeats| {
                    Duration::from_secs_f64(job.time(row, repeats) * repeats as f64)
                });
            });
        }
    }
    criterion.final_summary();
}
