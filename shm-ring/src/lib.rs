#![doc = include_str!("../README.md")]

pub mod descriptor;
mod error;
mod kind;
mod origin;
mod presence;
#[cfg(not(loom))]
mod protocol;
#[cfg(loom)]
pub mod protocol;
pub mod raw;
mod ring;
mod segment;

pub use error::{Error, RecvError, Result, SendError};
pub use kind::{Kind, Mpmc, Spsc};
pub use origin::Origin;
pub use presence::Presence;
pub use ring::{Consumer, Message, Offer, Payload, Producer, Reservation, Ring};
pub use segment::{Mapping, Segment};
