//! The two queues of the matcher: posted receives, and unexpected messages.
//!
//! Each tries a few entries in order, which is all that most programs ever need. A deeper search
//! hashes the entries by the parts of an envelope that the pattern looks at, which are its
//! [`Shape`](crate::envelope::Shape). So wildcards and masks are found as exact patterns are, and
//! no search walks entries that cannot match.

mod index;
mod list;
mod posted;
mod returned;
mod unexpected;

pub(super) use list::Links;
pub(super) use posted::Posted;
pub(super) use unexpected::Unexpected;

/// How many entries are tried in order before an index is used.
const SHALLOW: usize = 4;
/// The most indexes that a queue makes on demand. Past this, the oldest makes way.
const MAX_SHAPES: usize = 8;
