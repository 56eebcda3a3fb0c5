//! What a user can choose. Each setting is declared once, here, and is both a builder method and a
//! `NEARWIRE_*` variable.
#![forbid(unsafe_code)]

mod declare;
mod forms;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use self::forms::{
    Bytes, Count, Directory, Form, Level, Optional, Secret, Switch, Text, Time, Transports,
};
use crate::envelope::Context;
use crate::{Error, Result};

declare::declare! {
    /// How an endpoint connects, and how much memory and patience it has.
    ///
    /// The defaults need no tuning. Start from [`Settings::from_env`] to let the user's
    /// `NEARWIRE_*` variables apply, or from [`Settings::default`] to ignore them. A value out of
    /// range is refused when the endpoint is made.
    ///
    /// ```
    /// use nearwire::{Settings, TransportKind};
    ///
    /// let settings = Settings::from_env()?.transports([TransportKind::Shm]).loan_pool(1 << 30);
    /// for setting in settings.list() {
    ///     println!("{} = {} ({})", setting.name, setting.value, setting.source);
    /// }
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub struct Settings {
        /// The transports allowed, in order of preference.
        transports: Vec<TransportKind> = TransportKind::ALL.into(),
        "NEARWIRE_TRANSPORTS" as Transports,
        |kinds: impl IntoIterator<Item = TransportKind>| kinds.into_iter().collect();

        /// A label for this rank's node. Ranks with different labels never share memory.
        node: Option<String> = None,
        "NEARWIRE_NODE" as Optional(Text),
        |label: impl Into<String>| Some(label.into());

        /// Traffic without this key is refused. If unset, each job draws a random one.
        job_key: Option<String> = None,
        "NEARWIRE_JOB_KEY" as Optional(Secret),
        |key: impl Into<String>| Some(key.into());

        /// At close, print to stderr how many messages this rank sent on each transport.
        stats: bool = false,
        "NEARWIRE_STATS" as Switch,
        |on: bool| on;

        /// Print to stderr what the library does, from this level up. A Rust program that has its
        /// own `tracing` subscriber gets the events there.
        log: Option<tracing::Level> = None,
        "NEARWIRE_LOG" as Optional(Level),
        |level: tracing::Level| Some(level);

        /// How much payload an endpoint holds for messages that no receive has asked for yet.
        /// Past it, senders keep the payload.
        unexpected_budget: usize = 64 << 20,
        "NEARWIRE_UNEXPECTED_BUDGET" as Bytes(1 << 40),
        |bytes: usize| bytes;

        /// The longest message that is sent before its receive is posted. With 0, every message
        /// waits for its receive.
        eager_limit: usize = 64 << 10,
        "NEARWIRE_EAGER_LIMIT" as Bytes(1 << 30),
        |bytes: usize| bytes;

        /// The shared memory that a rank can have out on loan. Only pages in use cost memory.
        loan_pool: usize = 256 << 20,
        "NEARWIRE_LOAN_POOL" as Bytes(1 << 40),
        |bytes: usize| bytes;

        /// How long a wait may see no progress before the rank says on stderr what it waits for.
        /// With 0, it never does.
        stall_report: Duration = Duration::from_secs(60),
        "NEARWIRE_STALL_REPORT" as Time(Duration::ZERO),
        |after: Duration| after;

        /// The libfabric provider, or `none` for plain TCP. If unset, the best adapter that all ranks
        /// have, or else plain TCP.
        provider: Option<String> = None,
        "NEARWIRE_PROVIDER" as Optional(Text),
        |name: impl Into<String>| Some(name.into());

        /// The fabric's interface or device, by name (`ib0`) or subnet (`10.1.0.0/16`). If unset,
        /// one that reaches the peers.
        interface: Option<String> = None,
        "NEARWIRE_INTERFACE" as Optional(Text),
        |name_or_subnet: impl Into<String>| Some(name_or_subnet.into());

        /// How long one attempt to reach a peer's host may take. A busy peer never counts as
        /// unreachable.
        connect_timeout: Duration = Duration::from_secs(1),
        "NEARWIRE_CONNECT_TIMEOUT" as Time(Duration::from_millis(1)),
        |timeout: Duration| timeout;

        /// How many more attempts are made on a host that does not answer.
        connect_retries: u32 = 20,
        "NEARWIRE_CONNECT_RETRIES" as Count(0..=1_000_000),
        |retries: u32| retries;

        /// How long a host that once answered may be silent before its ranks count as failed.
        host_timeout: Duration = Duration::from_secs(30),
        "NEARWIRE_HOST_TIMEOUT" as Time(Duration::from_secs(1)),
        |timeout: Duration| timeout;

        /// For a job with no launcher: a directory that all its ranks share, in which they meet.
        rendezvous: Option<PathBuf> = None,
        "NEARWIRE_RENDEZVOUS" as Optional(Directory),
        |directory: impl Into<PathBuf>| Some(directory.into());

        /// For a job with no launcher: this process's rank.
        rank: Option<u32> = None,
        "NEARWIRE_RANK" as Optional(Count(0..=Context::MAX_RANKS - 1)),
        |rank: u32| Some(rank);

        /// For a job with no launcher: how many ranks it has.
        size: Option<u32> = None,
        "NEARWIRE_SIZE" as Optional(Count(1..=Context::MAX_RANKS)),
        |ranks: u32| Some(ranks);

        /// For a job with no launcher: how long a rank waits in the directory for the others.
        rendezvous_timeout: Duration = Duration::from_secs(120),
        "NEARWIRE_RENDEZVOUS_TIMEOUT" as Time(Duration::from_millis(1)),
        |timeout: Duration| timeout;
    }
}

