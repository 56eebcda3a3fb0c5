//! The table of operations. Every name is checked against its slot, so a stale one finds nothing.
//!
//! A departure needs the operations of one peer, and a message that is put back needs the receives
//! that have matched. Most operations end before either happens, so they only note their slot, and
//! are filed when somebody asks.

use std::collections::BTreeMap;

use super::is_oversized;
use super::matcher::Links;
use super::operation::{Extra, Flags, Kind, Listener, OpId, Operation, State};
use crate::buffer::Region;
use crate::envelope::{Envelope, Pattern};
use crate::{Rank, Status};

const STARTED: usize = 0;
const MATCHED: usize = 1;

/// A slab written by hand: a slot's name shows whether it is in use, which saves a test on each access.
pub(super) struct Operations {
    pub all: Vec<Operation>,
    /// By slot. Those of operations that do not claim one are at their default.
    extras: Vec<Extra>,
    /// The first vacant slot.
    vacant: u32,
    /// How many operations have started.
    pub count: u64,
    pub changes: Changes,
    /// The unfinished operations of each peer, and some that have finished. `None` is any peer.
    by_peer: BTreeMap<Option<Rank>, Vec<OpId>>,
}

/// The slots whose operations have started, and have matched, since they were last filed.
#[derive(Default)]
pub(super) struct Changes([Vec<u32>; 2]);

impl Changes {
    /// Gives `op` its message, which has this place in the order of `arrival`.
    #[inline(always)]
    pub fn record_match(&mut self, op: &mut Operation, it: &Envelope, len: usize, arrival: u64) {
        (op.message, op.arrival) = (Status { source: it.source, tag: it.tag, len }, arrival);
        self.note(MATCHED, op);
    }

    #[inline(always)]
    fn note(&mut self, list: usize, op: &mut Operation) {
        if !op.is_listed[list] {
            self.list(list, op);
        }
    }

    #[cold]
    fn list(&mut self, list: usize, op: &mut Operation) {
        op.is_listed[list] = true;
        self.0[list].push(op.id.slot());
    }
}

impl Operations {
    pub fn new() -> Self {
        let (all, extras, changes, by_peer) = Default::default();
        Self { all, extras, vacant: Links::NONE.next, count: 0, changes, by_peer }
    }

    #[inline(always)]
    pub fn start(&mut self, kind: Kind, pattern: Pattern, region: Region) -> &mut Operation {
        let slot = self.vacant as usize;
        let op = if slot < self.all.len() {
            &mut self.all[slot]
        } else {
            grow(&mut self.all, &mut self.vacant)
        };
        self.count += 1;
        let slot = std::mem::replace(&mut self.vacant, op.links.next);
        (op.id, op.number) = (OpId(self.count << 32 | u64::from(slot)), self.count);
        (op.pattern, op.region, op.state, op.kind) = (pattern, region, State::Starting, kind);
        (op.listener, op.flags) = (Listener::Caller, Flags::default());
        self.changes.note(STARTED, op);
        op
    }

    /// Has an operation that starts again filed as a new one.
    pub fn restart(&mut self, id: OpId) {
        let op = &mut self.all[id.slot() as usize];
        self.count += 1;
        op.number = self.count;
        self.changes.note(STARTED, op);
    }

    #[inline(always)]
    pub fn get(&self, id: OpId) -> Option<&Operation> {
        self.all.get(id.slot() as usize).filter(|op| op.id == id)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: OpId) -> Option<&mut Operation> {
        self.all.get_mut(id.slot() as usize).filter(|op| op.id == id)
    }

    /// The state of `id`, if it is an operation with `peer`. This checks a name from a frame.
    #[inline]
    pub fn state_with(&self, id: OpId, peer: Rank) -> Option<State> {
        self.get(id).filter(|op| op.pattern.source == Some(peer)).map(|op| op.state)
    }

    #[inline]
    pub fn extra(&self, id: OpId) -> Option<&Extra> {
        self.get(id).filter(|op| op.flags.has_extra).map(|_| &self.extras[id.slot() as usize])
    }

    pub fn extra_mut(&mut self, id: OpId) -> &mut Extra {
        let (flags, slot) = (&mut self[id].flags, id.slot() as usize);
        (flags.has_extra, flags.must_notify) = (true, true);
        if slot >= self.extras.len() {
            self.extras.resize_with(slot + 1, Extra::default);
        }
        &mut self.extras[slot]
    }

    /// The status of `id`, with the source as its caller numbers it.
    pub fn status(&self, id: OpId) -> Status {
        let status = self[id].status();
        let group = self.extra(id).and_then(|extra| extra.group.as_ref());
        let source = group.and_then(|group| group.rank_of(status.source));
        Status { source: source.unwrap_or(status.source), ..status }
    }

    /// Forgets `id` and gives its status, if it has finished and has no [`Extra`].
    #[inline(always)]
    pub fn remove_plain(&mut self, id: OpId) -> Option<Status> {
        let op = self.all.get_mut(id.slot() as usize)?;
        (op.id == id && op.state == State::Done && !op.flags.has_extra).then(|| {
            vacate(op, &mut self.vacant);
            op.status()
        })
    }

