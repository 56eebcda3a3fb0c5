//! Messages in which a lost, repeated or misplaced byte shows.

use std::sync::LazyLock;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Lengths on both sides of each change of protocol: kept in the queue's entry, one cache line,
/// each way of copying, one frame, several frames, and rendezvous.
pub const LENGTHS: [usize; 18] = [
    0,
    1,
    8,
    32,
    33,
    40,
    41,
    65,
    1024,
    1025,
    1535,
    1536,
    4096,
    16 * KIB,
    16 * KIB + 1,
    64 * KIB,
    64 * KIB + 1,
    MIB + 3,
];

/// A length that waits for its receive, and that no ring holds.
pub const LARGE: usize = 4 * MIB;

/// Its length is prime, so that no frame or page is a multiple of it.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let step = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    std::iter::successors(Some(1), step).map(|state| (state >> 24) as u8).take(65_521).collect()
});

/// The pieces of the message that `seed` names.
fn pieces(seed: usize, mut len: usize) -> impl Iterator<Item = &'static [u8]> {
    let mut start = seed * 251 % NOISE.len();
    std::iter::from_fn(move || {
        let rest = &NOISE[std::mem::take(&mut start)..];
        let piece = &rest[..len.min(rest.len())];
        len -= piece.len();
        (!piece.is_empty()).then_some(piece)
    })
}

/// `len` bytes, which differ for each `seed`.
pub fn payload(seed: usize, len: usize) -> Vec<u8> {
    pieces(seed, len).collect::<Vec<_>>().concat()
}

#[track_caller]
pub fn assert_payload(found: &[u8], seed: usize, len: usize) {
    assert_eq!(found.len(), len, "the length of message {seed}");
    let mut at = 0;
    for piece in pieces(seed, len) {
        assert!(found[at..].starts_with(piece), "message {seed} of {len} bytes differs after {at}");
        at += piece.len();
    }
}
