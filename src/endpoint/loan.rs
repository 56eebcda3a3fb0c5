//! Zero-copy messages: the sender fills a [`Loan`] in shared memory, and the receiver reads the
//! same memory as a [`View`].

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::Endpoint;
use super::blocking::{address, select};
use crate::engine::{Held, Target};
use crate::transport::loans::{ALIGNMENT, Block};
use crate::{Error, Peer, Result, Source, Status, Tag, Tags};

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
    pub(super) block: Block,
    items: PhantomData<T>,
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
    pub(super) fn new((held, status): (Held, Status)) -> Self {
        let items = match held {
            Held::Block(block) if align_of::<T>() <= ALIGNMENT => {
                Items::Lent(Loan { block, items: PhantomData })
            }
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

impl Endpoint {
    /// Shared memory for `count` items, to fill and [send](Self::send_loan). If the pool is full,
    /// this waits for a receiver to drop a view.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Tag};
    /// # let mut ep = Endpoint::from_env()?;
    /// let mut loan = ep.loan::<f64>(1 << 20)?;
    /// loan.fill(0.25);
    /// ep.send_loan(Rank(0), Tag(0), loan)?;
    ///
    /// let view = ep.recv_view::<f64>(Rank(0), Tag(0))?;
    /// assert!(view.is_in_place() && view.iter().all(|&x| x == 0.25));
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::PoolExhausted`] if waiting cannot help: the loan is larger than the pool, or this
    /// rank itself holds all that is lent.
    #[inline]
    pub fn loan<T: Pod>(&mut self, count: usize) -> Result<Loan<T>> {
        self.lend(count, true)
    }

    /// As [`loan`](Self::loan), but a full pool is [`Error::PoolExhausted`] at once.
    pub fn try_loan<T: Pod>(&mut self, count: usize) -> Result<Loan<T>> {
        self.lend(count, false)
    }

    /// Sends a loan, which any receive may match.
    ///
    /// A local peer gets the memory itself, at once. A remote peer gets a copy, which does not wait
    /// for its receive while the receiver's budget has room.
    #[inline]
    pub fn send_loan<'a, T: Pod>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        loan: Loan<T>,
    ) -> Result<()> {
        self.handle.send_loan(&address(&self.handle, to, tag)?, loan.block)
    }

    /// Receives a message of any length: in place if it is a local peer's loan, or else as a copy.
    #[inline]
    pub fn recv_view<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<View<T>> {
        let from = select(&self.handle, from, tags)?;
        self.handle.recv_held(&from, Target::view::<T>()).map(View::new)
    }

    #[inline]
    fn lend<T: Pod>(&mut self, count: usize, wait: bool) -> Result<Loan<T>> {
        if align_of::<T>() > ALIGNMENT {
            return Err(Error::invalid(format!("loans are aligned to only {ALIGNMENT} bytes")));
        }
        let block = self.handle.lend(count.saturating_mul(size_of::<T>()), wait)?;
        Ok(Loan { block, items: PhantomData })
    }
}
