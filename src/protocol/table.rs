//! The table of operations. Every name is checked against its slot, so a stale one finds nothing.
//!
//! A departure needs the operations of one peer, and a message that is put back needs the receives
//! that have matched. Most operations end before either happens, so they only note their slot, and
//! are filed when somebody asks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::KEPT;
use super::matcher::Links;
use super::operation::{Extra, Flags, Held, Kind, Listener, OpId, Operation, State, Target};
use crate::buffer::{Region, push_prefaulted};
use crate::envelope::{Envelope, Pattern};
use crate::group::Selector;
use crate::{Error, Rank, Status};

const SPARE_EXTRAS: usize = 256;
const STARTED: usize = 0;
const MATCHED: usize = 1;

/// A slab written by hand: a slot's name shows whether it is in use, which saves a test on each access.
pub(super) struct Operations {
    pub all: Vec<Operation>,
    vacant: Vacant,
    #[expect(clippy::vec_box, reason = "they move in and out of operations")]
    spare_extras: Vec<Box<Extra>>,
    /// How many operations have started.
    pub count: u64,
    pub changes: Changes,
    /// The unfinished operations of each peer, and some that have finished. `None` is any peer.
    by_peer: BTreeMap<Option<Rank>, Vec<OpId>>,
    /// The highest slot in use when the table last tried to shrink.
    obstacle: usize,
}

/// The usual slot is among the first [`KEPT`], and has been noted already. The others are used last
/// and lowest first, so that the table can shrink.
struct Vacant {
    /// The first usual one, whose links lead to the rest.
    first: u32,
    others: BinaryHeap<Reverse<u32>>,
}

impl Vacant {
    #[inline(always)]
    fn add(&mut self, op: &mut Operation) {
        let slot = op.id.slot();
        (op.id, op.state) = (OpId::NONE, State::Vacant);
        if op.is_usual {
            op.links.next = std::mem::replace(&mut self.first, slot);
        } else {
            self.add_others(slot);
        }
    }

    #[inline(always)]
    fn add_if_plain(&mut self, all: &mut [Operation], id: OpId) -> Option<Status> {
        let op = all.get_mut(id.slot() as usize)?;
        (op.id == id && op.state == State::Done && op.extra.is_none()).then(|| {
            self.add(op);
            op.status()
        })
    }

    #[cold]
    fn add_others(&mut self, slot: u32) {
        self.others.push(Reverse(slot));
    }

    /// Notes another slot and makes it the first, and gives it.
    #[cold]
    fn refill<'a>(
        &mut self,
        all: &'a mut Vec<Operation>,
        changes: &mut Changes,
    ) -> &'a mut Operation {
        self.first = self.others.pop().map(|it| it.0).unwrap_or_else(|| {
            push_prefaulted(all, Operation::default());
            u32::try_from(all.len()).expect("fewer than 2^32 operations are pending") - 1
        });
        let op = &mut all[self.first as usize];
        (op.links, op.is_usual) = (Links::NONE, (self.first as usize) < KEPT);
        changes.note(STARTED, op, self.first);
        op
    }
}

/// The slots whose operations have started, and have matched, since they were last filed.
#[derive(Default)]
pub(super) struct Changes([Vec<u32>; 2]);

impl Changes {
    /// Gives `op` its message, which has this place in the order of `arrival`.
    #[inline(always)]
    pub fn record_match(&mut self, op: &mut Operation, it: &Envelope, len: usize, arrival: u64) {
        (op.message, op.arrival) = (Status { source: it.source, tag: it.tag, len }, arrival);
        self.note(MATCHED, op, op.id.slot());
    }

    #[inline(always)]
    fn note(&mut self, list: usize, op: &mut Operation, slot: u32) {
        if !op.is_listed[list] {
            op.is_listed[list] = true;
            self.list(list, slot);
        }
    }

    #[cold]
    fn list(&mut self, list: usize, slot: u32) {
        self.0[list].push(slot);
    }
}

impl Operations {
    pub fn new() -> Self {
        let (all, others, spare_extras, changes, by_peer) = Default::default();
        let vacant = Vacant { first: Links::NONE.next, others };
        Self { all, vacant, spare_extras, count: 0, changes, by_peer, obstacle: 0 }
    }

