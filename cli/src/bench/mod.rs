//! `nearwire bench`: times two ranks through the public API, checking every payload.
//!
//! Each row is timed in short rounds, with the floor read before and after. A virtual
//! machine's CPUs move, and every figure with them, so a round whose two readings disagree is
//! dropped.
//!
//! Another harness can time the same loops: both ranks make a [`Pair`], and [time](Row::time) a [`Row`].

mod bare;
mod floor;
mod irregular;
mod kind;
mod pair;
mod patterns;
mod payload;
mod report;
mod row;
mod transfers;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use nearwire::bootstrap::Launcher;
use nearwire::{Endpoint, Rank, Settings, TransportKind};

use self::bare::Bare;
use self::floor::Floor;
use self::kind::{IRREGULAR, Kind, LATENCY, PATTERNS, TRANSFERS};
pub use self::pair::Pair;
use self::report::{Format, Report, Round};
pub use self::row::Row;
use crate::run::{self, Pin};

/// Measure latency, message rate and bandwidth between two ranks
///
/// By itself it starts two pinned ranks on this machine. Under srun, mpirun or `nearwire run` it
/// measures the ranks it was given, so it can time a real network.
///
/// The floor is the time that a bare cache line takes between the same two ranks, if they share a
/// machine.
#[derive(clap::Args)]
#[command(after_help = after_help())]
pub(crate) struct Options {
    /// Use only this transport
    #[arg(long, value_parser = PossibleValuesParser::new(["shm", "fabric"]).map(transport))]
    transport: Option<TransportKind>,

    /// Time latency and bandwidth at 0 B, and at and beside each power of two up to 64 MiB
    #[arg(long)]
    sweep: bool,

    /// Time what programs do: exchanges, halos, probes, wildcards and collectives
    #[arg(long, group = "set", conflicts_with = "sweep")]
    patterns: bool,

    /// Time traffic in which no two turns are alike: random lengths, cold caches, many posted receives
    #[arg(long, group = "set", conflicts_with = "sweep")]
    irregular: bool,

    /// Multiply the sizes of --patterns or --irregular by X, rounding up to a multiple of 8
    #[arg(long, value_name = "X", requires = "set", value_parser = scale)]
    scale: Option<f64>,

    /// Also time libfabric alone, on the same provider and device, and show what nearwire adds
    #[arg(long, conflicts_with_all = ["set", "transport"])]
    bare: bool,

    /// Share the endpoint first, as a program with several threads does
    #[arg(long)]
    shared: bool,

    /// Time only these rows, of any size: latency_100,halo_700
    #[arg(long, value_name = "ROWS", value_delimiter = ',', conflicts_with = "sweep")]
    only: Vec<Row>,

    /// How many times to time each row [default: 7, or 3 in a sweep]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rounds: Option<u32>,

    /// Under a launcher, the rank that rank 0 talks to [default: the last]
    #[arg(long, value_name = "RANK", value_parser = value_parser!(u32).range(1..))]
    peer: Option<u32>,

    /// Print each round as a line: row, value, unit, and floor in ns
    #[arg(long)]
    tsv: bool,

    /// Print one JSON object
    #[arg(long, conflicts_with = "tsv")]
    json: bool,
}

fn transport(name: String) -> TransportKind {
    if name == TransportKind::Shm.name() { TransportKind::Shm } else { TransportKind::Fabric }
}

fn scale(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&scale| scale > 0.0).ok_or("it must be a number above 0")
}

fn after_help() -> String {
    let line = |kind: &Kind| format!("  {:<14} {}\n", format!("{}_N", kind.name), kind.meaning);
    let [transfers, patterns, irregular] =
        [TRANSFERS, PATTERNS, IRREGULAR].map(|kinds| kinds.iter().map(line).collect::<String>());
    format!(
        "Rows:\n{transfers}\nRows of --patterns:\n{patterns}\nRows of --irregular:\n{irregular}
In every row the sender writes the payload and the receiver checks it, a word in each cache line.

Examples:
  nearwire bench --transport fabric
  nearwire bench --patterns --shared
  srun --mpi=pmix --nodes 2 --ntasks-per-node 1 nearwire bench --sweep
  srun --mpi=pmix --nodes 2 --ntasks-per-node 1 nearwire bench --bare"
    )
}

