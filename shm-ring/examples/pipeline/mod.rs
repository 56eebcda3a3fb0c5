//! What the three programs of a camera pipeline share: `source`, `filter` and `sink`.
//!
//! ```sh
//! cargo run -p shm-ring --example sink      # each in its own terminal, in any order
//! cargo run -p shm-ring --example filter
//! cargo run -p shm-ring --example source
//! ```
//!
//! Kill any of them, with `kill -9` if you like, and start it again. As long as one of the three
//! is left, the sink reports every frame, in order. `PIPELINE` in the environment names another
//! pipeline.

use bytemuck::{Pod, Zeroable};
use shm_ring::{Options, Ring, Spsc};

/// A grey picture, with its rows aligned for SIMD.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Frame {
    pub rows: [[u8; 64]; 48],
    pub number: u64,
    padding: [u64; 7],
}

/// Opens the ring from the source to the filter, and the ring from the filter to the sink.
///
/// Every program keeps both, so the frames in them outlast the death of any two.
pub fn open() -> shm_ring::Result<[Ring<Frame, Spsc>; 2]> {
    let pipeline = std::env::var("PIPELINE").unwrap_or_else(|_| "camera".into());
    let open = |ring| Ring::open(&format!("{pipeline}/{ring}"), Options::new(4), None);
    Ok([open("raw")?, open("filtered")?])
}
