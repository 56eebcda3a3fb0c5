//! The sparse exchange, by the NBX algorithm: a rank sends synchronously, and enters a barrier once
//! all of its messages have matched. It takes any rank's until the barrier is over.
//!
//! Among few ranks it is quicker for each to tell every other that it has no more to send, since
//! messages between two ranks keep their order.

use bytemuck::Pod;

use super::Extra;
use super::plan::Plan;
use crate::buffer::Region;
use crate::engine::schedule::{Offers, Span, Step};
use crate::engine::{Held, Mode, Target};
use crate::{Error, Group, Rank, Result};

/// Up to this many ranks of one node, each tells each.
const FEW_LOCAL: usize = 8;

impl Plan<'_> {
    pub fn sparse_exchange(&mut self) {
        let few = if self.topology.is_one_node { FEW_LOCAL } else { 2 };
        let is_direct = self.size() <= few;
        self.push(Step::Offer(if is_direct { Mode::Standard } else { Mode::Synchronous }));
        // A send that is complete outlives its sender.
        self.wait();
        if is_direct {
            self.exchange_among((self.me, self.size()), |it| it, |_| Span::EMPTY, |_| Span::EMPTY);
        } else {
            self.barrier();
        }
    }
}

/// What an exchange needs that sends `messages`, and fills `received` with vectors from `target`.
pub(crate) fn offers<'a, T: Pod + Send>(
    group: &Group,
    messages: impl Iterator<Item = (Rank, Region)>,
    target: Target,
    received: &'a mut Vec<(Rank, Vec<T>)>,
) -> Extra<'a> {
    let address = |(rank, payload): (Rank, Region)| match group.members().get(rank.index()) {
        Some(&member) => Ok((member, payload)),
        None => Err(Error::RankOutOfRange { rank, size: group.size() }),
    };
    let (outgoing, refusal) = match messages.map(address).collect::<Result<_>>() {
        Ok(outgoing) => (outgoing, None),
        Err(error) => (Vec::new(), Some(Box::new(error))),
    };
    received.clear();
    let mut inbox = Inbox { group: group.clone(), received };
    let deliver = Box::new(move |sender, held| inbox.add(sender, held));
    Extra::Offers(Box::new(Offers::new(outgoing, target, deliver)), refusal)
}

/// Sorts its messages at the end of the call, so that their order does not depend on timing.
struct Inbox<'a, T> {
    group: Group,
    received: &'a mut Vec<(Rank, Vec<T>)>,
}

impl<T: Pod> Inbox<'_, T> {
    fn add(&mut self, sender: Rank, held: Held) {
        self.received.extend(self.group.rank_of(sender).map(|sender| (sender, held.into_vec())));
    }
}

impl<T> Drop for Inbox<'_, T> {
    fn drop(&mut self) {
        self.received.sort_by_key(|(sender, _)| *sender);
    }
}
