//! Every case under criterion. An iteration is one message, one way.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};

fn rings(criterion: &mut Criterion) {
    for case in ring_benches::cases() {
        let mut group = criterion.benchmark_group(&case.name);
        group.throughput(Throughput::Elements(1)).sample_size(20);
        for (queue, run) in case.runs {
            group.bench_function(queue, |bencher| bencher.iter_custom(run));
        }
    }
}

criterion_group!(benches, rings);
criterion_main!(benches);
