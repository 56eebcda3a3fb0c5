//! The messages that no receive has matched, in order of arrival.
//!
//! There is an index for each shape of pattern that has needed a deep search. It catches up with
//! the queue only when it is used, so a probe that is repeated looks at each message once.

use slab::Slab;

use super::index::Index;
use super::list::{Links, List, NIL, Table};
use super::returned::Returned;
use super::{MAX_SHAPES, SHALLOW};
use crate::envelope::{Context, Pattern, Rank, Shape, Tags};
use crate::protocol::message::Message;

impl Table for Slab<Message> {
    #[inline(always)]
    fn links(&mut self, slot: u32) -> Option<&mut Links> {
        self.get_mut(slot as usize).map(|message| &mut message.links)
    }
}

struct ByShape {
    shape: Shape,
    index: Index,
    /// This message and all after it are not in the index yet.
    unindexed: u32,
}

#[derive(Default)]
pub(crate) struct Unexpected {
    messages: Slab<Message>,
    order: List,
    indexes: Vec<ByShape>,
    /// Those that have been put back are here, and not in the list or the indexes.
    returned: Returned,
}

impl Unexpected {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    /// Queues a message, and returns the slot that it has until it is removed.
    #[inline(always)]
    pub fn push(&mut self, message: Message) -> u32 {
        let slot = self.messages.insert(message);
        assert!(slot < NIL as usize, "fewer than 2^32 messages are unexpected");
        self.link(slot as u32);
        slot as u32
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: u32) -> Message {
        self.unlink(slot);
        self.messages.remove(slot as usize)
    }

    /// Queues a message that is older than the newest.
    pub fn put_back(&mut self, message: Message) -> u32 {
        let slot = self.messages.insert(message) as u32;
        self.returned.insert(&self.messages[slot as usize], slot);
        slot
    }

    /// Moves a message into a context that has none that came later, unless it has been put back.
    pub fn move_to(&mut self, slot: u32, context: Context) {
        if self.returned.contains(&self[slot]) {
            return self.move_back(slot, context);
        }
        self.unlink(slot);
        self[slot].envelope.context = context;
        self.link(slot);
    }

    /// Moves a message into its place in any context.
    pub fn move_back(&mut self, slot: u32, context: Context) {
        self.unlink(slot);
        self[slot].envelope.context = context;
        self.returned.insert(&self.messages[slot as usize], slot);
    }

    pub fn get(&self, slot: u32) -> Option<&Message> {
        self.messages.get(slot as usize)
    }

    /// The oldest message that matches.
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<u32> {
        if self.messages.is_empty() {
            return None;
        } else if self.returned.is_empty() {
            if pattern.matches(&self[self.order.head].envelope) {
                return Some(self.order.head);
            } else if self.len() == 1 {
                return None;
            }
        }
        self.find_later(pattern.context, pattern.tags, pattern.source)
    }

    /// The pattern comes in parts, so that the caller can keep it in registers.
    #[inline(never)]
    fn find_later(&mut self, context: Context, tags: Tags, source: Option<Rank>) -> Option<u32> {
        let pattern = Pattern { context, tags, source };
        let found = if self.len() > SHALLOW {
            self.search(pattern, |_| true)
        } else {
            self.listed().find(|(_, it)| pattern.matches(&it.envelope)).map(|(slot, _)| slot)
        };
        if self.returned.is_empty() {
            return found;
        }
        let returned = self.returned.find(&pattern, &self.messages);
        found.into_iter().chain(returned).min_by_key(|&slot| self[slot].arrival)
    }

    /// The oldest message that matches and is `chosen`, of those that have never been put back.
    #[inline]
    pub fn search(&mut self, pattern: Pattern, chosen: impl Fn(&Message) -> bool) -> Option<u32> {
        let shape = pattern.shape();
        let nth = self.indexes.iter().position(|it| it.shape == shape).unwrap_or_else(|| {
            if self.indexes.len() == MAX_SHAPES {
                self.indexes.remove(0);
            }
            self.indexes.push(ByShape {
                shape,
                index: Index::default(),
                unindexed: self.order.head,
            });
            self.indexes.len() - 1
        });
        let (ByShape { index, unindexed, .. }, messages) = (&mut self.indexes[nth], &self.messages);
        while let Some(message) = messages.get(*unindexed as usize) {
            index.insert(*unindexed, |slot| shape.around(&messages[slot as usize].envelope));
            *unindexed = message.links.next;
        }
        if index.is_empty() {
            return None;
        }
        index.candidates(&pattern).find(|&slot| {
            let message = &messages[slot as usize];
            pattern.matches(&message.envelope) && chosen(message)
        })
    }

    /// Every message and its slot, first those that have been put back, and then the oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &Message)> {
        self.returned.slots().map(|slot| (slot, &self[slot])).chain(self.listed())
    }

    fn listed(&self) -> impl Iterator<Item = (u32, &Message)> {
        let entry = |slot| Some((slot, self.get(slot)?));
        std::iter::successors(entry(self.order.head), move |(_, it)| entry(it.links.next))
    }

    /// The slot of the message that came last.
    pub fn newest(&self) -> u32 {
        self.order.tail
    }

    pub fn capacity(&self) -> usize {
        self.messages.capacity()
    }

    /// Returns whether the table has shrunk.
    pub fn trim(&mut self, should_shrink: impl Fn(usize, usize) -> bool) -> bool {
        let capacity = self.messages.capacity();
        if should_shrink(self.len(), capacity) {
            self.messages.shrink_to_fit();
            let len = self.len();
            self.indexes
                .retain(|it| !(should_shrink(len, it.index.capacity()) || it.index.is_empty()));
        }
        self.messages.capacity() <= capacity / 2 && capacity > 0
    }

    #[inline(always)]
    fn link(&mut self, slot: u32) {
        let links = self.order.links_of_last();
        self[slot].links = links;
        self.order.append(&mut self.messages, slot, links);
        for it in self.indexes.iter_mut().filter(|it| it.unindexed == NIL) {
            it.unindexed = slot;
        }
    }

    #[inline(always)]
    fn unlink(&mut self, slot: u32) {
        if !self.returned.is_empty() && self.returned.remove(&self.messages[slot as usize]) {
            return;
        }
        let links = self[slot].links;
        for it in &mut self.indexes {
            if !it.index.remove(slot) && it.unindexed == slot {
                it.unindexed = links.next;
            }
        }
        self.order.unlink(&mut self.messages, links);
    }
}

impl std::ops::Index<u32> for Unexpected {
    type Output = Message;

    #[inline(always)]
    fn index(&self, slot: u32) -> &Message {
        self.get(slot).expect("the message is queued")
    }
}

impl std::ops::IndexMut<u32> for Unexpected {
    #[inline(always)]
    fn index_mut(&mut self, slot: u32) -> &mut Message {
        self.messages.get_mut(slot as usize).expect("the message is queued")
    }
}
