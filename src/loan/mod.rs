//! Zero-copy messages: the sender fills a [`Loan`] in shared memory, and the receiver reads the
//! same memory as a [`View`].

mod block;
mod pages;
mod pool;
mod returns;
mod space;
#[cfg(test)]
mod tests;
mod window;

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU64;

use bytemuck::Pod;

pub(crate) use block::Block;
pub(crate) use pool::{Pools, footprint, spread};

use crate::protocol::Held;
use crate::{Error, Result, Status};

/// Shared memory to fill in place and pass to [`send_loan`](crate::Endpoint::send_loan).
///
/// It starts with whatever an earlier loan left there. Dropping it unsent returns it to the pool.
/// It may outlive its endpoint. In a forked child, touching it panics.
///
/// ```compile_fail,E0382
/// # use nearwire::{Endpoint, Rank, Tag};
/// # let mut ep = Endpoint::from_env().unwrap();
/// let mut loan = ep.loan::<u8>(8).unwrap();
/// ep.send_loan(Rank(0), Tag(0), loan);
/// loan[0] = 1; // the receiver has it now
/// ```
pub struct Loan<T> {
    block: Block,
    items: PhantomData<T>,
}

impl<T: Pod> Loan<T> {
    /// The bytes that `count` items take.
    pub(crate) fn bytes_for(count: usize) -> Result<usize> {
        if align_of::<T>() > block::HEADER {
            return Err(Error::invalid(format!(
                "loans are aligned to only {} bytes",
                block::HEADER
            )));
        }
        Ok(count.saturating_mul(size_of::<T>()))
    }

    pub(crate) fn new(block: Block) -> Self {
        Self { block, items: PhantomData }
    }

    pub(crate) fn into_block(self) -> Block {
        self.block
    }
}

impl<T: Pod> Deref for Loan<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.block.bytes())
    }
}

impl<T: Pod> DerefMut for Loan<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.block.bytes_mut())
    }
}

impl<T: Pod> fmt::Debug for Loan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("len", &self.len()).finish()
    }
}

/// A received message, read in place if it was a local peer's [`Loan`], and otherwise a copy.
///
/// The sender gets the memory back when the view is dropped. It may outlive its endpoint, and its
/// sender. In a forked child, touching one that is read in place panics.
///
/// ```compile_fail,E0594
/// # use nearwire::{Endpoint, Rank, Tag};
/// # let mut ep = Endpoint::from_env().unwrap();
/// let mut view = ep.recv_view::<u8>(Rank(0), Tag(0)).unwrap();
/// view[0] = 1; // a view is read-only
/// ```
pub struct View<T> {
    items: Items<T>,
    status: Status,
}

enum Items<T> {
    Lent(Loan<T>),
    Copied(Vec<T>),
}

impl<T: Pod> View<T> {
    #[inline(always)]
    pub(crate) fn new((held, status): (Held, Status)) -> Self {
        let items = match held {
            Held::Block(block) if align_of::<T>() <= block::HEADER => Items::Lent(Loan::new(block)),
            other => Items::Copied(other.into_vec()),
        };
        Self { items, status }
    }

    /// The message's source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Whether this is the very memory that the sender filled.
    pub fn is_in_place(&self) -> bool {
        matches!(self.items, Items::Lent(_))
    }
}

impl<T: Pod> Deref for View<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match &self.items {
            Items::Lent(loan) => loan,
            Items::Copied(items) => items,
        }
    }
}

impl<T: Pod> fmt::Debug for View<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut view = f.debug_struct("View");
        view.field("status", &self.status).field("in_place", &self.is_in_place()).finish()
    }
}
