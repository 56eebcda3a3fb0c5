//! How the ranks of a node find each other and come to share one segment.
//!
//! They all try to bind one abstract Unix socket, named after the job, the user and the node's
//! label. Whoever succeeds is the host: it checks each guest's user, version and job key, makes the
//! segment and passes it on. So two ranks are local exactly if this worked, and no file is involved.
#![forbid(unsafe_code)]

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use shm_ring::{Segment, descriptor};

use super::node::Layout;
use crate::transport::{Job, WIRE_VERSION};
use crate::{Rank, Settings};

const MAGIC: [u8; 8] = *b"nearwire";
/// The most ranks on one node.
pub(super) const MAX_MEMBERS: usize = 4096;
/// The largest loan pool that a rank may ask for.
const MAX_POOL: u64 = 1 << 40;
/// How long to wait between a host's `bind` and its `listen`: this many pauses.
const CONNECT_ATTEMPTS: u32 = 10_000;
const CONNECT_PAUSE: Duration = Duration::from_millis(1);

/// What a rank tells the others on its node.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Member {
    magic: [u8; 8],
    version: u32,
    rank: u32,
    key: [u8; 16],
    pub allowance: u64,
    pub pool: u64,
    /// Nonzero if a sleeper's heavy fence reaches this process.
    pub fenced: u32,
    /// As the process sees itself. In another PID namespace it names a stranger, or nobody.
    pub pid: u32,
}

impl Member {
    pub fn new(job: &Job, settings: &Settings) -> Self {
        Self {
            magic: MAGIC,
            version: WIRE_VERSION,
            rank: job.rank.0,
            key: job.key.to_le_bytes(),
            allowance: job.allowance,
            pool: settings.loan_pool as u64,
            fenced: shm_ring::raw::fence::register().into(),
            pid: std::process::id(),
        }
    }

    pub fn rank(&self) -> Rank {
        Rank(self.rank)
    }

    /// Reads one member of `job`, or says why the bytes are none.
    pub fn read(from: &mut impl Read, job: &Job) -> io::Result<Self> {
        let mut member = Self::zeroed();
        from.read_exact(bytemuck::bytes_of_mut(&mut member))?;
        let refusal = if member.magic != MAGIC {
            "it does not speak nearwire".into()
        } else if member.version != WIRE_VERSION {
            format!("it speaks version {}, and this rank version {WIRE_VERSION}", member.version)
        } else if member.key != job.key.to_le_bytes() {
            "it has another job key".into()
        } else if member.rank >= job.size || member.pool > MAX_POOL {
            "its rank or its loan pool is out of range".into()
        } else {
            return Ok(member);
        };
        Err(io::Error::new(io::ErrorKind::InvalidData, refusal))
    }
}

/// Reads the members of a node, in rank order.
pub(crate) fn read_roster(from: &mut impl Read, job: &Job) -> io::Result<Vec<Member>> {
    let mut count = [0; 4];
    from.read_exact(&mut count)?;
    let count = u32::from_le_bytes(count) as usize;
    if count > MAX_MEMBERS {
        return Err(io::Error::other(format!("{count} ranks on a node are over {MAX_MEMBERS}")));
    }
    let roster = (0..count).map(|_| Member::read(from, job)).collect::<io::Result<Vec<_>>>()?;
    let ordered = roster.is_sorted_by(|a, b| a.rank < b.rank);
    let listed = roster.iter().any(|member| member.rank() == job.rank);
    if ordered && listed { Ok(roster) } else { Err(io::Error::other("the roster is malformed")) }
}

/// A rank's part in the meeting. A barrier must come between `begin` and `finish`.
pub(crate) enum Meeting {
    Alone,
    Host(UnixListener),
    Guest(UnixStream),
}

impl Meeting {
    /// Becomes the host, or says hello to it. Neither waits for another rank to run.
    pub fn begin(job: &Job, node: u128, me: &Member) -> io::Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let name = format!("nearwire/{:032x}/{user}/{node:032x}", job.id);
        match UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?) {
            Ok(listener) => listener.set_nonblocking(true).map(|()| Self::Host(listener)),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                let host = connect(&SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
                if !descriptor::same_user(&host)? {
                    return Err(io::Error::other("another user holds this job's socket"));
                }
                Quiet(&host).write_all(bytemuck::bytes_of(me))?;
                Ok(Self::Guest(host))
            }
            Err(error) => Err(error),
        }
    }

    /// The node's members in rank order, and their segment.
    pub fn finish(self, job: &Job, me: Member) -> io::Result<(Vec<Member>, Segment)> {
        let guests = match self {
            Self::Alone => Vec::new(),
            Self::Host(listener) => admit(&listener, job)?,
            Self::Guest(mut host) => {
                let mut refusal = [0];
                host.read_exact(&mut refusal)?;
                if refusal != [0] {
                    let mut reason = String::new();
                    host.take(4096).read_to_string(&mut reason)?;
                    return Err(io::Error::other(reason));
                }
                let roster = read_roster(&mut host, job)?;
                let segment = Segment::from_fd(descriptor::receive(&host)?);
                return Ok((roster, segment.map_err(io::Error::other)?));
            }
        };
        let mut roster: Vec<_> = guests.iter().map(|(member, _)| *member).chain([me]).collect();
        roster.sort_by_key(Member::rank);
        let segment = Layout::of(&roster).create_segment();
        for (_, guest) in &guests {
            // A guest that has died shows at the next barrier.
            let _ = welcome(guest, &roster, &segment);
        }
        Ok((roster, segment.map_err(io::Error::other)?))
    }
}

fn connect(address: &SocketAddrUnix) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    for _ in 0..CONNECT_ATTEMPTS {
        match net::connect(&socket, address) {
            Ok(()) => {
                let stream = UnixStream::from(socket);
                return stream.set_nonblocking(false).map(|()| stream);
            }
            Err(Errno::CONNREFUSED | Errno::INTR) => std::thread::sleep(CONNECT_PAUSE),
            Err(Errno::AGAIN) => {
                return Err(io::Error::other("the node has more ranks than net.core.somaxconn"));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Err(io::ErrorKind::ConnectionRefused.into())
}

/// Every real guest said hello before the barrier, so whoever is silent or wrong is a stranger.
fn admit(listener: &UnixListener, job: &Job) -> io::Result<Vec<(Member, UnixStream)>> {
    let mut guests: Vec<(Member, UnixStream)> = Vec::new();
    loop {
        let mut stream = match listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(guests),
            Err(error) => return Err(error),
        };
        stream.set_nonblocking(true)?;
        if descriptor::same_user(&stream)?
            && let Ok(member) = Member::read(&mut stream, job)
            && member.rank() != job.rank
            && guests.iter().all(|(other, _)| other.rank != member.rank)
        {
            stream.set_nonblocking(false)?;
            guests.push((member, stream));
        }
    }
}

fn welcome(
    guest: &UnixStream,
    roster: &[Member],
    segment: &shm_ring::Result<Segment>,
) -> io::Result<()> {
    match segment {
        Ok(segment) => {
            let count = (roster.len() as u32).to_le_bytes();
            Quiet(guest).write_all(&[&[0], &count[..], bytemuck::cast_slice(roster)].concat())?;
            descriptor::send(guest, segment.as_fd())
        }
        Err(error) => Quiet(guest).write_all(format!("\x01{error}").as_bytes()),
    }
}

/// Writes without SIGPIPE, which a C program has not necessarily ignored.
struct Quiet<'a>(&'a UnixStream);

impl Write for Quiet<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