impl Options {
    fn rows(&self) -> Result<Vec<Row>> {
        let rows = match self {
            Self { only, .. } if !only.is_empty() => only.clone(),
            Self { sweep: true, .. } => Row::sweep(),
            Self { patterns: true, .. } => Row::usual(PATTERNS),
            Self { irregular: true, .. } => Row::usual(IRREGULAR),
            Self { bare: true, .. } => Row::beside_bare(),
            _ => Row::usual(TRANSFERS),
        };
        let has_bare = rows.iter().all(|row| row.kind.bare.is_some());
        ensure!(has_bare || !self.bare, "--bare times only latency_N, rate_N and stream_N");
        // Irregular sizes are always whole words.
        let Some(scale) = self.scale.or(self.irregular.then_some(1.0)) else { return Ok(rows) };
        let refuse = |reason| Error::msg(format!("--scale {scale} is out of range: {reason}"));
        rows.into_iter().map(|row| row.scaled(scale).map_err(refuse)).collect()
    }
}

/// Outside a job, it starts two ranks of `command`, which is its own command line.
pub(crate) fn run(options: &Options, command: Vec<OsString>) -> Result<ExitCode> {
    let rows = options.rows()?;
    let mut settings = Settings::from_env()?;
    if Launcher::detect(&settings)? == Launcher::None {
        let job =
            run::Options { ranks: 2, nodes: None, keep_going: false, pin: Pin::Core, command };
        return run::run(&job);
    }
    if let Some(transport) = options.transport.or(options.bare.then_some(TransportKind::Fabric)) {
        settings = settings.transports([transport]);
    }

    let mut ep = Endpoint::new(settings)?;
    let second_handle = options.shared.then(|| ep.share()).transpose()?;
    let (world, size) = (ep.world(), ep.size());
    ensure!(size > 1, "the job has one rank: give it two, or run `nearwire bench` by itself");
    let ends = [Rank(0), Rank(options.peer.unwrap_or(size - 1))];
    ensure!(ends[1].0 < size, "--peer {} is out of range: the job has {size} ranks", ends[1]);
    let chosen = ends.contains(&ep.rank());
    let group = ep.split(&world, chosen.into(), 0)?;
    if chosen {
        measure(&mut Pair::new(&mut ep, group), rows, options)?;
    }
    ep.barrier(&world)?;
    drop(second_handle);
    ep.close()?;
    Ok(ExitCode::SUCCESS)
}

fn measure(pair: &mut Pair, rows: Vec<Row>, options: &Options) -> Result<()> {
    let format = match options {
        Options { tsv: true, .. } => Format::Tsv,
        Options { json: true, .. } => Format::Json,
        _ => Format::Table,
    };
    let rounds = options.rounds.unwrap_or(if options.sweep { 3 } else { 7 });

    pair.floor = Floor::share(pair)?;
    let mut bare = options.bare.then(|| Bare::open(pair)).transpose()?;
    let report = pair.leads.then(|| Report::begin(pair, format, rows.len(), options));
    let mut report = report.transpose()?;
    // Connections that open on first use do so here.
    calibrate(pair, Row { kind: LATENCY, size: 8 })?;
    for row in rows {
        report.iter().for_each(|report| report.starting(row));
        let repeats = calibrate(pair, row)?;
        let mut time_bare = |pair: &mut Pair| {
            let time = bare.as_mut().zip(row.kind.bare);
            time.map(|(bare, time)| time(bare, pair, row.size, repeats)).transpose()
        };
        time_bare(pair)?;
        let round = |_| {
            let before = pair.read_floor()?;
            let seconds = row.time(pair, repeats)?;
            let bare = time_bare(pair)?.map(|bare| (row.value(bare), seconds / bare - 1.0));
            let after = pair.read_floor()?;
            Ok(Round { value: row.value(seconds), bare, floors: before.zip(after) })
        };
        let rounds = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
        report.iter_mut().try_for_each(|report| report.add(row, &rounds))?;
    }
    report.map_or(Ok(()), Report::end)
}

/// How many repeats fill a round. Finding out also warms the path up.
fn calibrate(pair: &mut Pair, row: Row) -> Result<u64> {
    let mut repeats = 1;
    loop {
        repeats *= 2;
        let start = Instant::now();
        row.time(pair, repeats)?;
        if pair.follow_leader(repeats >= 4 && start.elapsed() > row.kind.round())? {
            return Ok(repeats);
        }
    }
}
