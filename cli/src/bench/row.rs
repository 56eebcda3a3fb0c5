//! One thing to measure: its name, its size and its unit.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use indicatif::BinaryBytes;

use super::kind::{IRREGULAR, Kind, LATENCY, PATTERNS, STREAM, TRANSFERS, Unit};
use super::pair::Pair;

/// A loop at one size. It parses from its name, such as `latency_8`.
#[derive(Clone, Copy)]
pub struct Row {
    pub(super) kind: &'static Kind,
    /// A message's bytes, or a queue's depth.
    pub(super) size: usize,
}

impl Row {
    fn new(kind: &'static Kind, size: Option<usize>) -> Result<Self, String> {
        let (name, least, most) = (kind.name, kind.allowed.start(), kind.allowed.end());
        let size = size.filter(|size| kind.allowed.contains(size));
        Ok(Self { kind, size: size.ok_or(format!("{name}_N needs N from {least} to {most}"))? })
    }

    /// Those that `nearwire bench` times by default, with `--patterns` and with `--irregular`.
    pub fn all_usual() -> impl Iterator<Item = Self> {
        [TRANSFERS, PATTERNS, IRREGULAR].into_iter().flat_map(Self::usual)
    }

    pub(super) fn usual(kinds: &'static [Kind]) -> Vec<Self> {
        let rows = |kind: &'static Kind| kind.usual.iter().map(move |&size| Self { kind, size });
        kinds.iter().flat_map(rows).collect()
    }

    /// Both sides of each power of two, because that is where protocols change.
    pub(super) fn sweep() -> Vec<Self> {
        const LARGEST: usize = 64 << 20;
        let powers = (0..=LARGEST.ilog2()).map(|exponent| 1 << exponent);
        let sizes: BTreeSet<usize> = powers.flat_map(|power| power - 1..=power + 1).collect();
        let rows = |kind, from| sizes.range(from..=LARGEST).map(move |&size| Self { kind, size });
        rows(LATENCY, 0).chain(rows(STREAM, 1)).collect()
    }

    /// The rows that are set beside bare libfabric.
    pub(super) fn beside_bare() -> Vec<Self> {
        let sizes = [8, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20];
        [LATENCY, STREAM].iter().flat_map(|&kind| sizes.map(|size| Self { kind, size })).collect()
    }

    /// Multiplies a size of 8 or more, and rounds it up to a multiple of 8.
    pub(super) fn scaled(self, scale: f64) -> Result<Self, String> {
        let scaled = (self.size as f64 * scale + 7.0) as usize / 8 * 8;
        Self::new(self.kind, Some(if self.size < 8 { self.size } else { scaled }))
    }

    /// Runs the row's loop, on both ranks, and gives the seconds for each thing that it counts.
    pub fn time(self, pair: &mut Pair, repeats: u64) -> anyhow::Result<f64> {
        (self.kind.time)(pair, self.size, repeats)
    }

    /// The figure, in [`unit`](Self::unit), for this many seconds a message.
    pub(super) fn value(self, seconds: f64) -> f64 {
        match self.kind.unit {
            Unit::Rate => 1e-6 / seconds,
            Unit::Bandwidth => self.size as f64 * 1e-9 / seconds,
            Unit::Time => seconds * 1e9,
        }
    }

    pub(super) fn unit(self) -> &'static str {
        match self.kind.unit {
            Unit::Rate => "M/s",
            Unit::Bandwidth => "GB/s",
            Unit::Time => "ns",
        }
    }

    pub(super) fn meaning(self) -> String {
        let bytes = BinaryBytes(self.size as u64).to_string().replace(".00", "");
        self.kind.meaning.replace("N bytes", &bytes).replace('N', &self.size.to_string())
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}_{}", self.kind.name, self.size))
    }
}

impl FromStr for Row {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, size) = text.rsplit_once('_').unwrap_or((text, ""));
        let kind = Kind::all().find(|kind| kind.name == name);
        let kind = kind.ok_or("a row is latency_N, halo_N or another that --help lists")?;
        Self::new(kind, size.parse().ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_covers_both_sides_of_each_power_of_two() {
        let latency = Row::sweep().into_iter().filter(|row| row.kind.name == "latency");
        let sizes: Vec<_> = latency.map(|row| row.size).collect();
        assert_eq!(sizes[..12], [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17]);
        assert_eq!(sizes[sizes.len() - 3..], [(32 << 20) + 1, (64 << 20) - 1, 64 << 20]);
    }
}