    /// Forgets an operation, and returns what it had out of line.
    pub fn remove(&mut self, id: OpId) -> Extra {
        let (has_extra, slot) = (self[id].flags.has_extra, id.slot() as usize);
        let extra =
            if has_extra { std::mem::take(&mut self.extras[slot]) } else { Extra::default() };
        vacate(&mut self.all[slot], &mut self.vacant);
        if extra.retire {
            self.vacant = self.all[slot].links.next;
        }
        extra
    }

    pub fn iter(&self) -> impl Iterator<Item = &Operation> {
        self.all.iter().filter(|op| op.state != State::Vacant)
    }

    /// The program's unfinished sends and receives.
    pub fn unfinished(&self) -> impl Iterator<Item = &Operation> {
        let is_message = |kind| !matches!(kind, Kind::Transfer | Kind::Compound);
        self.iter().filter(move |op| op.state != State::Done && is_message(op.kind))
    }

    /// The names of those that are `chosen`.
    pub fn select(&self, chosen: impl Fn(&Operation) -> bool) -> Vec<OpId> {
        self.unfinished().filter(|op| chosen(op)).map(|op| op.id).collect()
    }

    /// The operations that have matched a message since the last call. Some may have ended.
    pub fn take_matched(&mut self) -> Vec<OpId> {
        self.take_changed(MATCHED)
    }

    /// The unfinished operations that name `peer`, transfers too, or else those that name none.
    pub fn of_peer(&mut self, peer: Option<Rank>) -> Vec<OpId> {
        self.file_by_peer();
        let Some(ids) = self.by_peer.get_mut(&peer) else { return Vec::new() };
        ids.retain(|&id| is_unfinished(&self.all, id));
        ids.clone()
    }

    /// The peers that unfinished operations name.
    pub fn peers(&mut self) -> impl Iterator<Item = Option<Rank>> {
        self.file_by_peer();
        self.by_peer.retain(|_, ids| {
            while ids.pop_if(|id| !is_unfinished(&self.all, *id)).is_some() {}
            !ids.is_empty()
        });
        self.by_peer.keys().copied()
    }

    fn file_by_peer(&mut self) {
        for id in self.take_changed(STARTED) {
            let op = &self[id];
            if op.state != State::Done && op.kind != Kind::Compound {
                let ids = self.by_peer.entry(op.pattern.source).or_default();
                if ids.len() == ids.capacity() {
                    ids.retain(|&id| is_unfinished(&self.all, id));
                    ids.reserve(ids.len());
                }
                ids.push(id);
            }
        }
    }

    fn take_changed(&mut self, list: usize) -> Vec<OpId> {
        let ids = self.changes.0[list].drain(..).filter_map(|slot| {
            let op = &mut self.all[slot as usize];
            op.is_listed[list] = false;
            (op.state != State::Vacant).then_some(op.id)
        });
        ids.collect()
    }

    /// Drops the vacant slots at the end, and has new operations take the lowest slots.
    pub fn trim(&mut self) {
        let slots = self.all.len();
        let is_pinned =
            self.all.last().and_then(|op| self.extra(op.id)).is_some_and(|it| it.retire);
        if !is_oversized(0, slots) || is_pinned || self.iter().nth(slots / 16).is_some() {
            return;
        }
        let len =
            self.all.iter().rposition(|op| op.state != State::Vacant).map_or(0, |last| last + 1);
        self.all.truncate(len);
        self.all.shrink_to_fit();
        self.extras.truncate(len);
        self.extras.shrink_to_fit();
        for list in &mut self.changes.0 {
            *list = list.iter().copied().filter(|&slot| (slot as usize) < len).collect();
        }
        for ids in self.by_peer.values_mut() {
            *ids = ids.iter().copied().filter(|&id| is_unfinished(&self.all, id)).collect();
        }
        self.vacant = Links::NONE.next;
        for slot in (0..len).rev() {
            let op = &mut self.all[slot];
            if op.state == State::Vacant {
                op.links.next = std::mem::replace(&mut self.vacant, slot as u32);
            } else if slot > slots / 16 {
                let id = op.id;
                self.extra_mut(id).retire = true;
            }
        }
    }
}

fn is_unfinished(all: &[Operation], id: OpId) -> bool {
    all.get(id.slot() as usize).is_some_and(|op| op.id == id && op.state != State::Done)
}

#[inline(always)]
fn vacate(op: &mut Operation, vacant: &mut u32) {
    op.links.next = std::mem::replace(vacant, op.id.slot());
    (op.id, op.state) = (OpId::NONE, State::Vacant);
}

/// Adds a vacant slot, and makes it the first.
#[cold]
fn grow<'a>(all: &'a mut Vec<Operation>, vacant: &mut u32) -> &'a mut Operation {
    *vacant = u32::try_from(all.len() + 1).expect("fewer than 2^32 operations are pending") - 1;
    all.push(Operation::default());
    &mut all[*vacant as usize]
}

/// For names that the protocol knows to be good.
impl std::ops::Index<OpId> for Operations {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Operation {
        self.get(id).expect("the operation exists")
    }
}

impl std::ops::IndexMut<OpId> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut Operation {
        self.get_mut(id).expect("the operation exists")
    }
}