    #[inline(always)]
    pub fn start(&mut self, kind: Kind, pattern: Pattern, region: Region) -> &mut Operation {
        let slot = self.vacant.first as usize;
        let op = if slot < self.all.len() {
            &mut self.all[slot]
        } else {
            self.vacant.refill(&mut self.all, &mut self.changes)
        };
        self.count += 1;
        let slot = std::mem::replace(&mut self.vacant.first, op.links.next);
        (op.id, op.number) = (OpId(self.count << 32 | u64::from(slot)), self.count);
        (op.pattern, op.region, op.state, op.kind) = (pattern, region, State::Starting, kind);
        (op.listener, op.flags) = (Listener::Caller, Flags::default());
        op
    }

    #[inline(always)]
    pub fn start_receive(&mut self, from: &Selector<'_>, target: Target) -> &mut Operation {
        let op = self.start(target.kind, from.pattern, target.region);
        (op.shown, op.allocate, op.state) = (from.shown, target.allocate, State::Posted);
        op
    }

    /// Has an operation that starts again filed as a new one.
    pub fn restart(&mut self, id: OpId) -> &mut Operation {
        let op = &mut self.all[id.slot() as usize];
        self.count += 1;
        op.number = self.count;
        self.changes.note(STARTED, op, id.slot());
        op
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
        self.get(id)?.extra.as_deref()
    }

    #[inline]
    pub fn extra_mut(&mut self, id: OpId) -> &mut Extra {
        let op = &mut self.all[id.slot() as usize];
        assert!(op.id == id, "the operation exists");
        op.flags.must_notify = true;
        op.extra.get_or_insert_with(|| self.spare_extras.pop().unwrap_or_default())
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
        self.vacant.add_if_plain(&mut self.all, id)
    }

    /// The same for as many of `ids` in turn as are like that, or gone. Returns how many.
    #[inline(never)]
    pub fn remove_all_plain(&mut self, ids: &[OpId]) -> usize {
        let (all, vacant) = (&mut self.all[..], &mut self.vacant);
        let is_left = |&id: &OpId| {
            vacant.add_if_plain(all, id).is_none()
                && all.get(id.slot() as usize).is_some_and(|op| op.id == id)
        };
        ids.iter().position(is_left).unwrap_or(ids.len())
    }

    /// Forgets an operation, and gives its error and what it has held.
    pub fn remove(&mut self, id: OpId) -> (Option<Error>, Held) {
        let extra = self[id].extra.take();
        self.vacant.add(&mut self.all[id.slot() as usize]);
        let Some(mut extra) = extra else { return Default::default() };
        let Extra { error, held, .. } = std::mem::take(&mut *extra);
        if self.spare_extras.len() < SPARE_EXTRAS {
            self.spare_extras.push(extra);
        }
        (error, held)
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
        while let Some(op) = self.all.get(self.vacant.first as usize) {
            self.vacant
                .others
                .push(Reverse(std::mem::replace(&mut self.vacant.first, op.links.next)));
        }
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
            op.is_usual &= list != STARTED;
            (op.state != State::Vacant).then_some(op.id)
        });
        ids.collect()
    }

    /// Drops the upper half of the table or more, if that is vacant. Returns whether it was.
    pub fn trim(&mut self) -> bool {
        let half = self.all.len() / 2;
        let is_used = |op: &Operation| op.state != State::Vacant;
        if half < KEPT || self.all.get(self.obstacle).is_some_and(is_used) && self.obstacle >= half
        {
            return false;
        }
        let used = self.all.iter().rposition(is_used).map_or(0, |last| last + 1);
        self.obstacle = used.saturating_sub(1);
        // A table that is still longer than it always is stays long enough to be halved again.
        let len = if used <= KEPT { KEPT } else { used.max(2 * KEPT) };
        if len > half {
            return false;
        }
        self.all.truncate(len);
        self.all.shrink_to_fit();
        self.spare_extras = Vec::new();
        self.vacant.others =
            self.vacant.others.iter().copied().filter(|it| (it.0 as usize) < len).collect();
        for list in &mut self.changes.0 {
            *list = list.iter().copied().filter(|&slot| (slot as usize) < len).collect();
        }
        for ids in self.by_peer.values_mut() {
            *ids = ids.iter().copied().filter(|&id| is_unfinished(&self.all, id)).collect();
        }
        true
    }
}

fn is_unfinished(all: &[Operation], id: OpId) -> bool {
    all.get(id.slot() as usize).is_some_and(|op| op.id == id && op.state != State::Done)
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
