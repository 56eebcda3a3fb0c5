//! Solves a 3-D Poisson problem by conjugate gradients, and checks the answer against the known one.
//!
//! ```text
//! cargo build --release --bins --example cg
//! target/release/nearwire run -n 4 -- target/release/examples/cg
//! ```
//!
//! Each rank owns a box of the grid. The halo travels while the inner cells are computed, and the
//! residual's norm while the solution is updated.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use ndarray::{Array3, ArrayView3, ArrayViewMut3, Axis, aview1};
use nearwire::{Endpoint, Grid, Halo, Rank, Stencil, op};

/// Solve -Δu = f on the unit cube, with u = 0 on its faces
#[derive(Parser)]
struct Options {
    /// Unknowns along each side
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..))]
    size: u16,
    /// How many times to solve it, for timing
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
}

/// By how much the residual must fall.
const TOLERANCE: f64 = 1e-10;

fn main() -> Result<()> {
    let Options { size, repeats } = Options::parse();
    let mut ep = Endpoint::from_env()?;
    let world = ep.world();
    let grid = Grid::new(&world, [usize::from(size); 3])?;
    let mut halo = Halo::new(&grid, Stencil::Star(1))?;

    // Second differences are exact for a product of parabolas, so that solves the discrete problem.
    let (h, first) = (1.0 / (f64::from(size) + 1.0), grid.owned().map(|cells| cells.start));
    let parabolas = |(i, j, k): (usize, usize, usize)| {
        [first[0] + i, first[1] + j, first[2] + k]
            .map(|at| (at + 1) as f64 * h)
            .map(|t| t * (1.0 - t))
    };
    let mut b = Array3::zeros(halo.shape());
    for (cell, b) in halo.owned_mut(&mut b).indexed_iter_mut() {
        let [x, y, z] = parabolas(cell);
        *b = 2.0 * h * h * (y * z + x * z + x * y);
    }

    ep.barrier(&world)?;
    let (start, mut x, mut iterations) = (Instant::now(), Array3::zeros(halo.shape()), 0);
    for _ in 0..repeats {
        iterations += solve(&mut ep, &mut halo, &b, &mut x, 100 * u32::from(size))?;
    }
    let each = start.elapsed().as_secs_f64() * 1e6 / f64::from(iterations);

    let errors = halo.owned(&x);
    let errors =
        errors.indexed_iter().map(|(cell, x)| (x - parabolas(cell).iter().product::<f64>()).abs());
    let mut error = [errors.fold(0.0, op::max)];
    ep.allreduce(&world, &mut error, op::max)?;
    if ep.rank() == Rank(0) {
        let (ranks, iterations) = (grid.ranks(), iterations / repeats);
        println!("{size}^3 unknowns on {ranks:?} ranks: {iterations} iterations of {each:.3} us");
        println!("largest error {:.1e}", error[0]);
    }
    ensure!(error[0] < 1e-9, "the solution is wrong");
    Ok(ep.close()?)
}

/// Solves `A x = b`, and returns how many iterations that took.
///
/// The frames of `r` and `q` stay zero, so sums and updates can run over whole arrays.
fn solve(
    ep: &mut Endpoint,
    halo: &mut Halo<3>,
    b: &Array3<f64>,
    x: &mut Array3<f64>,
    limit: u32,
) -> Result<u32> {
    let world = ep.world();
    let (mut r, mut p, mut q) = (b.clone(), b.clone(), Array3::zeros(b.dim()));
    x.fill(0.0);
    let mut rr = [dot(&r, &r)];
    ep.allreduce(&world, &mut rr, op::sum)?;
    let (goal, mut iterations) = (rr[0] * TOLERANCE * TOLERANCE, 0);
    while rr[0] > goal {
        iterations += 1;
        ensure!(iterations <= limit, "no convergence in {limit} iterations");

        ep.apply_stencil(halo, &mut p, &mut q, laplacian)?;
        let mut pq = [dot(&p, &q)];
        ep.allreduce(&world, &mut pq, op::sum)?;
        let (alpha, previous) = (rr[0] / pq[0], rr[0]);

        r.scaled_add(-alpha, &q);
        rr = [dot(&r, &r)];
        ep.scope(|s| {
            s.allreduce(&world, &mut rr, op::sum)?;
            x.scaled_add(alpha, &p);
            Ok(())
        })?;

        let beta = rr[0] / previous;
        p.zip_mut_with(&r, |p, r| *p = r + beta * *p);
    }
    Ok(iterations)
}

/// This rank's part of a dot product.
fn dot(a: &Array3<f64>, b: &Array3<f64>) -> f64 {
    let [a, b] = [a, b].map(|it| aview1(it.as_slice().expect("the arrays are contiguous")));
    a.dot(&b)
}

/// `q = A p`, by the seven-point stencil. `p` has one more cell on every side.
fn laplacian(p: ArrayView3<f64>, mut q: ArrayViewMut3<f64>) {
    for (i, mut plane) in q.outer_iter_mut().enumerate() {
        for (j, q) in plane.outer_iter_mut().enumerate() {
            let q = q.into_slice().expect("rows are contiguous");
            let row = |i, j| {
                let row = p.index_axis(Axis(0), i).index_axis_move(Axis(0), j);
                &row.to_slice().expect("rows are contiguous")[..q.len() + 2]
            };
            let (here, front, back) = (row(i + 1, j + 1), row(i, j + 1), row(i + 2, j + 1));
            let (above, below) = (row(i + 1, j), row(i + 1, j + 2));
            for k in 1..q.len() + 1 {
                let across = front[k] + back[k] + above[k] + below[k];
                q[k - 1] = 6.0 * here[k] - (across + here[k - 1] + here[k + 1]);
            }
        }
    }
}