impl Settings {
    /// The defaults, changed by any `NEARWIRE_*` variables. An empty variable counts as unset.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`], with the valid choices, if a variable's name or value is wrong.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(std::env::vars_os())
    }

    pub(crate) fn from_variables(
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self> {
        let mut settings = Self::default();
        for (name, text) in variables {
            let name = name.to_string_lossy();
            if name.starts_with("NEARWIRE_") {
                settings.assign(&name, &text)?;
            }
        }
        Ok(settings)
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.list().into_iter().map(|row| (row.name, row.value))).finish()
    }
}

fn read<F: Form>(variable: &str, form: &F, text: &OsStr) -> Result<F::Value> {
    let value = text.to_str().and_then(|text| form.parse(text)).filter(|value| form.allows(value));
    value.ok_or_else(|| refusal(variable, form, &text.to_string_lossy()))
}

fn refusal(name: &str, form: &impl Form, text: &str) -> Error {
    let (given, choices) = (form.quote(text), form.choices());
    Error::Setting(format!("{name} cannot be {given}: it must be {choices}").into())
}

fn unknown(variable: &str) -> Error {
    let known = Settings::VARIABLES.join(", ");
    Error::Setting(format!("{variable} is not a setting: the settings are {known}").into())
}

/// A way to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TransportKind {
    /// Rings in shared memory, for peers on this node.
    Shm,
    /// libfabric or plain TCP, for peers anywhere.
    Fabric,
}

impl TransportKind {
    /// Every transport, in the default order of preference.
    pub const ALL: [Self; 2] = [Self::Shm, Self::Fabric];

    /// Its name in `NEARWIRE_TRANSPORTS`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Fabric => "fabric",
        }
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One row of [`Settings::list`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The variable. The builder method is the part after `NEARWIRE_`, in lower case.
    pub name: &'static str,
    /// The value, spelt as the variable would take it, or `unset`.
    pub value: String,
    /// Who chose the value.
    pub source: Origin,
    /// The values allowed.
    pub choices: String,
    /// What the setting does.
    pub meaning: &'static str,
}

/// Who chose a setting's value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    /// Nobody.
    #[default]
    Default,
    /// The user, by a `NEARWIRE_*` variable.
    Environment,
    /// The program, by a builder method.
    Program,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Default => "default",
            Self::Environment => "environment",
            Self::Program => "program",
        })
    }
}
