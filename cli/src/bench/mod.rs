//! `nearwire bench`: times two ranks through the public API, checking every payload.
//!
//! Each row is timed in rounds of about 20 ms, with the floor read before and after. A virtual
//! machine's CPUs move, and every figure with them, so a round whose two readings disagree is
//! dropped.

mod floor;
mod pair;
mod payload;
mod report;
mod row;

use std::env;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use nearwire::bootstrap::Launcher;
use nearwire::{Endpoint, Rank, Settings, TransportKind};

use self::floor::Floor;
use self::pair::Pair;
use self::report::{Format, Report, Round};
use self::row::{Kind, Row};
use crate::run::{self, Pin};

/// Measure latency, message rate and bandwidth between two ranks
///
/// By itself it starts two pinned ranks on this machine. Under srun, mpirun or `nearwire run` it
/// measures the ranks it was given, so it can time a real network.
///
/// The floor is the time that a bare cache line takes between the same two ranks, if they share a
/// machine.
#[derive(clap::Args)]
#[command(after_help = "Rows, where N is in bytes unless it says otherwise:
  latency_N  half a round trip; the sender writes the payload and the receiver reads it
  rate_N     messages a second, in windows of 64
  stream_N   bandwidth in windows of 16 (fewer past 16 MiB), each message with its own buffer
  posted_N   time a message, with N receives posted and the messages in reverse order
  early_N    time a message, with N unexpected messages received in reverse order

Examples:
  nearwire bench --transport fabric
  srun --mpi=pmix --nodes 2 --ntasks-per-node 1 nearwire bench --sweep")]
pub struct Options {
    /// Use only this transport
    #[arg(long, value_parser = PossibleValuesParser::new(["shm", "fabric"]).map(transport))]
    transport: Option<TransportKind>,

    /// Time latency and bandwidth at 0 B, and at and beside each power of two up to 64 MiB
    #[arg(long)]
    sweep: bool,

    /// Time only these rows, of any size: latency_100,stream_4096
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

const ROUND: Duration = Duration::from_millis(20);

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut settings = Settings::from_env()?;
    if Launcher::detect(&settings)? == Launcher::None {
        let command = [env::current_exe()?.into()].into_iter().chain(env::args_os().skip(1));
        let command = command.collect();
        let job =
            run::Options { ranks: 2, nodes: None, keep_going: false, pin: Pin::Core, command };
        return run::run(&job);
    }
    if let Some(transport) = options.transport {
        settings = settings.transports([transport]);
    }

    let mut ep = Endpoint::new(settings)?;
    let (world, size) = (ep.world(), ep.size());
    ensure!(size > 1, "the job has one rank: give it two, or run `nearwire bench` by itself");
    let ends = [Rank(0), Rank(options.peer.unwrap_or(size - 1))];
    ensure!(ends[1].0 < size, "--peer {} is out of range: the job has {size} ranks", ends[1]);
    let chosen = ends.contains(&ep.rank());
    let group = ep.split(&world, chosen.into(), 0)?;
    if chosen {
        measure(&mut Pair::new(&mut ep, group), options)?;
    }
    ep.barrier(&world)?;
    ep.close()?;
    Ok(ExitCode::SUCCESS)
}

fn measure(pair: &mut Pair, options: &Options) -> Result<()> {
    let rows = match options {
        Options { sweep: true, .. } => Row::sweep(),
        Options { only, .. } if only.is_empty() => Row::standard(),
        Options { only, .. } => only.clone(),
    };
    let format = match options {
        Options { tsv: true, .. } => Format::Tsv,
        Options { json: true, .. } => Format::Json,
        _ => Format::Table,
    };
    let rounds = options.rounds.unwrap_or(if options.sweep { 3 } else { 7 });

    let mut floor = Floor::share(pair)?;
    let mut report = pair.leads.then(|| Report::begin(pair, format, rows.len())).transpose()?;
    // Connections that open on first use do so here.
    calibrate(pair, Row { kind: Kind::Latency, size: 8 })?;
    for row in rows {
        report.iter().for_each(|report| report.starting(row));
        let repeats = calibrate(pair, row)?;
        let round = |_| {
            let before = floor.as_mut().map(|floor| floor.read(pair)).transpose()?;
            let value = row.value(pair.time(row, repeats)?);
            let after = floor.as_mut().map(|floor| floor.read(pair)).transpose()?;
            Ok(Round { value, floors: before.zip(after) })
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
        pair.time(row, repeats)?;
        if pair.follow_leader(repeats >= 4 && start.elapsed() > ROUND)? {
            return Ok(repeats);
        }
    }
}
