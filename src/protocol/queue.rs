//! The matcher's queue: finds the oldest entry that fits, at any depth.
//!
//! Entries are kept in order of arrival, and the oldest few are tried first, which is all that most
//! programs ever need. Only a deeper search hashes the entries that came since the last one.

use crate::envelope::Envelope;

/// How many of the oldest entries are tried before the index.
const SHALLOW: usize = 4;
const NIL: u32 = u32::MAX;
/// The bucket of the entries that have no key.
const WILDCARDS: usize = 0;
/// The two lists that a node is on.
const ORDER: usize = 0;
const BUCKET: usize = 1;

/// An entry of a [`Queue`].
pub(super) trait Keyed {
    /// The only envelope that this entry can match, or `None` for a wildcard.
    fn key(&self) -> Option<Envelope>;
}

/// Where an entry is, until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(u32);

#[derive(Clone, Copy)]
struct List {
    head: u32,
    tail: u32,
}

#[derive(Clone, Copy)]
struct Links {
    previous: u32,
    next: u32,
}

struct Node<T> {
    entry: Option<T>,
    links: [Links; 2],
    bucket: u32,
    /// Decides between an exact entry and a wildcard. Given when the node is indexed.
    age: u64,
}

pub(super) struct Queue<T> {
    nodes: Vec<Node<T>>,
    /// Vacant nodes, chained through their order links.
    vacant: u32,
    len: usize,
    order: List,
    /// This node and all after it are in no bucket.
    unindexed: u32,
    /// Empty, or [`WILDCARDS`] and then a power of two of others.
    buckets: Vec<List>,
    next_age: u64,
}

impl List {
    const EMPTY: Self = Self { head: NIL, tail: NIL };

    #[inline(always)]
    fn append<T>(&mut self, nodes: &mut [Node<T>], which: usize, at: u32) {
        nodes[at as usize].links[which] = Links { previous: self.tail, next: NIL };
        match nodes.get_mut(self.tail as usize) {
            Some(tail) => tail.links[which].next = at,
            None => self.head = at,
        }
        self.tail = at;
    }

    #[inline(always)]
    fn unlink<T>(&mut self, nodes: &mut [Node<T>], which: usize, at: u32) {
        let Links { previous, next } = nodes[at as usize].links[which];
        match nodes.get_mut(previous as usize) {
            Some(node) => node.links[which].next = next,
            None => self.head = next,
        }
        match nodes.get_mut(next as usize) {
            Some(node) => node.links[which].previous = previous,
            None => self.tail = previous,
        }
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            vacant: NIL,
            len: 0,
            order: List::EMPTY,
            unindexed: NIL,
            buckets: Vec::new(),
            next_age: 0,
        }
    }
}

