//! criterion benchmarks between real processes, through the public API, with verified payloads.
//!
//! `cargo bench --bench messaging [FILTER]`. This process is rank 0, and starts the others. With
//! `-- ratios` it prints the [`ratios`] instead.

mod job;
mod patterns;
mod ratios;

use criterion::{BenchmarkId, Criterion, Throughput};

use job::{Job, Shape};
use patterns::Pattern;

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
    for (transport, shape) in [("shm", SHM), ("fabric", FABRIC)] {
        let mut job = Job::new(shape);
        for bytes in [8, 4096, 1 << 20] {
            measure(&mut criterion, &mut job, (transport, "latency"), Pattern::PingPong, bytes);
        }
        measure(&mut criterion, &mut job, (transport, "rate"), Pattern::Windows, 8);
    }

    let mut job = Job::new(SHM);
    measure(&mut criterion, &mut job, ("shm", "loan"), Pattern::Loans, 64 << 20);
    for depth in [100, 100_000] {
        measure(&mut criterion, &mut job, ("matching", "posted"), Pattern::Posted, depth);
        measure(&mut criterion, &mut job, ("matching", "early"), Pattern::Early, depth);
    }
    drop(job);

    criterion.final_summary();
}

/// The time that criterion shows is for one message.
fn measure(
    criterion: &mut Criterion,
    job: &mut Job,
    name: (&str, &str),
    pattern: Pattern,
    size: usize,
) {
    let mut group = criterion.benchmark_group(name.0);
    group.throughput(Throughput::Elements(1));
    group.bench_function(BenchmarkId::new(name.1, size), |bencher| {
        let job = job.started();
        bencher.iter_custom(|messages| job.run(pattern, size, messages));
    });
}
