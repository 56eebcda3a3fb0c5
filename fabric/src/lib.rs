//! A safe layer over libfabric's reliable-datagram endpoints.
//!
//! [`discover`] lists what the providers [offer](Offer). An offer opens as a [`Mailbox`], which
//! sends and receives tagged packets from a registered pool of its own, or as a bare [`Endpoint`], whose
//! tagged calls move data straight between the caller's buffers.
//!
//! Both meet whatever a provider asks for: a context in each operation, registration of local
//! memory, and binding of each registration to its endpoint. Messages match in the order sent, but
//! their completions may come in any order.
//! What `fi_info` does not say of a provider is in its [`Profile`].
//!
//! ```
//! use nearwire_fabric::{HEADROOM, Mailbox, Options, Pool, discover};
//!
//! let offers = discover()?;
//! let offer = offers.iter().find(|offer| offer.domain() == "lo").expect("a loopback offer");
//! let pool = Pool { packet_len: 4096, receives: 4 };
//! let mut mailbox = Mailbox::open(offer, Options { peers: 1, job: 7 }, pool)?;
//! let own_name = mailbox.endpoint().name().to_vec();
//! let myself = mailbox.insert(&own_name)?;
//!
//! loop {
//!     mailbox.stage().expect("a free buffer")[..5].copy_from_slice(b"hello");
//!     if mailbox.send(myself, 42, 0, 0..5)? {
//!         break;
//!     }
//!     mailbox.progress()?;
//! }
//! while !mailbox.has_received() {
//!     mailbox.progress()?;
//! }
//! let (tag, packet) = mailbox.next_received().expect("it has come");
//! assert_eq!((tag, &packet[HEADROOM..]), (42, &b"hello"[..]));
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
pub use endpoint::{Address, Endpoint, MAX_NAME_LEN, Options, Transfer};
pub use error::{Error, Result};
pub use mailbox::{HEADROOM, Mailbox, Pool};
pub use offer::{Offer, discover, version};
pub use profile::{Kind, PROFILES, Profile};
pub use queue::Readiness;
