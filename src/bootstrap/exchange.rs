//! A bootstrap made of nothing but an allgather. Each barrier copies every new value to every
//! rank, so a later `get` needs nobody.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::{fmt, mem};

use super::{Bootstrap, check_entry, check_place};
use crate::{Error, Rank, Result};

/// The most that one rank contributes to one allgather.
pub(crate) const MAX_CONTRIBUTION: usize = 1 << 20;

type Allgather = dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>> + Send;

/// A [`Bootstrap`] for ranks that can already reach each other, by MPI or a scheduler's own store.
///
/// ```
/// use nearwire::Rank;
/// use nearwire::bootstrap::{Bootstrap, Exchange};
///
/// // With one rank, gathering from everybody is easy.
/// let allgather = |mine: &[u8]| std::io::Result::Ok(vec![mine.to_vec()]);
/// let mut exchange = Exchange::new(Rank(0), 1, allgather)?;
/// exchange.put("card", b"hello")?;
/// exchange.barrier()?;
/// assert_eq!(exchange.get(Rank(0), "card")?, b"hello");
/// # Ok::<(), nearwire::Error>(())
/// ```
pub struct Exchange {
    rank: Rank,
    size: u32,
    allgather: Box<Allgather>,
    unsent: Vec<u8>,
    values: HashMap<(Rank, String), Vec<u8>>,
}

impl Exchange {
    /// Makes this process `rank` of `size`.
    ///
    /// `allgather` takes this rank's bytes, waits for the same call on every rank, and returns
    /// all ranks' bytes in order of rank. Their lengths differ. It is called a few times, on all
    /// ranks alike, and only while the endpoint is being made. The bytes include the job key.
    ///
    /// # Errors
    ///
    /// If `rank` is not below `size`.
    pub fn new<E: fmt::Display>(
        rank: Rank,
        size: u32,
        mut allgather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E> + Send + 'static,
    ) -> Result<Self> {
        Self::over(rank, size, move |mine| allgather(mine).map_err(Error::startup))
    }

    pub(super) fn over(
        rank: Rank,
        size: u32,
        allgather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>> + Send + 'static,
    ) -> Result<Self> {
        check_place(rank, size)?;
        let allgather = Box::new(allgather);
        Ok(Self { rank, size, allgather, unsent: Vec::new(), values: HashMap::new() })
    }
}

impl Bootstrap for Exchange {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        check_entry(key, value)?;
        let entry = pack([key.as_bytes(), value]);
        if self.unsent.len() + entry.len() > MAX_CONTRIBUTION {
            return Err(Error::invalid(format!("over {MAX_CONTRIBUTION} bytes put in one round")));
        }
        self.unsent.extend(entry);
        Ok(())
    }

    fn barrier(&mut self) -> Result<()> {
        let mine = mem::take(&mut self.unsent);
        let all = (self.allgather)(&mine)?;
        if all.len() != self.size as usize || all[self.rank.index()] != mine {
            return Err(Error::startup(format!(
                "the allgather gave {} parts: it must give {}, in order of rank and unchanged",
                all.len(),
                self.size
            )));
        }
        for (rank, bytes) in (0..).map(Rank).zip(&all) {
            let garbled = || Error::startup(format!("rank {rank}'s start-up record is garbled"));
            for (key, value) in entries(bytes).ok_or_else(garbled)? {
                self.values.insert((rank, key.into()), value.into());
            }
        }
        Ok(())
    }

    fn get(&mut self, rank: Rank, key: &str) -> Result<Vec<u8>> {
        let value = self.values.get(&(rank, key.into())).cloned();
        value.ok_or_else(|| Error::startup(format!("rank {rank} has published no {key}")))
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exchange(rank {} of {})", self.rank, self.size)
    }
}

/// Joins `parts`, each behind its length.
pub(super) fn pack<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend((part.len() as u32).to_le_bytes());
        bytes.extend(part);
    }
    bytes
}

pub(super) fn unpack(mut bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let mut parts = Vec::new();
    while !bytes.is_empty() {
        let (len, rest) = bytes.split_first_chunk()?;
        let (part, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        parts.push(part);
        bytes = rest;
    }
    Some(parts)
}

/// The keys and values in one rank's contribution, if it is well formed.
pub(super) fn entries(bytes: &[u8]) -> Option<Vec<(&str, &[u8])>> {
    if bytes.len() > MAX_CONTRIBUTION {
        return None;
    }
    let parts = unpack(bytes)?;
    let entries = parts.chunks(2).map(|pair| {
        let &[key, value] = pair else { return None };
        let key = str::from_utf8(key).ok()?;
        check_entry(key, value).ok().map(|()| (key, value))
    });
    entries.collect()
}
