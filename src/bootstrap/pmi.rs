//! A client of PMI-1, which `nearwire run`, MPICH's `mpiexec` and `srun --mpi=pmi2` serve on the
//! socket in `PMI_FD`. One request is outstanding at a time.

use std::io::{self, BufReader};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::{env, process};

use rustix::io::retry_on_intr;
use rustix::net::{SendFlags, send, sockopt};

use super::pmi_wire::{self, Reply};
use super::{Bootstrap, check_entry, check_place};
use crate::{Error, Rank, Result};

pub(super) struct Pmi {
    socket: BufReader<UnixStream>,
    rank: Rank,
    size: u32,
    /// The name of the job's key-value store.
    store: String,
    /// The process that may say goodbye, or none before the launcher has said hello.
    owner: Option<u32>,
}

impl Pmi {
    pub fn from_env() -> Result<Self> {
        let fd = number("PMI_FD")?;
        let socket = duplicate_socket(fd).map_err(|error| {
            Error::startup(format!(
                "PMI_FD={fd} is not the launcher's socket: {error}. Whatever stands between the \
                 launcher and this program must leave that descriptor open"
            ))
        })?;
        Self::connect(socket, Rank(number("PMI_RANK")?), number("PMI_SIZE")?)
    }

    pub fn connect(socket: UnixStream, rank: Rank, size: u32) -> Result<Self> {
        check_place(rank, size)?;
        let socket = BufReader::new(socket);
        let mut pmi = Self { socket, rank, size, store: String::new(), owner: None };
        pmi.greet().map_err(failure("greeting the launcher"))?;
        Ok(pmi)
    }

    fn greet(&mut self) -> Result<(), String> {
        self.call("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        self.owner = Some(process::id());
        self.store = self.call("get_my_kvsname", "my_kvsname")?.field("kvsname")?.into();
        Ok(())
    }

    fn call(&mut self, request: &str, expected: &str) -> Result<Reply, String> {
        let line = format!("cmd={request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            let sent = retry_on_intr(|| send(self.socket.get_ref(), rest, SendFlags::NOSIGNAL));
            rest = &rest[sent.map_err(|error| format!("it cannot be reached: {error}"))?..];
        }
        Reply::read(&mut self.socket, expected)
    }

    fn address(&self, rank: Rank, key: &str, piece: usize) -> String {
        format!("kvsname={} key=nw-{rank}-{key}-{piece}", self.store)
    }

    fn fetch(&mut self, rank: Rank, key: &str) -> Result<Vec<u8>, String> {
        let mut value = Vec::new();
        for piece in 0.. {
            let request = format!("get {}", self.address(rank, key, piece));
            if pmi_wire::join(&mut value, self.call(&request, "get_result")?.field("value")?)? {
                break;
            }
        }
        Ok(value)
    }
}

impl Bootstrap for Pmi {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        check_entry(key, value)?;
        for (piece, text) in pmi_wire::split(value).enumerate() {
            let request = format!("put {} value={text}", self.address(self.rank, key, piece));
            self.call(&request, "put_result").map_err(failure("publishing to the launcher"))?;
        }
        Ok(())
    }

    fn barrier(&mut self) -> Result<()> {
        let reply = self.call("barrier_in", "barrier_out");
        reply.map(drop).map_err(failure("waiting at the launcher for the other ranks"))
    }

    fn get(&mut self, rank: Rank, key: &str) -> Result<Vec<u8>> {
        check_entry(key, &[])?;
        let doing = format!("asking the launcher for rank {rank}'s {key}");
        self.fetch(rank, key).map_err(failure(&doing))
    }
}

impl Drop for Pmi {
    fn drop(&mut self) {
        // A forked child shares the socket, and must not end its parent's conversation.
        if self.owner == Some(process::id()) {
            let _ = self.call("finalize", "finalize_ack");
        }
    }
}

fn failure(doing: &str) -> impl FnOnce(String) -> Error {
    move |reason| Error::startup(format!("{doing}: {reason}"))
}

fn number<T: std::str::FromStr>(variable: &str) -> Result<T> {
    let text = env::var(variable).unwrap_or_default();
    let number = text.parse();
    number.map_err(|_| Error::startup(format!("the launcher's {variable}={text:?} is no number")))
}

/// The inherited descriptor stays open: closed, its number could come to mean another socket,
/// while `PMI_FD` still named it.
fn duplicate_socket(fd: RawFd) -> io::Result<UnixStream> {
    // SAFETY: this touches no memory, and fails cleanly if `fd` is not open.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
    if copy < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: `copy` is open, and nothing else knows of it.
    let copy = unsafe { OwnedFd::from_raw_fd(copy) };
    sockopt::socket_type(&copy)?;
    Ok(copy.into())
}
