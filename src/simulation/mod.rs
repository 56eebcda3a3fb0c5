//! The protocol with no real transport under it, for property tests and fuzzing.

#[cfg(test)]
mod agreement;
#[cfg(test)]
mod budgets;
#[cfg(test)]
pub mod cluster;
#[cfg(test)]
mod heap;
pub mod hostile;
#[cfg(test)]
mod job;
#[cfg(test)]
mod plan;
#[cfg(test)]
mod programs;
#[cfg(test)]
mod reference;
#[cfg(test)]
mod scale;
pub mod startup;
mod wire;

use crate::Rank;
use crate::buffer::Region;
use crate::envelope::Label;
use crate::group::Address;
use crate::protocol::{Mode, OpId, Protocol};

/// Posts a send as the engine does.
fn send(
    protocol: &mut Protocol,
    wire: &mut wire::Wire,
    (from, to): (Rank, Rank),
    label: Label,
    mode: Mode,
    payload: &Region,
) -> OpId {
    let to = Address { to, context: label.context, tag: label.tag, shown: from };
    if mode != Mode::Synchronous
        && let Some(id) = protocol.inject(wire, &to, payload, mode)
    {
        return id;
    }
    protocol.start_send(wire, &to, payload, mode, None)
}
