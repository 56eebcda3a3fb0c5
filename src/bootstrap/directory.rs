//! An allgather through a shared directory, for jobs with no launcher.
//!
//! Each rank has one mailbox to rank 0 and one from it. A letter appears whole, by a rename, and
//! its reader removes it, so the directory is empty after every round. A killed job may leave
//! letters behind. They mislead nobody, because a letter counts only if it repeats a random number
//! that its reader drew: a rank's own in the welcome, and rank 0's from then on.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};

use super::Exchange;
use super::exchange::{MAX_CONTRIBUTION, pack, unpack};
use crate::{Error, Rank, Result};

pub(super) fn meet(path: PathBuf, rank: Rank, size: u32, timeout: Duration) -> Result<Exchange> {
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty()).map_err(Error::system)?;
    let mut post = Post { path, rank, size, timeout, own: u128::from_le_bytes(random), job: None };
    Exchange::over(rank, size, move |mine| {
        let all = if rank == Rank(0) { post.lead(mine) } else { post.follow(mine) };
        all.map_err(|error| {
            post.withdraw();
            Error::startup(format!("meeting in {}: {error}", post.path.display()))
        })
    })
}

pub(super) struct Letter {
    /// The writer's random number.
    from: u128,
    /// The reader's, or zero in a greeting.
    to: u128,
    body: Vec<u8>,
}

impl Letter {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (from, rest) = bytes.split_first_chunk()?;
        let (to, body) = rest.split_first_chunk()?;
        let (from, to) = (u128::from_le_bytes(*from), u128::from_le_bytes(*to));
        Some(Self { from, to, body: body.to_vec() })
    }
}

struct Post {
    path: PathBuf,
    rank: Rank,
    size: u32,
    timeout: Duration,
    own: u128,
    /// Rank 0's random number, once it has welcomed this rank.
    job: Option<u128>,
}

impl Post {
    fn lead(&self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut all = vec![Vec::new(); self.size as usize];
        all[0] = mine.to_vec();
        let mut missing: BTreeSet<_> = (1..self.size).map(Rank).collect();
        let complete = self.poll(|| {
            for rank in missing.clone() {
                match self.take(self.mailbox_from(rank))? {
                    Some(letter) if letter.to == self.own => {
                        all[rank.index()] = letter.body;
                        missing.remove(&rank);
                    }
                    Some(greeting) if greeting.to == 0 => {
                        let welcome = self.size.to_le_bytes();
                        self.send(greeting.from, &welcome, [self.mailbox_to(rank)])?;
                    }
                    _ => {}
                }
            }
            Ok(missing.is_empty().then_some(()))
        })?;
        complete.ok_or_else(|| self.overdue(missing))?;
        let everybody = (1..self.size).map(|rank| self.mailbox_to(Rank(rank)));
        self.send(self.own, &pack(all.iter().map(Vec::as_slice)), everybody)?;
        Ok(all)
    }

    fn follow(&mut self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let job = match self.job {
            Some(job) => job,
            None => self.greet()?,
        };
        self.job = Some(job);
        let answer = self.ask(job, mine, job)?;
        let all = unpack(&answer.body).ok_or(io::Error::other("rank 0's answer is garbled"))?;
        Ok(all.into_iter().map(Vec::from).collect())
    }

    fn greet(&self) -> io::Result<u128> {
        let welcome = self.ask(0, &[], self.own)?;
        if welcome.body != self.size.to_le_bytes() {
            return Err(io::Error::other(format!("rank 0's NEARWIRE_SIZE is not {}", self.size)));
        }
        Ok(welcome.from)
    }

    /// Writes to rank 0, and waits for a letter addressed to `answer_to`.
    fn ask(&self, to: u128, body: &[u8], answer_to: u128) -> io::Result<Letter> {
        self.send(to, body, [self.mailbox_from(self.rank)])?;
        let inbox = || self.take(self.mailbox_to(self.rank));
        let answer = self.poll(|| Ok(inbox()?.filter(|letter| letter.to == answer_to)))?;
        answer.ok_or_else(|| self.overdue([Rank(0)].into()))
    }

    fn poll<T>(&self, mut look: impl FnMut() -> io::Result<Option<T>>) -> io::Result<Option<T>> {
        let start = Instant::now();
        loop {
            // Opening the directory makes NFS forget which names it found missing.
            File::open(&self.path)?;
            let found = look()?;
            if found.is_some() || start.elapsed() > self.timeout {
                return Ok(found);
            }
            let pause = start.elapsed() / 8;
            thread::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(100)));
        }
    }

    fn overdue(&self, ranks: BTreeSet<Rank>) -> io::Error {
        let first: Vec<_> = ranks.iter().take(8).map(Rank::to_string).collect();
        let (first, more) = (first.join(", "), if ranks.len() > 8 { " and more" } else { "" });
        io::Error::other(format!(
            "no word from rank {first}{more} in {:?}: start all {} ranks with this directory, or \
             raise NEARWIRE_RENDEZVOUS_TIMEOUT",
            self.timeout, self.size
        ))
    }

    /// Puts one letter, which only this user can read, into each of `mailboxes`.
    fn send(
        &self,
        to: u128,
        body: &[u8],
        mailboxes: impl IntoIterator<Item = PathBuf>,
    ) -> io::Result<()> {
        let (draft, copy) = (self.scratch("draft"), self.scratch("copy"));
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(&[&self.own.to_le_bytes(), &to.to_le_bytes(), body].concat())?;
        // Closing is what sends the bytes to an NFS server.
        drop(file);
        for mailbox in mailboxes {
            fs::hard_link(&draft, &copy)?;
            fs::rename(&copy, mailbox)?;
        }
        fs::remove_file(draft)
    }

    /// Moves the letter aside before reading it, so that a newer one is never removed unread.
    fn take(&self, mailbox: PathBuf) -> io::Result<Option<Letter>> {
        let taken = self.scratch("taken");
        match fs::rename(mailbox, &taken) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            moved => moved?,
        }
        let limit = (u64::from(self.size) + 1) * (MAX_CONTRIBUTION as u64 + 4);
        let mut bytes = Vec::new();
        File::open(&taken)?.take(limit).read_to_end(&mut bytes)?;
        fs::remove_file(taken)?;
        Ok(Letter::parse(&bytes))
    }

    /// Removes what this rank wrote and nobody will now read.
    fn withdraw(&self) {
        let sent = match self.rank {
            Rank(0) => (1..self.size).map(|rank| self.mailbox_to(Rank(rank))).collect(),
            rank => vec![self.mailbox_from(rank)],
        };
        for path in sent.into_iter().chain(["draft", "copy", "taken"].map(|to| self.scratch(to))) {
            let _ = fs::remove_file(path);
        }
    }

    fn mailbox_from(&self, rank: Rank) -> PathBuf {
        self.path.join(format!("nearwire-from-{rank}"))
    }

    fn mailbox_to(&self, rank: Rank) -> PathBuf {
        self.path.join(format!("nearwire-to-{rank}"))
    }

    fn scratch(&self, purpose: &str) -> PathBuf {
        // Only half of the number: anybody may be able to list the directory.
        self.path.join(format!("nearwire-{purpose}-{:x}", self.own as u64))
    }
}
