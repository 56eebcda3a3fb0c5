//! Collectives whose kind, item size and operation are values.

use super::Paused;
use crate::buffer::Region;
use crate::collective::{self, Extra, ItemType, Kind, Operation, Operator, Turn, with_kinds};
use crate::engine::Handle;
use crate::{Endpoint, Error, Group, Rank, Request, Result, Status};

macro_rules! declare {
    (
        [$($kind:ident $(($operation:ident))?: $extents:expr => $plan:expr, $calls:tt)*]
        $($others:tt)*
    ) => {
        /// Each is the call of [`Endpoint`] with that name. `Broadcast` and `AllreduceInPlace` have
        /// only an output.
        #[derive(Clone, Copy)]
        #[expect(missing_docs, reason = "each is documented on `Endpoint`")]
        pub enum Collective {
            $($kind $(($operation))?,)*
        }

        impl Collective {
            #[inline]
            fn parts(self) -> (Kind, Option<Operation>) {
                match self {
                    $(Self::$kind $((it @ $operation { .. }))? => {
                        (Kind::$kind, None $(.or(Some::<$operation>(it)))?)
                    })*
                }
            }
        }
    };
}

with_kinds!(declare);

/// One rank's arguments to a collective. What it does not need may be empty.
pub struct Call<'a> {
    /// Which collective it is.
    pub kind: Collective,
    /// The root, or else rank 0.
    pub root: Rank,
    /// What this rank gives.
    pub input: *const [u8],
    /// What this rank gets.
    pub output: *mut [u8],
    /// The size of an item in bytes. A reduction uses that of its operation, if that has one.
    pub item: usize,
    /// How many items of the input are for each rank, and how many of the output come from each.
    pub counts: [&'a [usize]; 2],
}

impl<'a> Call<'a> {
    /// # Safety
    /// As for [`Endpoint::collective`].
    #[inline(always)]
    unsafe fn parts(&self, items: ItemType) -> (collective::Call<'a>, Extra<'static>) {
        let (kind, operation) = self.kind.parts();
        let (item, items, operator, extra) = match operation {
            None => (self.item, items, Operator::Unknown, Extra::Nothing),
            Some(Operation { combine: None, .. }) => {
                (self.item, items, Operator::Unknown, no_function())
            }
            Some(Operation { combine: Some(combine), items: own, operator }) => {
                let items = if own == ItemType::UNKNOWN { items } else { own };
                (combine.item(), items, operator, Extra::Operation(combine))
            }
        };
        // SAFETY: the caller's promise.
        let call = unsafe {
            let input = Region::of_mut(self.input.cast_mut());
            collective::Call::new(kind, input, Region::of_mut(self.output), item)
        };
        (call.rooted(self.root).counted(self.counts[0], self.counts[1]).of(items, operator), extra)
    }
}

#[cold]
fn no_function() -> Extra<'static> {
    Extra::Refusal(Box::new(Error::invalid(
        "only `collective_combining` takes `Operation::CALLERS`",
    )))
}

impl Endpoint {
    /// Counts the call whose `turn` it was as made, unless it has been. The members that depend on this
    /// rank in that call get [`Error::Invalid`].
    ///
    /// ```
    /// # let mut ep = nearwire::Endpoint::from_env()?;
    /// # let (world, argument) = (ep.world(), "first");
    /// let turn = nearwire::raw::Turn::next_in(&world);
    /// match argument.parse() {
    ///     Ok(root) => ep.broadcast(&world, nearwire::Rank(root), &mut [0u8])?,
    ///     Err(_) => ep.forfeit(&world, turn)?,
    /// }
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn forfeit(&mut self, group: &Group, turn: Turn) -> Result<()> {
        self.handle.with(|engine| turn.forfeit(engine, group, None))
    }

