//! Hot discs cool on a square plate: a Jacobi solver whose halo exchange overlaps its arithmetic.
//!
//! ```text
//! cargo build --release --bins --examples
//! target/release/nearwire run -n 4 -- target/release/examples/heat --png plate.png
//! ```
//!
//! Each rank owns a strip of rows. The checksum is the same for any number of ranks.

use std::fs::File;
use std::io::BufWriter;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use indicatif::ProgressBar;
use nearwire::{Endpoint, Rank, Tag};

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

const HALO: Tag = Tag(1);
const PICTURE: Tag = Tag(2);

/// The temperature all round the plate.
const COLD: f64 = 20.0;
const HOT: f64 = 100.0;
/// Each one's centre and radius, as fractions of the side.
const DISCS: [(f64, f64, f64); 3] = [(0.3, 0.3, 0.2), (0.7, 0.55, 0.13), (0.35, 0.8, 0.09)];

fn main() -> Result<()> {
    let options = Options::parse();
    let mut ep = Endpoint::from_env()?;
    let (size, ranks, reports) = (usize::from(options.size), ep.size(), ep.rank() == Rank(0));
    ensure!(ranks as usize <= size, "{ranks} ranks need a --size of at least {ranks}");

    let mut strip = Strip::new(&ep, size);
    let start = Instant::now();
    let bar = if reports { ProgressBar::new(options.steps) } else { ProgressBar::hidden() };
    for _ in bar.wrap_iter(0..options.steps) {
        strip.step(&mut ep)?;
    }
    bar.finish_and_clear();

    let mut checksum = [strip.checksum()];
    ep.allreduce(&ep.world(), &mut checksum, u64::wrapping_add)?;
    let (steps, took) = (options.steps, start.elapsed());
    if let Some(path) = &options.png {
        draw(&mut ep, &strip, path).with_context(|| format!("cannot draw {}", path.display()))?;
    }
    if reports {
        println!("{steps} steps of {size} x {size} cells on {ranks} ranks in {took:.2?}");
        println!("checksum {:016x}", checksum[0]);
    }
    Ok(ep.close()?)
}

/// This rank's rows, inside a frame of one cell that is cold or copied from a neighbour.
struct Strip {
    rows: Range<usize>,
    size: usize,
    above: Option<Rank>,
    below: Option<Rank>,
    cells: Vec<f64>,
    next: Vec<f64>,
}

impl Strip {
    fn new(ep: &Endpoint, size: usize) -> Self {
        let (rank, ranks) = (ep.rank().0, ep.size());
        let first_row = |rank: u32| rank as usize * size / ranks as usize;
        let rows = first_row(rank)..first_row(rank + 1);
        let next = vec![COLD; (rows.len() + 2) * (size + 2)];
        let mut cells = next.clone();
        for (y, row) in rows.clone().zip(cells.chunks_mut(size + 2).skip(1)) {
            for (x, cell) in row[1..=size].iter_mut().enumerate() {
                let (x, y) = (x as f64 / size as f64, y as f64 / size as f64);
                if DISCS.iter().any(|(cx, cy, r)| (x - cx).hypot(y - cy) < *r) {
                    *cell = HOT;
                }
            }
        }
        let (above, below) =
            (rank.checked_sub(1).map(Rank), (rank + 1 < ranks).then_some(Rank(rank + 1)));
        Self { rows, size, above, below, cells, next }
    }

    fn step(&mut self, ep: &mut Endpoint) -> nearwire::Result<()> {
        let (width, height) = (self.size + 2, self.rows.len());
        let (top, rest) = self.cells.split_at_mut(width);
        let (body, bottom) = rest.split_at_mut(height * width);
        let (first, last) = (&body[..width], &body[(height - 1) * width..]);
        ep.scope(|s| {
            for (neighbour, halo, edge) in [(self.above, top, first), (self.below, bottom, last)] {
                if let Some(neighbour) = neighbour {
                    s.recv(neighbour, HALO, halo)?;
                    s.send(neighbour, HALO, edge)?;
                }
            }
            // The inner rows need no halo, so they are done while it travels.
            for row in 2..height {
                relax(&body[(row - 2) * width..], &mut self.next[row * width..][..width]);
            }
            Ok(())
        })?;
        for row in [1, height] {
            relax(&self.cells[(row - 1) * width..], &mut self.next[row * width..][..width]);
        }
        std::mem::swap(&mut self.cells, &mut self.next);
        Ok(())
    }

    /// The cells inside the frame, row by row.
    fn temperatures(&self) -> impl Iterator<Item = f64> {
        let rows = self.cells.chunks(self.size + 2).skip(1).take(self.rows.len());
        rows.flat_map(|row| &row[1..=self.size]).copied()
    }

    /// A sum of whole numbers, so it does not matter how the cells are shared out.
    fn checksum(&self) -> u64 {
        let cells = ((self.rows.start * self.size) as u64..).zip(self.temperatures());
        cells.map(|(at, cell)| cell.to_bits().wrapping_mul(2 * at + 1)).fold(0, u64::wrapping_add)
    }
}

/// Fills `next` from the three rows that `rows` starts with.
fn relax(rows: &[f64], next: &mut [f64]) {
    let width = next.len();
    let (up, row, down) = (&rows[..width], &rows[width..][..width], &rows[2 * width..][..width]);
    for x in 1..width - 1 {
        next[x] = (up[x] + down[x] + row[x - 1] + row[x + 1]) / 4.0;
    }
}

/// Gathers the strips on rank 0, in colours from black through red and yellow to white.
fn draw(ep: &mut Endpoint, strip: &Strip, path: &Path) -> Result<()> {
    let glow = |cell: f64| {
        let heat = 3.0 * (cell - COLD) / (HOT - COLD);
        [heat, heat - 1.0, heat - 2.0].map(|channel| (channel * 255.0) as u8)
    };
    let mut pixels: Vec<u8> = strip.temperatures().flat_map(glow).collect();
    if ep.rank() != Rank(0) {
        return Ok(ep.send(Rank(0), PICTURE, &pixels)?);
    }
    for rank in (1..ep.size()).map(Rank) {
        pixels.extend(ep.recv_vec::<u8>(rank, PICTURE)?.0);
    }
    let side = strip.size as u32;
    let mut encoder = png::Encoder::new(BufWriter::new(File::create(path)?), side, side);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels)?;
    Ok(writer.finish()?)
}