impl<T: Keyed> Queue<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn push(&mut self, entry: T) -> Slot {
        if self.vacant == NIL {
            self.grow();
        }
        let at = self.vacant;
        let node = &mut self.nodes[at as usize];
        self.vacant = node.links[ORDER].next;
        (node.entry, node.bucket) = (Some(entry), NIL);
        self.order.append(&mut self.nodes, ORDER, at);
        if self.unindexed == NIL {
            self.unindexed = at;
        }
        self.len += 1;
        Slot(at)
    }

    #[inline(always)]
    pub fn remove(&mut self, Slot(at): Slot) -> T {
        let Node { bucket, links, .. } = self.nodes[at as usize];
        if let Some(bucket) = self.buckets.get_mut(bucket as usize) {
            bucket.unlink(&mut self.nodes, BUCKET, at);
        } else if self.unindexed == at {
            self.unindexed = links[ORDER].next;
        }
        self.order.unlink(&mut self.nodes, ORDER, at);
        let node = &mut self.nodes[at as usize];
        node.links[ORDER].next = std::mem::replace(&mut self.vacant, at);
        self.len -= 1;
        node.entry.take().expect("a slot is removed once")
    }

    #[inline(always)]
    pub fn get(&self, Slot(at): Slot) -> &T {
        self.nodes[at as usize].entry.as_ref().expect("the slot is in use")
    }

    /// The entry, whose key must not be changed.
    #[inline(always)]
    pub fn get_mut(&mut self, Slot(at): Slot) -> &mut T {
        self.nodes[at as usize].entry.as_mut().expect("the slot is in use")
    }

    /// The oldest entry that `fits`. With a `key`, only wildcards and entries of that key may fit.
    #[inline(always)]
    pub fn find(&mut self, key: Option<Envelope>, fits: impl Fn(&T) -> bool) -> Option<Slot> {
        let mut at = self.order.head;
        // Once some entries are hashed, this queue is known to be searched out of order.
        let shallow = if at == self.unindexed { SHALLOW } else { 1 };
        for _ in 0..shallow {
            let node = self.nodes.get(at as usize)?;
            if node.entry.as_ref().is_some_and(&fits) {
                return Some(Slot(at));
            }
            at = node.links[ORDER].next;
        }
        self.find_deep(key, fits)
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<(Slot, &T)> {
        Some((Slot(self.order.head), self.nodes.get(self.order.head as usize)?.entry.as_ref()?))
    }

    /// Every entry, the oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Slot, &T)> {
        self.walk(self.order, ORDER)
    }

    /// Gives back the memory of a flood that has passed.
    pub fn trim(&mut self) {
        if self.is_empty() && self.nodes.len() > 1 << 17 {
            *self = Self::default();
        }
    }

    #[inline(always)]
    fn find_deep(&mut self, key: Option<Envelope>, fits: impl Fn(&T) -> bool) -> Option<Slot> {
        let Some(key) = key else {
            return self.iter().find(|(_, entry)| fits(entry)).map(|(slot, _)| slot);
        };
        if self.unindexed != NIL {
            self.index();
        }
        let first_in = |bucket: usize| {
            let found = self.walk(self.buckets[bucket], BUCKET).find(|(_, entry)| fits(entry));
            found.map(|(slot, _)| slot)
        };
        let exact = first_in(self.bucket_of(key));
        if self.buckets[WILDCARDS].head == NIL {
            return exact;
        }
        exact
            .into_iter()
            .chain(first_in(WILDCARDS))
            .min_by_key(|&Slot(at)| self.nodes[at as usize].age)
    }

    #[inline(never)]
    fn index(&mut self) {
        if self.len >= self.buckets.len() {
            self.buckets = vec![List::EMPTY; 1 + (self.len + 1).next_power_of_two()];
            self.unindexed = self.order.head;
        }
        while self.unindexed != NIL {
            let at = self.unindexed;
            let bucket = self.get(Slot(at)).key().map_or(WILDCARDS, |key| self.bucket_of(key));
            self.buckets[bucket].append(&mut self.nodes, BUCKET, at);
            let node = &mut self.nodes[at as usize];
            (node.bucket, node.age) = (bucket as u32, self.next_age);
            self.unindexed = node.links[ORDER].next;
            self.next_age += 1;
        }
    }

    /// Neighbouring tags get neighbouring buckets, which keeps a deep queue in cache. All the
    /// other bits are mixed, so that tags a stride apart spread out too.
    #[inline]
    fn bucket_of(&self, Envelope { context, tag, source }: Envelope) -> usize {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |state: u64, word: u64| {
            let product = u128::from(state ^ word) * u128::from(ODD);
            product as u64 ^ (product >> 64) as u64
        };
        let count = self.buckets.len() as u64 - 1;
        let rest = mix(mix(ODD, context.0 ^ u64::from(source.0) << 40), tag.0 & !(count - 1));
        1 + (tag.0.wrapping_add(rest) & (count - 1)) as usize
    }

    fn walk(&self, list: List, which: usize) -> impl Iterator<Item = (Slot, &T)> {
        let mut next = list.head;
        std::iter::from_fn(move || {
            let node = self.nodes.get(next as usize)?;
            let at = std::mem::replace(&mut next, node.links[which].next);
            Some((Slot(at), node.entry.as_ref()?))
        })
    }

    #[cold]
    fn grow(&mut self) {
        self.vacant = u32::try_from(self.nodes.len()).expect("fewer than 2^32 entries are queued");
        let links = [Links { previous: NIL, next: NIL }; 2];
        self.nodes.push(Node { entry: None, links, bucket: NIL, age: 0 });
    }
}
