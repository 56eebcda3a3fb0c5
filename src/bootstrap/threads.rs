//! A job whose ranks are threads of one process.
#![forbid(unsafe_code)]

use std::mem;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::{Bootstrap, Exchange};
use crate::{Error, Rank, Result};

/// One bootstrap for each of `size` ranks, in order, each to be moved to a thread of its own.
///
/// If one is dropped, the others' barriers fail instead of waiting for it.
///
/// ```
/// use nearwire::bootstrap::{self, Bootstrap};
///
/// std::thread::scope(|scope| {
///     for mut rank in bootstrap::threads(3) {
///         scope.spawn(move || rank.barrier().unwrap());
///     }
/// });
/// ```
///
/// # Panics
///
/// If `size` is over 100,000, the most ranks that a job may have.
pub fn threads(size: u32) -> Vec<impl Bootstrap + 'static> {
    let round = Round { offers: vec![Vec::new(); size as usize], ..Round::default() };
    let table = Arc::new(Table { round: Mutex::new(round), changed: Condvar::new() });
    let seat = |rank| {
        let seat = Seat { rank, table: Arc::clone(&table) };
        Exchange::over(rank, size, move |mine| seat.allgather(mine)).expect("too many ranks")
    };
    (0..size).map(Rank).map(seat).collect()
}

struct Table {
    round: Mutex<Round>,
    changed: Condvar,
}

#[derive(Default)]
struct Round {
    number: u64,
    arrived: usize,
    offers: Vec<Vec<u8>>,
    /// The last round's offers. The next cannot end until every rank has copied them.
    outcome: Vec<Vec<u8>>,
    left: Option<Rank>,
}

struct Seat {
    rank: Rank,
    table: Arc<Table>,
}

impl Seat {
    fn allgather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut round = self.table.round.lock().unwrap_or_else(PoisonError::into_inner);
        let (number, size) = (round.number, round.offers.len());
        round.offers[self.rank.index()] = mine.to_vec();
        round.arrived += 1;
        if round.arrived == size && round.left.is_none() {
            round.outcome = mem::replace(&mut round.offers, vec![Vec::new(); size]);
            round.arrived = 0;
            round.number += 1;
            self.table.changed.notify_all();
        }
        while round.number == number {
            if let Some(rank) = round.left {
                return Err(Error::startup(format!("rank {rank} has left the job")));
            }
            round = self.table.changed.wait(round).unwrap_or_else(PoisonError::into_inner);
        }
        Ok(round.outcome.clone())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut round = self.table.round.lock().unwrap_or_else(PoisonError::into_inner);
        round.left.get_or_insert(self.rank);
        self.table.changed.notify_all();
    }
}
