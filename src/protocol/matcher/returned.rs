//! The unexpected messages that have been put back, and so came into the queue out of order.

use std::collections::BTreeMap;

use slab::Slab;

use super::MAX_SHAPES;
use crate::envelope::{Key, Pattern, Shape};
use crate::protocol::message::Message;

#[derive(Default)]
pub(super) struct Returned {
    /// Their slots, by arrival.
    all: BTreeMap<u64, u32>,
    /// The same, under the one pattern of each of `shapes` that matches them.
    by_pattern: BTreeMap<(Key, u64), u32>,
    shapes: Vec<Shape>,
}

impl Returned {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn contains(&self, message: &Message) -> bool {
        self.all.contains_key(&message.arrival)
    }

    pub fn slots(&self) -> impl Iterator<Item = u32> {
        self.all.values().copied()
    }

    pub fn insert(&mut self, message: &Message, slot: u32) {
        self.all.insert(message.arrival, slot);
        self.by_pattern.extend(self.shapes.iter().map(|shape| (key(shape, message), slot)));
    }

    /// Returns whether it was one of these.
    #[cold]
    pub fn remove(&mut self, message: &Message) -> bool {
        self.shapes.iter().for_each(|shape| _ = self.by_pattern.remove(&key(shape, message)));
        self.all.remove(&message.arrival).is_some()
    }

    /// The oldest that matches.
    #[cold]
    pub fn find(&mut self, pattern: &Pattern, messages: &Slab<Message>) -> Option<u32> {
        let shape = pattern.shape();
        if !self.shapes.contains(&shape) {
            if self.shapes.len() == MAX_SHAPES {
                (self.shapes, self.by_pattern) = Default::default();
            }
            self.shapes.push(shape);
            let keyed =
                self.all.values().map(|&slot| (key(&shape, &messages[slot as usize]), slot));
            self.by_pattern.extend(keyed);
        }
        let matching = (pattern.key(), 0)..=(pattern.key(), u64::MAX);
        self.by_pattern.range(matching).next().map(|(_, &slot)| slot)
    }
}

fn key(shape: &Shape, message: &Message) -> (Key, u64) {
    (shape.around(&message.envelope).key(), message.arrival)
}
