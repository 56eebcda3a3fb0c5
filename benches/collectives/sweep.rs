//! Times every collective from 8 B to 16 MiB, on all the ranks of a job. sweep.c does the same under
//! MPI, so change the two together. The arguments choose calls by name.
//!
//! A size is that of the call's longest buffer. Each rank writes a word in every cache line of its
//! input and checks one in every line of its output, and the root moves on at each call.

use std::time::Instant;

use clap::ValueEnum;
use nearwire::{Endpoint, Rank, Result, op};

use Call::*;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Call {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    Gatherv,
    Scatterv,
    Allgatherv,
    Alltoallv,
}

const SIZES: [usize; 6] = [8, 256, 8 << 10, 128 << 10, 2 << 20, 16 << 20];
const ROUNDS: usize = 5;
const ROUND_SECONDS: f64 = 0.004;

fn main() -> Result<()> {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let mut ep = Endpoint::from_env()?;
    let mut buffers = [(); 2].map(|()| vec![1u64; SIZES[5] / 8 + ep.size() as usize]);
    let is_chosen = |call: &&Call| chosen.is_empty() || chosen.contains(&format!("{call:?}"));
    for &call in Call::value_variants().iter().filter(is_chosen) {
        for &bytes in if call == Barrier { &SIZES[..1] } else { &SIZES } {
            let mut repeats = 1;
            // One slow round may be a disturbance.
            while time(&mut ep, call, bytes, repeats, &mut buffers)? < ROUND_SECONDS
                || time(&mut ep, call, bytes, repeats, &mut buffers)? < ROUND_SECONDS
            {
                repeats *= 2;
            }
            let round = |_| time(&mut ep, call, bytes, repeats, &mut buffers);
            let mut rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
            rounds.sort_by(f64::total_cmp);
            if ep.rank() == Rank(0) {
                println!("{call:?}\t{bytes}\t{:.0}", rounds[ROUNDS / 2] * 1e9 / repeats as f64);
            }
        }
    }
    ep.close()
}

/// The seconds that the slowest rank takes for `repeats` calls.
fn time(
    ep: &mut Endpoint,
    call: Call,
    bytes: usize,
    repeats: u64,
    buffers: &mut [Vec<u64>; 2],
) -> Result<f64> {
    let (world, me, size) = (ep.world(), u64::from(ep.rank().0), u64::from(ep.size()));
    let all = size as usize;
    let is_whole = matches!(call, Broadcast | Reduce | Allreduce | Scan | ExclusiveScan);
    let block = if is_whole { bytes / 8 } else { (bytes / 8 / all).max(1) };
    let (counts, [input, output]) = (vec![block; all], buffers);
    ep.barrier(&world)?;
    let start = Instant::now();
    for turn in 0..repeats {
        let (root, is_root) = (Rank((turn % size) as u32), turn % size == me);
        let at_root = |blocks: usize| if is_root { blocks } else { 0 };
        let [sent, got] = match call {
            Barrier => [0, 0],
            Broadcast => [at_root(1), 1],
            Reduce => [1, at_root(1)],
            ReduceScatter => [all, 1],
            Gather | Gatherv => [1, at_root(all)],
            Scatter | Scatterv => [at_root(all), 1],
            Allgather | Allgatherv => [1, all],
            Alltoall | Alltoallv => [all, all],
            _ => [1, 1],
        };
        let (input, output) = (&mut input[..sent * block], &mut output[..got * block]);
        let written = if call == Broadcast { &mut output[..sent * block] } else { &mut *input };
        written
            .chunks_mut(block)
            .for_each(|it| it.iter_mut().step_by(8).for_each(|word| *word = turn + me));
        match call {
            Barrier => ep.barrier(&world),
            Broadcast => ep.broadcast(&world, root, output),
            Reduce => ep.reduce(&world, root, input, output, op::sum),
            Allreduce => ep.allreduce_into(&world, input, output, op::sum),
            ReduceScatter => ep.reduce_scatter(&world, input, output, op::sum),
            Scan => ep.scan(&world, input, output, op::sum),
            ExclusiveScan => ep.exclusive_scan(&world, input, output, op::sum),
            Gather => ep.gather(&world, root, input, output),
            Scatter => ep.scatter(&world, root, input, output),
            Allgather => ep.allgather_into(&world, input, output),
            Alltoall => ep.alltoall(&world, input, output),
            Gatherv => ep.gatherv(&world, root, input, output, &counts),
            Scatterv => ep.scatterv(&world, root, input, &counts, output),
            Allgatherv => ep.allgatherv(&world, input, output, &counts),
            Alltoallv => ep.alltoallv(&world, input, &counts, output, &counts),
        }?;
        let sum = |ranks: u64| ranks * turn + ranks * ranks.saturating_sub(1) / 2;
        for (from, block) in
            (0..).zip(output.chunks(block)).filter(|_| call != ExclusiveScan || me > 0)
        {
            let expected = match call {
                Broadcast | Scatter | Scatterv => turn + u64::from(root.0),
                Reduce | Allreduce | ReduceScatter => sum(size),
                Scan => sum(me + 1),
                ExclusiveScan => sum(me),
                _ => turn + from,
            };
            let wrong = block.iter().step_by(8).fold(0, |wrong, word| wrong | (word ^ expected));
            assert!(wrong == 0, "wrong payload in {call:?}");
        }
    }
    let mut seconds = [start.elapsed().as_secs_f64()];
    ep.allreduce(&world, &mut seconds, op::max).map(|()| seconds[0])
}