    /// A `Broadcast`, `Gather`, `Scatter`, `Allgather` or `Alltoall` whose blocks are messages of any
    /// length. This rank gives one for each block of its input, as a list of pieces that are sent from
    /// where they are. It gets a vector for each block of its output. In a broadcast, the root gives
    /// one and gets none.
    ///
    /// ```
    /// # use nearwire::{Rank, raw::Collective};
    /// # let mut ep = nearwire::Endpoint::from_env()?;
    /// let pieces = [&b"head"[..], b" and body"];
    /// let all = ep.collective_of_messages(&ep.world(), Collective::Allgather, Rank(0), &[pieces])?;
    /// assert_eq!(all[0], b"head and body");
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn collective_of_messages<'a>(
        &mut self,
        group: &Group,
        kind: Collective,
        root: Rank,
        messages: &[impl AsRef<[&'a [u8]]>],
    ) -> Result<Vec<Vec<u8>>> {
        collective::exchange_messages(&mut self.handle, group, (kind.parts().0, root), messages)
    }

    /// Makes `call`, and returns once this rank's part in it is over.
    ///
    /// # Safety
    /// The input and output are valid and not null, are whole numbers of items, do not overlap, and
    /// are left alone meanwhile.
    pub unsafe fn collective(&mut self, group: &Group, call: &Call<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.typed_collective(group, call, ItemType::UNKNOWN) }
    }

    /// As [`collective`](Self::collective), and members whose `items` differ get [`Error::Invalid`].
    /// A reduction has the type of its operation, if that is known.
    ///
    /// # Safety
    /// As for [`collective`](Self::collective).
    pub unsafe fn typed_collective(
        &mut self,
        group: &Group,
        call: &Call<'_>,
        items: ItemType,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let (call, extra) = unsafe { call.parts(items) };
        collective::run(&mut self.handle, group, &call, extra)
    }

    /// As [`typed_collective`](Self::typed_collective), for a reduction by [`Operation::CALLERS`].
    ///
    /// `combine` gets some whole items of the left operand and of the right, and gives their results. It
    /// runs on this thread with no lock held, as a [wait hook](Self::set_wait_hook) does. If it fails,
    /// so does the call, and the members that depend on this rank get [`Error::Invalid`].
    ///
    /// # Safety
    /// As for [`collective`](Self::collective).
    pub unsafe fn collective_combining(
        &mut self,
        group: &Group,
        call: &Call<'_>,
        items: ItemType,
        mut combine: impl FnMut(&mut Paused<'_>, [&[u8]; 2]) -> Result<Vec<u8>>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let (call, extra) = unsafe { call.parts(items) };
        let extra = if matches!(extra, Extra::Refusal(_)) { Extra::Nothing } else { extra };
        let mut outside = |handle: &mut Handle, operands: [&[u8]; 2]| {
            combine(&mut Paused { handle, is_over: false }, operands)
        };
        collective::run_combining(&mut self.handle, group, &call, extra, Some(&mut outside))
    }

    /// Starts `call`. If its request is dropped, it goes on.
    ///
    /// # Safety
    /// As for [`collective`](Self::collective), for as long as [`start_raw`](Self::start_raw) says.
    pub unsafe fn start_collective(
        &mut self,
        group: &Group,
        call: &Call<'_>,
    ) -> Result<Request<u8>> {
        // SAFETY: the caller's promise.
        unsafe { self.start_typed_collective(group, call, ItemType::UNKNOWN) }
    }

    /// Starts a [`typed_collective`](Self::typed_collective).
    ///
    /// # Safety
    /// As for [`start_collective`](Self::start_collective).
    pub unsafe fn start_typed_collective(
        &mut self,
        group: &Group,
        call: &Call<'_>,
        items: ItemType,
    ) -> Result<Request<u8>> {
        // SAFETY: the caller's promise. An `Operation` is static, and any thread may use it.
        let id = self.handle.with(|engine| unsafe {
            let (call, extra) = call.parts(items);
            collective::start(engine, group, &call, extra)
        })??;
        Ok(Request::new(&mut self.handle, Ok((id, Status::default())), Vec::new()))
    }
}
