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
pub use kind::{Broadcast, Kind, Mpmc, Spsc};
pub use origin::Origin;
pub use presence::Presence;
pub use ring::{
    Batch, BatchReservation, Consumer, End, Message, Offer, Options, Payload, Producer,
    Reservation, Ring, wait_any,
};
pub use segment::{Mapping, Segment};
