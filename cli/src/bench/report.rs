//! Prints the figures as they come, with a progress bar if stderr is a terminal.
#![forbid(unsafe_code)]

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use nearwire::TransportKind;
use serde_json::{Value, json};

use super::Options;
use super::pair::Pair;
use super::row::Row;
use crate::{complain, say};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Table,
    Tsv,
    Json,
}

pub struct Round {
    pub value: f64,
    /// Bare libfabric's value, and the part by which nearwire took longer.
    pub bare: Option<(f64, f64)>,
    /// Before and after, in nanoseconds.
    pub floors: Option<(f64, f64)>,
}

impl Round {
    fn is_steady(&self) -> bool {
        self.floors.is_none_or(|(before, after)| before.max(after) < before.min(after) * 1.25)
    }

    fn floor(&self) -> Option<f64> {
        self.floors.map(|(before, after)| before.midpoint(after))
    }
}

pub struct Report {
    format: Format,
    bar: ProgressBar,
    /// The JSON object, without its rows.
    setting: Value,
    rows: Vec<Value>,
}

impl Report {
    pub fn begin(pair: &mut Pair, format: Format, rows: usize, options: &Options) -> Result<Self> {
        let shared = options.shared;
        if cfg!(debug_assertions) {
            complain("this is a debug build: for real figures, build with --release");
        }
        pair.ep.notices()?.iter().for_each(complain);
        let (peer, transport) = (pair.peer, pair.ep.transport(pair.peer)?);
        let provider = pair.ep.provider()?.filter(|_| transport == Some(TransportKind::Fabric));
        if format == Format::Table {
            let way = provider.as_deref().map(|name| match name {
                "none" => "plain TCP".into(),
                name => format!("the fabric's {name} provider"),
            });
            let way = way.as_deref().unwrap_or("shared memory");
            let handles = if shared { ", on shared handles" } else { "" };
            say(format_args!("Ranks 0 and {peer}, over {way}{handles}\n"))?;
            let bare = if options.bare { "         bare   cost" } else { "" };
            say(format_args!("{:<17} {:>12} {:<4}{bare} {:>9}", "row", "median", "", "floor"))?;
        }
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
        let transport = transport.map(TransportKind::name);
        Ok(Self {
            format,
            bar: ProgressBar::new(rows as u64).with_style(style),
            setting: json!({
                "ranks": [0, peer.0], "transport": transport, "provider": provider, "shared": shared,
            }),
            rows: Vec::new(),
        })
    }

    pub fn starting(&self, row: Row) {
        self.bar.set_message(row.to_string());
    }

    pub fn add(&mut self, row: Row, rounds: &[Round]) -> Result<()> {
        let unit = row.unit();
        let mut steady = rounds.iter().filter(|round| round.is_steady());
        let (middle, trusted) = match median(steady.clone()) {
            Some(round) => (round, true),
            None => (median(rounds.iter()).expect("a row has a round"), false),
        };
        // Each cost compares two timings that ran side by side.
        let bare = median_of(rounds, |(value, _)| value).zip(median_of(rounds, |(_, cost)| cost));
        self.bar.inc(1);
        self.bar.suspend(|| match self.format {
            Format::Tsv => steady.try_for_each(|round| {
                let floor = round.floor().unwrap_or(f64::NAN);
                say(format_args!("{row}\t{:.2}\t{unit}\t{floor:.1}", round.value))?;
                let line = |(value, _)| format!("bare_{row}\t{value:.2}\t{unit}\t{floor:.1}");
                round.bare.map(line).map_or(Ok(()), say)
            }),
            Format::Table => {
                let floor = middle.floor().map_or("-".into(), |floor| format!("{floor:.0} ns"));
                let (value, meaning) = (middle.value, row.meaning());
                let digits = (2 - value.log10().floor() as i32).clamp(0, 4) as usize;
                let doubt = if trusted { "" } else { " (unsteady: is the machine busy?)" };
                let bare = bare.map_or(String::new(), |(value, cost)| {
                    format!(" {value:>12.digits$} {:>+5.0}%", 100.0 * cost)
                });
                say(format_args!("{row:<17} {value:>12.digits$} {unit:<4}{bare} {floor:>9}  {meaning}{doubt}"))
            }
            Format::Json => {
                let rounds = rounds.iter().map(|round| {
                    json!({ "value": round.value, "floor_ns": round.floor(), "steady": round.is_steady() })
                });
                let mut entry = json!({
                    "row": row.to_string(), "kind": row.kind.name, "size": row.size, "unit": unit,
                    "median": middle.value, "floor_ns": middle.floor(), "steady": trusted,
                    "rounds": rounds.collect::<Value>(),
                });
                if let Some((value, cost)) = bare {
                    (entry["bare"], entry["cost"]) = (value.into(), cost.into());
                }
                self.rows.push(entry);
                Ok(())
            }
        })?;
        Ok(())
    }

    pub fn end(mut self) -> Result<()> {
        self.bar.finish_and_clear();
        self.setting["rows"] = self.rows.into();
        match self.format {
            Format::Table => say("\nThe floor is one bare cache line between the same two CPUs.")?,
            Format::Json => say(self.setting)?,
            Format::Tsv => {}
        }
        Ok(())
    }
}

/// The round with the middle value. Its own floor goes with it, since floors differ between rounds.
fn median<'a>(rounds: impl Iterator<Item = &'a Round>) -> Option<&'a Round> {
    let mut rounds: Vec<_> = rounds.collect();
    rounds.sort_by(|a, b| a.value.total_cmp(&b.value));
    rounds.get(rounds.len() / 2).copied()
}

/// The median of one of the rounds' figures for bare libfabric.
fn median_of(rounds: &[Round], figure: fn((f64, f64)) -> f64) -> Option<f64> {
    let mut figures: Vec<_> = rounds.iter().filter_map(|round| round.bare.map(figure)).collect();
    figures.sort_by(f64::total_cmp);
    figures.get(figures.len() / 2).copied()
}
