//! A doorbell in a mapping.

use super::region::Region;
use crate::Mapping;
use crate::protocol::LINE;
use crate::protocol::doorbell::{self, HEAD, body_size};

/// A bit for each of many writers, and a mark that their one reader, the owner, is asleep.
#[derive(Clone, Debug)]
pub struct Doorbell(doorbell::Doorbell<Region<HEAD>>);

impl Doorbell {
    /// The bytes that a doorbell takes: a multiple of 128.
    pub const fn footprint(writers: usize) -> usize {
        (HEAD + body_size(writers)).next_multiple_of(LINE)
    }

    /// A view of the doorbell at `offset`. Panics if that is unaligned or overruns the mapping.
    ///
    /// # Safety
    /// Those [`footprint`](Self::footprint) bytes are used only as a doorbell of `writers`.
    pub unsafe fn new(mapping: &Mapping, offset: usize, writers: usize) -> Self {
        Self(doorbell::Doorbell::new(Region::new(mapping, offset, body_size(writers)), writers))
    }

    /// Sets the writer's bit. True if the caller must wake the owner: one caller for each sleep.
    #[inline]
    #[must_use]
    pub fn ring(&self, writer: usize) -> bool {
        self.0.ring(writer)
    }

    /// Takes the bits that are set, and calls `visit` with each writer. One load if there are none.
    #[inline]
    pub fn answer(&self, visit: impl FnMut(usize)) {
        self.0.answer(visit);
    }

    /// Whether any bit is set. It is one load.
    #[inline]
    pub fn has_rung(&self) -> bool {
        self.0.has_rung()
    }

    /// Whether no bit is set and the owner is awake. It is cheaper than [`Self::has_rung`].
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.0.is_idle()
    }

    /// Marks the owner asleep and returns true, unless a bit is set.
    #[must_use]
    pub fn try_sleep(&self) -> bool {
        self.0.try_sleep()
    }

    /// Marks the owner awake, after a sleep.
    pub fn wake(&self) {
        self.0.wake();
    }
}
