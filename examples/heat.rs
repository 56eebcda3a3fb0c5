//! Hot discs cool on a square plate: a Jacobi solver whose halo exchange overlaps its arithmetic.
//!
//! ```text
//! cargo build --release --bins --example heat
//! target/release/nearwire run -n 4 -- target/release/examples/heat --png plate.png
//! ```
//!
//! Each rank owns a rectangle of cells. The checksum is the same for any number of ranks.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use indicatif::ProgressBar;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, azip, s};
use nearwire::{Endpoint, Grid, Halo, Rank, Stencil, op};

/// Let hot discs cool on a square plate, and print a checksum of its temperatures
#[derive(Parser)]
struct Options {
    /// Cells along each side
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u16).range(1..))]
    size: u16,
    /// Steps of time
    #[arg(long, default_value_t = 6000)]
    steps: u64,
    /// Draw the plate at the end
    #[arg(long, value_name = "FILE")]
    png: Option<PathBuf>,
}

/// The temperature all round the plate.
const COLD: f64 = 20.0;
const HOT: f64 = 100.0;
/// Each one's centre and radius, as fractions of the side.
const DISCS: [(f64, f64, f64); 3] = [(0.3, 0.3, 0.2), (0.7, 0.55, 0.13), (0.35, 0.8, 0.09)];

fn main() -> Result<()> {
    let options = Options::parse();
    let mut ep = Endpoint::from_env()?;
    let world = ep.world();
    let (size, ranks, reports) = (usize::from(options.size), ep.size(), ep.rank() == Rank(0));
    ensure!(ranks as usize <= size, "{ranks} ranks need a --size of at least {ranks}");

    let grid = Grid::new(&world, [size, size])?;
    let mut halo = Halo::new(&grid, Stencil::Star(1))?;
    let [top, left] = grid.owned().map(|cells| cells.start);
    let mut cells = Array2::from_elem(halo.shape(), COLD);
    let mut next = cells.clone();
    for ((row, column), cell) in halo.owned_mut(&mut cells).indexed_iter_mut() {
        let (x, y) = ((left + column) as f64 / size as f64, (top + row) as f64 / size as f64);
        if DISCS.iter().any(|(cx, cy, r)| (x - cx).hypot(y - cy) < *r) {
            *cell = HOT;
        }
    }

    let start = Instant::now();
    let bar = if reports { ProgressBar::new(options.steps) } else { ProgressBar::hidden() };
    for _ in bar.wrap_iter(0..options.steps) {
        ep.apply_stencil(&mut halo, &mut cells, &mut next, relax)?;
        std::mem::swap(&mut cells, &mut next);
    }
    bar.finish_and_clear();

    // A sum of whole numbers, so it does not matter how the cells are shared out.
    let owned = halo.owned(&cells);
    let placed = || {
        owned
            .indexed_iter()
            .map(|((row, column), &cell)| ((top + row) * size + left + column, cell))
    };
    let terms = placed().map(|(at, cell)| cell.to_bits().wrapping_mul(2 * at as u64 + 1));
    let mut checksum = [terms.fold(0, op::sum)];
    ep.allreduce(&world, &mut checksum, op::sum)?;
    let (steps, took) = (options.steps, start.elapsed());

    if let Some(path) = &options.png {
        // Each rank paints its own cells on a black picture.
        let mut own = vec![[0; 3]; size * size];
        placed().for_each(|(at, cell)| own[at] = glow(cell));
        let mut all = vec![0; if reports { 3 * size * size } else { 0 }];
        ep.reduce(&world, Rank(0), own.as_flattened(), &mut all, op::or)?;
        if reports {
            draw(&all, size as u32, path)
                .with_context(|| format!("cannot draw {}", path.display()))?;
        }
    }
    if reports {
        println!("{steps} steps of {size} x {size} cells on {ranks} ranks in {took:.2?}");
        println!("checksum {:016x}", checksum[0]);
    }
    Ok(ep.close()?)
}

/// Gives each cell the mean of its four neighbours. `cells` has one more on every side.
fn relax(cells: ArrayView2<f64>, next: ArrayViewMut2<f64>) {
    let (rows, columns) = next.dim();
    let shifted = |(row, column)| cells.slice(s![row..row + rows, column..column + columns]);
    let [up, down, left, right] = [(0, 1), (2, 1), (1, 0), (1, 2)].map(shifted);
    azip!((next in next, up in up, down in down, left in left, right in right) {
        *next = (up + down + left + right) / 4.0;
    });
}

/// From black through red and yellow to white.
fn glow(cell: f64) -> [u8; 3] {
    let heat = 3.0 * (cell - COLD) / (HOT - COLD);
    [heat, heat - 1.0, heat - 2.0].map(|channel| (channel * 255.0) as u8)
}

fn draw(pixels: &[u8], side: u32, path: &Path) -> Result<()> {
    let mut encoder = png::Encoder::new(BufWriter::new(File::create(path)?), side, side);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(pixels)?;
    Ok(writer.finish()?)
}
