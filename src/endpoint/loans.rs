//! Sending and receiving without a copy.

use std::time::Duration;

use bytemuck::Pod;

use super::Endpoint;
use super::blocking::{Outgoing, allocate};
use super::wait::Wait;
use crate::buffer::Region;
use crate::engine::Engine;
use crate::loan::Block;
use crate::protocol::{Held, Mode, Target};
use crate::{Error, Loan, Peer, Result, Source, Tag, Tags, View};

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
        self.lend(count, None)
    }

    /// As [`loan`](Self::loan), but a full pool is [`Error::PoolExhausted`] at once.
    pub fn try_loan<T: Pod>(&mut self, count: usize) -> Result<Loan<T>> {
        self.lend(count, Some(Duration::ZERO))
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
        let mut block = loan.into_block();
        let outgoing = self.address(to.into(), tag, block.bytes().len())?;
        let own = self.observe()?.protocol.pools.is_own(&block);
        if let Some(Engine { protocol, wire, .. }) = self.sole().filter(|_| own) {
            let Some(unsent) = protocol.lend_express(wire, outgoing.to, outgoing.label, block)
            else {
                return Ok(());
            };
            block = unsent;
        }
        self.send_block(outgoing, block, own)
    }

    #[inline(never)]
    fn send_block(&mut self, outgoing: Outgoing, block: Block, own: bool) -> Result<()> {
        // SAFETY: the block outlives the operation, whether that owns it or this call does.
        let payload = unsafe { Region::of(block.bytes()) };

        let (held, _kept) =
            if own { (Held::Block(block), None) } else { (Held::Nothing, Some(block)) };
        self.send_and_wait(outgoing, Mode::Buffered, (payload, held))
    }

    /// Receives a message of any length: in place if it is a local peer's loan, or else as a copy.
    #[inline]
    pub fn recv_view<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<View<T>> {
        let (from, tags) = (from.into(), tags.into());
        let selector = from.select(tags, self.size)?;
        match self.sole().and_then(|engine| engine.view_express(&selector, size_of::<T>())) {
            Some(lent) => Ok(View::new(lent)),
            None => self.receive_held::<T>(from, tags, Target::View(allocate::<T>)).map(View::new),
        }
    }

    #[inline]
    fn lend<T: Pod>(&mut self, count: usize, timeout: Option<Duration>) -> Result<Loan<T>> {
        let needed = Loan::<T>::bytes_for(count)?;
        if let Some(block) = self.engine()?.protocol.pools.lend(needed)? {
            return Ok(Loan::new(block));
        }
        self.wait_for_room(needed, timeout).map(Loan::new)
    }

    #[cold]
    fn wait_for_room(&mut self, needed: usize, timeout: Option<Duration>) -> Result<Block> {
        let lent = self.wait_until(
            Wait { silent: true, ..Wait::new("for room in its loan pool", timeout) },
            |engine| engine.protocol.pools.lend(needed).transpose(),
            |engine| !engine.protocol.pools.has_borrowers(),
        );
        match lent {
            Ok(Some(block)) => block,
            Ok(None) | Err(Error::Deadlock(_)) => {
                Err(Error::PoolExhausted { needed, pool: self.observe()?.protocol.pools.size() })
            }
            Err(error) => Err(error),
        }
    }
}
