//! Tells from the settings and the environment who started this process.
#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fmt};

use super::pmi::Pmi;
use super::pmix::Pmix;
use super::{Bootstrap, Exchange, directory};
use crate::{Error, Rank, Result, Settings};

/// What started this process, and so how it meets the other ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// Nothing: the process is a job of one rank.
    None,
    /// The user, with [`Settings::rendezvous`], [`Settings::rank`] and [`Settings::size`].
    #[non_exhaustive]
    Directory {
        /// Where the ranks meet.
        path: PathBuf,
        /// This process's rank.
        rank: Rank,
        /// How many ranks the job has.
        size: u32,
    },
    /// `nearwire run`, MPICH's `mpiexec` or `srun --mpi=pmi2`.
    Pmi,
    /// Open MPI's `mpirun` or `srun --mpi=pmix`.
    Pmix,
}

/// Variables in which launchers count their tasks, and how to make each launcher offer PMI. The
/// first that is set decides: a step of one task may run in an allocation of many.
const TASK_COUNTS: [(&str, &str); 5] = [
    ("FLUX_JOB_SIZE", "add -o pmi=simple or -o pmi=pmix to flux run"),
    ("PMI_SIZE", "use a launcher that sets PMI_FD; for mpiexec, leave out -pmi-port"),
    ("OMPI_COMM_WORLD_SIZE", "pass mpirun's PMIX_* variables on to the program"),
    ("SLURM_STEP_NUM_TASKS", "add --mpi=pmix or --mpi=pmi2 to srun"),
    ("SLURM_NTASKS", "start the program with srun --mpi=pmix or srun --mpi=pmi2"),
];

impl Launcher {
    /// Finds the launcher without contacting it.
    ///
    /// # Errors
    ///
    /// If several tasks were started with no way to meet, or a rendezvous is half described.
    pub fn detect(settings: &Settings) -> Result<Self> {
        let offered = || Self::from_variables(|name| env::var(name).ok());
        match (&settings.rendezvous, settings.rank, settings.size) {
            (Some(path), Some(rank), Some(size)) => {
                Ok(Self::Directory { path: path.clone(), rank: Rank(rank), size })
            }
            // This excuses a missing PMI, but never splits a real job into jobs of one rank.
            (None, None | Some(0), Some(1)) => Ok(offered().unwrap_or(Self::None)),
            (None, None, None) => offered(),
            _ => Err(Error::Setting(
                "set all of NEARWIRE_RENDEZVOUS, NEARWIRE_RANK and NEARWIRE_SIZE, or none".into(),
            )),
        }
    }

    pub(super) fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        // `nearwire run` may itself be a task of a PMIx launcher, so PMI-1 comes first.
        if variable("PMI_FD").is_some() {
            return Ok(Self::Pmi);
        }
        if variable("PMIX_NAMESPACE").is_some() {
            return Ok(Self::Pmix);
        }
        // PALS tells a task its rank, but not how many there are.
        if variable("PALS_RANKID").is_some() {
            return Err(Error::startup(
                "PALS offers the tasks no PMI through which they can meet: add --pmi=pmix to \
                 mpiexec. To run this process alone, set NEARWIRE_SIZE=1",
            ));
        }
        let tasks = TASK_COUNTS.iter().find_map(|(name, cure)| Some((name, variable(name)?, cure)));
        match tasks {
            Some((name, count, cure)) if count != "1" => Err(Error::startup(format!(
                "the job has {count} tasks ({name}) but no PMI through which they can meet: \
                 {cure}. To run this process alone, set NEARWIRE_SIZE=1"
            ))),
            _ if variable("PMI_PORT").is_some() => Err(Error::startup(
                "the launcher offers PMI only on a port: leave out mpiexec's -pmi-port",
            )),
            _ => Ok(Self::None),
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => write!(f, "none"),
            Self::Directory { path, .. } => write!(f, "the directory {}", path.display()),
            Self::Pmi => write!(f, "PMI-1"),
            Self::Pmix => write!(f, "PMIx"),
        }
    }
}

/// Connects to whatever started this process.
pub(crate) fn detect(settings: &Settings) -> Result<Box<dyn Bootstrap>> {
    Ok(match Launcher::detect(settings)? {
        Launcher::None => Box::new(Exchange::over(Rank(0), 1, |mine| Ok(vec![mine.to_vec()]))?),
        Launcher::Directory { path, rank, size } => {
            Box::new(directory::meet(path, rank, size, settings.rendezvous_timeout)?)
        }
        Launcher::Pmi => Box::new(claim().and_then(|()| Pmi::from_env())?),
        Launcher::Pmix => Box::new(claim().and_then(|()| Pmix::connect())?),
    })
}

/// A launcher holds one conversation with each process.
fn claim() -> Result<()> {
    static CLAIMED: AtomicBool = AtomicBool::new(false);
    // Relaxed: the flag guards no memory.
    if CLAIMED.swap(true, Ordering::Relaxed) {
        return Err(Error::startup(
            "this process has already used its launcher's PMI connection, which serves one \
             endpoint: keep the first, or give the second a bootstrap::Exchange",
        ));
    }
    Ok(())
}
