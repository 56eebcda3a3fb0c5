//! Sorts a file's lines as bytes, like `LC_ALL=C sort`, by a distributed sample sort.
//!
//! ```text
//! cargo build --release --bins --example sort
//! target/release/nearwire run -n 4 -- target/release/examples/sort INPUT OUTPUT
//! ```
//!
//! Each rank sorts a part of the input. Samples of all parts divide the order into one range a
//! rank, every line travels to the rank of its range, and each rank writes its stretch of the output.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use clap::Parser;
use nearwire::{Endpoint, Rank, op};

/// Sort a file's lines as bytes. All ranks must see both files, which may be the same
#[derive(Parser)]
struct Options {
    /// The file to sort
    input: PathBuf,
    /// The file to write
    output: PathBuf,
}

const SAMPLES_A_RANK: usize = 64;

fn main() -> Result<()> {
    let Options { input, output } = Options::parse();
    let mut ep = Endpoint::from_env()?;

    let part =
        read_part(&ep, &input).with_context(|| format!("cannot read {}", input.display()))?;
    let mut own = lines(&part);
    own.sort_unstable();
    let parcels = divide(&mut ep, &own)?;
    drop(part);

    let received = ep.sparse_exchange(&ep.world(), (0..).map(Rank).zip(&parcels))?;
    drop(parcels);
    let mut own: Vec<_> = received.iter().flat_map(|(_, parcel)| lines(parcel)).collect();
    // The stable sort finds the sorted runs, and only merges them.
    own.sort();
    let written = write_part(&mut ep, &output, &own);
    written.with_context(|| format!("cannot write {}", output.display()))?;
    Ok(ep.close()?)
}

/// The lines that start in this rank's share of the file's bytes.
fn read_part(ep: &Endpoint, path: &Path) -> Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    let mut file = BufReader::new(File::open(path)?);
    let mut first_line = |rank: u32| match metadata.len() * u64::from(rank) / u64::from(ep.size()) {
        _ if rank == ep.size() => Ok(u64::MAX),
        0 => Ok(0),
        share => {
            file.seek(SeekFrom::Start(share - 1))?;
            file.skip_until(b'\n')?;
            file.stream_position()
        }
    };
    let (start, end) = (first_line(ep.rank().0)?, first_line(ep.rank().0 + 1)?);
    file.seek(SeekFrom::Start(start))?;
    let mut part = Vec::new();
    file.take(end - start).read_to_end(&mut part)?;
    Ok(part)
}

/// Without their newlines, which must not take part in the order. The last need not have one.
fn lines(text: &[u8]) -> Vec<&[u8]> {
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    lines.map(|line| line.strip_suffix(b"\n").unwrap_or(line)).collect()
}

/// The start of a line. Any bytes divide the order correctly; typical ones divide it evenly.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sample {
    len: u8,
    bytes: [u8; u8::MAX as usize],
}

impl Sample {
    fn of(line: &[u8]) -> Self {
        let mut sample = Self::zeroed();
        let len = line.len().min(sample.bytes.len());
        sample.bytes[..len].copy_from_slice(&line[..len]);
        Self { len: len as u8, ..sample }
    }

    fn text(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// Packs sorted lines into one parcel for each rank.
fn divide(ep: &mut Endpoint, lines: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
    let ranks = ep.size() as usize;
    let sample = |at| lines.get(at * lines.len() / SAMPLES_A_RANK).copied().unwrap_or_default();
    let own: Vec<_> = (0..SAMPLES_A_RANK).map(sample).map(Sample::of).collect();
    let mut samples = ep.allgather(&ep.world(), &own)?;
    samples.sort_unstable_by(|a, b| a.text().cmp(b.text()));

    let first_line = |rank: usize| match samples.get(rank * SAMPLES_A_RANK).map(Sample::text) {
        _ if rank == 0 => 0,
        None => lines.len(),
        // Lines equal to the boundary may go to either side, so even those are shared out.
        Some(boundary) => (rank * lines.len() / ranks).clamp(
            lines.partition_point(|&line| line < boundary),
            lines.partition_point(|&line| line <= boundary),
        ),
    };
    let parcel = |rank| {
        let mut parcel = Vec::new();
        for line in &lines[first_line(rank)..first_line(rank + 1)] {
            parcel.extend_from_slice(line);
            parcel.push(b'\n');
        }
        parcel
    };
    Ok((0..ranks).map(parcel).collect())
}

/// Writes this rank's lines after those of the lower ranks.
fn write_part(ep: &mut Endpoint, path: &Path, lines: &[&[u8]]) -> Result<()> {
    // Every rank has read its input by now, and none writes until the scan has reached it.
    if ep.rank() == Rank(0) {
        File::create(path)?;
    }
    let (len, mut start) = ([lines.iter().map(|line| line.len() as u64 + 1).sum()], [0]);
    ep.exclusive_scan(&ep.world(), &len, &mut start, op::sum)?;
    let mut file = BufWriter::new(File::options().write(true).open(path)?);
    file.seek(SeekFrom::Start(start[0]))?;
    for line in lines {
        file.write_all(line)?;
        file.write_all(b"\n")?;
    }
    Ok(file.flush()?)
}
