//! A safe layer over libfabric's reliable-datagram endpoints.
//!
//! [`discover`] lists what the providers [offer](Offer). An offer opens as a [`Mailbox`], which
//! sends and receives packets from a registered pool of its own, or as a bare [`Endpoint`], whose
//! tagged calls move data straight between the caller's buffers.
//!
//! Both meet whatever a provider asks for: a context in each operation, registration of local
//! memory, and binding of each registration to its endpoint. Neither promises any order.
//! What `fi_info` does not say of a provider is in its [`Profile`].
//!
//! ```
//! use nearwire_fabric::{Mailbox, Options, Pool, discover};
//!
//! let offers = discover()?;
//! let offer = offers.iter().find(|offer| offer.domain() == "lo").expect("a loopback offer");
//! let pool = Pool { packet_len: 4096, receives: 4, sends: 4 };
//! let mut mailbox = Mailbox::open(offer, Options { peers: 1, job: 7 }, pool)?;
//! let own_name = mailbox.name().to_vec();
//! let myself = mailbox.insert(&own_name)?;
//!
//! let mut unsent = mailbox.take();
//! mailbox.bytes_mut(unsent.as_ref().unwrap())[..5].copy_from_slice(b"hello");
//! loop {
//!     if let Some(packet) = unsent.take() {
//!         unsent = mailbox.send(packet, 5, myself, 0)?;
//!     }
//!     mailbox.progress()?;
//!     if let Some((packet, len)) = mailbox.next_received() {
//!         assert_eq!(&mailbox.bytes(&packet)[..len], b"hello");
//!         break;
//!     }
//! }
//! # Ok::<(), nearwire_fabric::Error>(())
//! ```

mod completion;
mod domain;
mod endpoint;
mod error;
mod mailbox;
mod object;
mod offer;
mod profile;
mod queue;

pub use completion::Completion;
pub use endpoint::{Address, DISCARDED, Endpoint, MAX_NAME_LEN, Options, Transfer};
pub use error::{Error, Result};
pub use mailbox::{Mailbox, Packet, Pool, Sent};
pub use offer::{Offer, discover, version};
pub use profile::{Kind, PROFILES, Profile};
pub use queue::Readiness;
