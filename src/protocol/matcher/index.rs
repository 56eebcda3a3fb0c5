//! A hash index over the slots of a table. Slots with equal keys stay in the order inserted.

use super::list::{Links, List, NIL, Table};
use crate::envelope::Pattern;

#[derive(Clone, Copy)]
struct Node {
    links: Links,
    /// [`NIL`] if the slot is not in the index.
    bucket: u32,
}

impl Table for Vec<Node> {
    #[inline(always)]
    fn links(&mut self, slot: u32) -> Option<&mut Links> {
        self.get_mut(slot as usize).map(|node| &mut node.links)
    }
}

#[derive(Default)]
pub(super) struct Index {
    /// By slot.
    nodes: Vec<Node>,
    /// None, or a power of two.
    buckets: Vec<List>,
    len: usize,
}

impl Index {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn capacity(&self) -> usize {
        self.buckets.len()
    }

    #[inline]
    pub fn insert(&mut self, slot: u32, key_of: impl Fn(u32) -> Pattern) {
        if self.len == self.buckets.len() {
            self.grow(&key_of);
        }
        if slot as usize >= self.nodes.len() {
            self.nodes.resize(slot as usize + 1, Node { links: Links::NONE, bucket: NIL });
        }
        self.link(slot, &key_of(slot));
        self.len += 1;
    }

    /// Returns whether the slot was in the index.
    #[inline]
    pub fn remove(&mut self, slot: u32) -> bool {
        let Some(node) = self.nodes.get_mut(slot as usize).filter(|it| it.bucket != NIL) else {
            return false;
        };
        let (links, bucket) = (node.links, std::mem::replace(&mut node.bucket, NIL));
        self.buckets[bucket as usize].unlink(&mut self.nodes, links);
        self.len -= 1;
        true
    }

    /// Every slot that has `key`, and perhaps a few that do not.
    #[inline(always)]
    pub fn candidates(&self, key: &Pattern) -> impl Iterator<Item = u32> + use<'_> {
        let mut next = self.buckets.get(self.bucket_of(key)).map_or(NIL, |list| list.head);
        std::iter::from_fn(move || {
            let following = self.nodes.get(next as usize)?.links.next;
            Some(std::mem::replace(&mut next, following))
        })
    }

    #[inline]
    fn link(&mut self, slot: u32, key: &Pattern) {
        let bucket = self.bucket_of(key);
        let list = &mut self.buckets[bucket];
        let links = list.links_of_last();
        self.nodes[slot as usize] = Node { links, bucket: bucket as u32 };
        list.append(&mut self.nodes, slot, links);
    }

    #[cold]
    fn grow(&mut self, key_of: &impl Fn(u32) -> Pattern) {
        let larger = vec![List::default(); (2 * self.buckets.len()).max(16)];
        for List { head: mut slot, .. } in std::mem::replace(&mut self.buckets, larger) {
            while let Some(node) = self.nodes.get(slot as usize).copied() {
                self.link(slot, &key_of(slot));
                slot = node.links.next;
            }
        }
    }

    /// Neighbouring tags get neighbouring buckets, which keeps a deep queue in cache. All the
    /// other bits are mixed, so that tags a stride apart spread out too.
    #[inline(always)]
    fn bucket_of(&self, key: &Pattern) -> usize {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |state: u64, word: u64| {
            let product = u128::from(state ^ word) * u128::from(ODD);
            product as u64 ^ (product >> 64) as u64
        };
        let (tag, low) = (key.example().tag.0, (self.buckets.len() as u64).wrapping_sub(1));
        let source = key.source.map_or(0, |rank| u64::from(rank.0) + 1);
        let rest = mix(mix(key.tags.mask(), key.context.0 ^ source << 40), tag & !low);
        (tag.wrapping_add(rest) & low) as usize
    }
}
