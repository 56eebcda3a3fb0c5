//! The memory behind loans: each rank lends blocks of its own pool, and its peers read them in place.

mod block;
mod pages;
mod pins;
mod pool;
mod returns;
mod space;
#[cfg(test)]
mod tests;
mod window;

use std::sync::atomic::AtomicU64;

pub(crate) use block::{Block, HEADER as ALIGNMENT};
pub use pins::Pin;
pub(crate) use pool::Pools;
pub(super) use pool::{footprint, spread};
