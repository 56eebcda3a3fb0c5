//! The protocol with no real transport under it, for property tests and fuzzing.

pub mod hostile;
#[cfg(test)]
mod programs;
#[cfg(test)]
mod reference;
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
    if mode != Mode::Synchronous && protocol.inject(wire, &to, payload) {
        return OpId::NONE;
    }
    protocol.start_send(wire, &to, payload, mode, None)
}
