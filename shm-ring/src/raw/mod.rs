//! Parts for embedding many SPSC rings in one [`Mapping`](crate::Mapping), under one's own way of
//! waiting.
//!
//! Zeroed memory is an empty ring or a silent doorbell, and constructors touch no shared memory.
//! Offsets are multiples of 128.
//!
//! # Sleeping without losing a wake-up
//!
//! | who | does |
//! |---|---|
//! | a writer, after a commit | if [`Writer::reader_wants_bell`], rings the reader's [`Doorbell`], and wakes the reader if told to |
//! | a reader, on a bit | [`Reader::set_wants_bell`]`(false)`, and polls that ring from then on |
//! | a reader, to stop polling | `set_wants_bell(true)`, [`fence::heavy`], [`Reader::is_empty`] once more, then [`Doorbell::try_sleep`] |
//! | a writer with no room | [`Writer::set_wants_bell`]`(true)`, `heavy`, [`Writer::has_room`], then `try_sleep` on its own doorbell |
//! | a reader, when [`Message::release`] is true | rings the writer's doorbell |

mod doorbell;
pub mod fence;
pub mod prefetch;
pub(crate) mod region;
mod ring;

pub use doorbell::Doorbell;
pub use ring::{Message, Reader, Reservation, Writer, footprint};
