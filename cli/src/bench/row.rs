//! What can be measured: the rows, their names and their units.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use indicatif::BinaryBytes;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Latency,
    Rate,
    Stream,
    Posted,
    Early,
}

impl Kind {
    const ALL: [Self; 5] = [Self::Latency, Self::Rate, Self::Stream, Self::Posted, Self::Early];

    pub fn name(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Rate => "rate",
            Self::Stream => "stream",
            Self::Posted => "posted",
            Self::Early => "early",
        }
    }

    fn sizes(self) -> std::ops::RangeInclusive<usize> {
        match self {
            Self::Latency | Self::Rate | Self::Stream => 0..=1 << 30,
            Self::Posted | Self::Early => 1..=1 << 20,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Row {
    pub kind: Kind,
    /// A message's bytes, or a queue's depth.
    pub size: usize,
}

impl Row {
    pub fn standard() -> Vec<Self> {
        let sizes: [&[usize]; 5] =
            [&[8, 256, 4096, 65536, 1 << 20], &[8], &[65536, 1 << 20], &[4096], &[4096]];
        let rows = Kind::ALL.into_iter().zip(sizes);
        rows.flat_map(|(kind, sizes)| sizes.iter().map(move |&size| Self { kind, size })).collect()
    }

    /// Both sides of each power of two, because that is where protocols change.
    pub fn sweep() -> Vec<Self> {
        const LARGEST: usize = 64 << 20;
        let powers = (0..=LARGEST.ilog2()).map(|exponent| 1 << exponent);
        let sizes: BTreeSet<usize> = powers.flat_map(|power| power - 1..=power + 1).collect();
        let rows = |kind, from| sizes.range(from..=LARGEST).map(move |&size| Self { kind, size });
        rows(Kind::Latency, 0).chain(rows(Kind::Stream, 1)).collect()
    }

    /// The figure, in [`unit`](Self::unit), for this many seconds a message.
    pub fn value(self, seconds: f64) -> f64 {
        match self.kind {
            Kind::Rate => 1e-6 / seconds,
            Kind::Stream => self.size as f64 * 1e-9 / seconds,
            Kind::Latency | Kind::Posted | Kind::Early => seconds * 1e9,
        }
    }

    pub fn unit(self) -> &'static str {
        match self.kind {
            Kind::Rate => "M/s",
            Kind::Stream => "GB/s",
            Kind::Latency | Kind::Posted | Kind::Early => "ns",
        }
    }

    pub fn meaning(self) -> String {
        let bytes = BinaryBytes(self.size as u64).to_string().replace(".00", "");
        match self.kind {
            Kind::Latency => format!("half a round trip of {bytes}"),
            Kind::Rate => format!("messages of {bytes}, one way"),
            Kind::Stream => format!("bandwidth in messages of {bytes}"),
            Kind::Posted => format!("a message, with {} receives posted", self.size),
            Kind::Early => format!("a message, with {} unexpected", self.size),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}_{}", self.kind.name(), self.size))
    }
}

impl FromStr for Row {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, size) = text.split_once('_').unwrap_or((text, ""));
        let kind = Kind::ALL.into_iter().find(|kind| kind.name() == name);
        let kind = kind.ok_or("a row is latency_N, rate_N, stream_N, posted_N or early_N")?;
        let sizes = kind.sizes();
        let size = size.parse().ok().filter(|size| sizes.contains(size));
        let (least, most) = sizes.into_inner();
        Ok(Self { kind, size: size.ok_or(format!("{name}_N needs N from {least} to {most}"))? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_covers_both_sides_of_each_power_of_two() {
        let latency = Row::sweep().into_iter().filter(|row| row.kind == Kind::Latency);
        let sizes: Vec<_> = latency.map(|row| row.size).collect();
        assert_eq!(sizes[..12], [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17]);
        assert_eq!(sizes[sizes.len() - 3..], [(32 << 20) + 1, (64 << 20) - 1, 64 << 20]);
    }
}
