//! The receives that nothing has matched.
//!
//! A receive starts in a list, and moves into the index when a search has to pass it. So all those
//! in the index are older than any in the list.

use super::index::Index;
use super::list::{Links, List, Table};
use super::{MAX_SHAPES, SHALLOW};
use crate::envelope::{Context, Envelope, Pattern, Rank, Shape, Tag};
use crate::protocol::operation::{OpId, Operation, State};

type Operations = [Operation];

impl Table for Operations {
    #[inline(always)]
    fn links(&mut self, slot: u32) -> Option<&mut Links> {
        self.get_mut(slot as usize).map(|op| &mut op.links)
    }
}

/// The indexed receives that a pattern of this shape could cover, by the one pattern that does.
struct Cover {
    shape: Shape,
    index: Index,
}

impl Cover {
    fn insert(&mut self, ops: &Operations, slot: u32) {
        if self.shape.is_within(ops[slot as usize].pattern.shape()) {
            let key_of = |slot: u32| self.shape.around(&ops[slot as usize].pattern.example());
            self.index.insert(slot, key_of);
        }
    }
}

#[derive(Default)]
pub(crate) struct Posted {
    recent: List,
    index: Index,
    /// The shapes of the patterns in the index, and how many have each.
    shapes: Vec<(Shape, usize)>,
    /// One for each shape of pattern that receives have been cancelled by.
    covers: Vec<Cover>,
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.recent.head == super::list::NIL && self.index.is_empty()
    }

    /// The links to give a receive before it is [appended](Self::append).
    #[inline(always)]
    pub fn links_of_last(&self) -> Links {
        self.recent.links_of_last()
    }

    #[inline(always)]
    pub fn append(&mut self, ops: &mut Operations, id: OpId, links: Links) {
        self.recent.append(ops, id.slot(), links);
    }

    /// Removes a receive.
    #[inline(always)]
    pub fn remove(&mut self, ops: &mut Operations, slot: u32) {
        let op = &ops[slot as usize];
        let links = op.links;
        if self.index.is_empty() || !self.remove_indexed(op) {
            self.recent.unlink(ops, links);
        }
    }

    /// The slot of the oldest receive that matches `envelope`.
    #[inline(always)]
    pub fn find(&mut self, ops: &Operations, envelope: &Envelope) -> Option<u32> {
        let &Envelope { context, tag, source } = envelope;
        if !self.index.is_empty()
            && let Some(slot) = self.search(ops, context, tag, source)
        {
            return Some(slot);
        }
        let mut slot = self.recent.head;
        for _ in 0..SHALLOW {
            let op = ops.get(slot as usize)?;
            if op.pattern.matches(envelope) {
                return Some(slot);
            }
            slot = op.links.next;
        }
        self.index_all(ops);
        self.search(ops, context, tag, source)
    }

    /// The receives that ask for nothing outside `pattern`.
    pub fn covered_by(&mut self, ops: &Operations, pattern: &Pattern) -> Vec<OpId> {
        self.index_all(ops);
        let shape = pattern.shape();
        let nth = self.covers.iter().position(|it| it.shape == shape).unwrap_or_else(|| {
            if self.covers.len() == MAX_SHAPES {
                self.covers.remove(0);
            }
            let mut cover = Cover { shape, index: Index::default() };
            let posted = ops.iter().filter(|op| op.state == State::Posted);
            posted.for_each(|op| cover.insert(ops, op.id.slot()));
            self.covers.push(cover);
            self.covers.len() - 1
        });
        let candidates = self.covers[nth].index.candidates(pattern).map(|slot| &ops[slot as usize]);
        candidates.filter(|op| pattern.covers(&op.pattern)).map(|op| op.id).collect()
    }

    pub fn trim(&mut self, should_shrink: impl Fn(usize, usize) -> bool) {
        if self.index.is_empty() && should_shrink(0, self.index.capacity()) {
            *self = Self { recent: self.recent, ..Self::default() };
        }
    }

    /// The envelope comes in parts, so that the caller can keep it in registers.
    #[inline(never)]
    fn search(&self, ops: &Operations, context: Context, tag: Tag, source: Rank) -> Option<u32> {
        let envelope = Envelope { context, tag, source };
        let oldest_of = |&(shape, _): &(Shape, usize)| {
            let key = shape.around(&envelope);
            self.index.candidates(&key).find(|&slot| ops[slot as usize].pattern == key)
        };
        self.shapes.iter().filter_map(oldest_of).min_by_key(|&slot| ops[slot as usize].number)
    }

    #[inline(never)]
    fn index_all(&mut self, ops: &Operations) {
        let mut slot = std::mem::take(&mut self.recent).head;
        while let Some(op) = ops.get(slot as usize) {
            self.index.insert(slot, |slot| ops[slot as usize].pattern);
            self.covers.iter_mut().for_each(|cover| cover.insert(ops, slot));
            match self.shapes.iter_mut().find(|(shape, _)| *shape == op.pattern.shape()) {
                Some((_, count)) => *count += 1,
                None => self.shapes.push((op.pattern.shape(), 1)),
            }
            slot = op.links.next;
        }
    }

    #[inline(never)]
    fn remove_indexed(&mut self, op: &Operation) -> bool {
        let indexed = self.index.remove(op.id.slot());
        self.covers.iter_mut().for_each(|cover| _ = cover.index.remove(op.id.slot()));
        if indexed && let Some(nth) = self.shapes.iter().position(|it| it.0 == op.pattern.shape()) {
            self.shapes[nth].1 -= 1;
            if self.shapes[nth].1 == 0 {
                self.shapes.swap_remove(nth);
            }
        }
        indexed
    }
}
