//! Doubly linked lists of the slots of a table, whose entries hold their own links.

/// In place of a slot: none. No table is long enough to have this one.
pub(super) const NIL: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub(crate) struct Links {
    pub previous: u32,
    pub next: u32,
}

impl Links {
    pub const NONE: Self = Self { previous: NIL, next: NIL };
}

impl Default for Links {
    fn default() -> Self {
        Self::NONE
    }
}

pub(super) trait Table {
    /// The links of the entry in `slot`, or `None` for [`NIL`].
    fn links(&mut self, slot: u32) -> Option<&mut Links>;
}

#[derive(Clone, Copy)]
pub(super) struct List {
    pub head: u32,
    pub tail: u32,
}

impl Default for List {
    fn default() -> Self {
        Self { head: NIL, tail: NIL }
    }
}

impl List {
    /// The links to give an entry before it is [appended](Self::append).
    #[inline(always)]
    pub fn links_of_last(&self) -> Links {
        Links { previous: self.tail, next: NIL }
    }

    #[inline(always)]
    pub fn append(&mut self, table: &mut (impl Table + ?Sized), slot: u32, links: Links) {
        match table.links(links.previous) {
            Some(tail) => tail.next = slot,
            None => self.head = slot,
        }
        self.tail = slot;
    }

    /// Removes the entry that has these links.
    #[inline(always)]
    pub fn unlink(&mut self, table: &mut (impl Table + ?Sized), Links { previous, next }: Links) {
        match table.links(previous) {
            Some(links) => links.next = next,
            None => self.head = next,
        }
        match table.links(next) {
            Some(links) => links.previous = previous,
            None => self.tail = previous,
        }
    }
}
