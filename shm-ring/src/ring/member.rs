//! An end's membership of a ring: its seat, its bells, and its watch on the other side.
//!
//! Where ends own slots, only the holder of a seat's kernel lock acts for that seat. So to clear up
//! after the dead, a survivor takes their seat; if it dies too, the next one starts again.
#![forbid(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

use super::Ring;
use super::keeper::Keeper;
use super::wait::{Bell, Wait};
use super::waker::{self, Waker};
use crate::kind::{self, Place, Roster};
use crate::protocol::roster::Side;
use crate::raw::fence;
use crate::{Error, Kind, Origin, Presence, Result, Segment};

/// How often an end that cannot proceed asks the kernel who has died.
const PATROL_EVERY: Duration = Duration::from_millis(50);
/// The longest sleep where the system refuses the fence, and so a bell can be missed.
const UNFENCED_NAP: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct Member {
    roster: Roster,
    /// Whether the other side has gone, as of this version of the roster.
    deserted: bool,
    version: u64,
    /// That version if the other side has not gone, and otherwise one that no roster reaches.
    attended_version: u64,
    /// Whether to carry on as if the other side had not gone.
    outlasts_peers: bool,
    origin: Origin,
    own_bell: Bell,
    other_bell: Bell,
    nap: Duration,
    /// Made when the end first waits in `poll`.
    waker: Option<Waker>,
    /// Whether the program has the waker's descriptor, so that each failed call must arm it.
    is_polled: bool,
    /// The coarse clock at the last failed attempt.
    last_reading: Timespec,
    last_patrol: Option<Instant>,
    side: Side,
    seat: u32,
    segment: Segment,
    place: Place,
    reclaim: Option<fn(&Place, u32)>,
    _presence: Presence,
    _name: Option<Arc<Keeper>>,
}

impl Member {
    /// Takes the seat of this `number` on a side, or else any that is free.
    pub(super) fn join<T: ?Sized, K: Kind>(
        ring: &Ring<T, K>,
        side: Side,
        number: Option<usize>,
    ) -> Result<Self> {
        let Ring { segment, layout, name, .. } = ring.clone();
        let name = name.map(|keeper| keeper.in_this_process(&segment)).transpose()?.flatten();
        let roster = layout.roster();
        let (seat, presence) = find_seat(ring, &roster, side, number)?;
        let nap = if fence::register() { PATROL_EVERY } else { UNFENCED_NAP };
        if let Some(reclaim) = K::RECLAIM.filter(|_| roster.was_joined(seat)) {
            reclaim(&layout.place, seat);
        }
        roster.join(seat);
        let mut member = Self {
            roster,
            deserted: false,
            version: 0,
            attended_version: 0,
            outlasts_peers: K::BROADCASTS && side == Side::Producer,
            origin: Origin::here(),
            own_bell: Bell(layout.signal(side)),
            other_bell: Bell(layout.signal(side.other())),
            nap,
            waker: None,
            is_polled: false,
            last_reading: Timespec::default(),
            last_patrol: None,
            side,
            seat,
            segment,
            place: layout.place,
            reclaim: K::RECLAIM,
            _presence: presence,
            _name: name,
        };
        member.read_roster();
        Ok(member)
    }

    /// Completes the joining, once the end has found its place in the ring.
    pub(super) fn settle(&self) {
        self.roster.settle(self.seat);
        self.wake_everyone();
    }

    pub(super) fn seat(&self) -> u32 {
        self.seat
    }

    /// False in a forked child, where the seat is still the parent's.
    #[inline]
    pub(super) fn is_here(&self) -> bool {
        self.origin.is_here()
    }

    pub(super) fn redelivers(&self) -> bool {
        self.place.shape.redeliver
    }

    pub(super) fn set_outlasts_peers(&mut self, outlasts: bool) {
        self.outlasts_peers = outlasts;
        self.read_roster();
    }

    /// The members of the other side that have settled, and are not known to have gone.
    pub(super) fn peers(&self) -> usize {
        self.roster.settled(self.side.other())
    }

    #[inline]
    pub(super) fn wake_other_side(&self) {
        if self.other_bell.0.notify() {
            self.wake(&self.other_bell, self.side.other());
        }
    }

    pub(super) fn wake_everyone(&self) {
        if self.own_bell.0.notify() {
            self.wake(&self.own_bell, self.side);
        }
        self.wake_other_side();
    }

    #[cold]
    fn wake(&self, bell: &Bell, side: Side) {
        bell.wake_all();
        waker::wake(self.roster.present(side).filter_map(|seat| bell.0.take_address(seat)));
    }

    /// Whether the other side is known to have gone. Makes no system call.
    #[inline]
    pub(super) fn is_deserted(&mut self) -> bool {
        self.roster.version() != self.attended_version && self.is_deserted_now()
    }

    #[cold]
    fn is_deserted_now(&mut self) -> bool {
        if self.roster.version() != self.version {
            self.read_roster();
        }
        self.deserted
    }

    /// Notes a failed attempt, and now and then patrols. True if it did.
    #[inline]
    pub(super) fn note_failure(&mut self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        std::mem::replace(&mut self.last_reading, now) != now && self.patrol_if_due()
    }

    /// Passes the time after a failed attempt. False once the time is up.
    pub(super) fn pause(&mut self, wait: &mut Wait) -> bool {
        wait.pause(&self.own_bell, self.nap)
    }

    /// The waker, which is made on first use.
    pub(super) fn waker(&mut self) -> Result<&Waker> {
        let waker = self.waker.take().map_or_else(|| Waker::new(self.nap), Ok);
        Ok(self.waker.insert(waker.map_err(Error::system("make a descriptor to wait on"))?))
    }

    /// Lends the waker's descriptor to the program. It is readable until a call fails.
    pub(super) fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        if !self.is_polled {
            self.waker()?.wake();
            self.is_polled = true;
        }
        Ok(self.waker()?.as_fd())
    }

    #[inline]
    pub(super) fn is_polled(&self) -> bool {
        self.is_polled
    }

    /// Makes the waker's descriptor unreadable until the other side's next step. The caller must
    /// then issue the heavy fence, and look once more.
    pub(super) fn arm_waker(&self) {
        if let Some(waker) = &self.waker {
            waker.reset();
            self.own_bell.0.leave_address(self.seat, waker.address());
            self.own_bell.0.arm();
        }
    }

    /// Makes the descriptor readable, if the program has it.
    pub(super) fn wake_poller(&self) {
        self.waker.iter().filter(|_| self.is_polled).for_each(Waker::wake);
    }

    /// Clears up after the dead: a system call for each member asked about.
    pub(super) fn patrol(&mut self) {
        let producers = self.roster.present(Side::Producer);
        match self.side {
            // Any member may have died holding a slot that this one needs.
            Side::Producer => producers.for_each(|seat| _ = self.bury_if_dead(seat)),
            // One live producer is reason enough to go on waiting.
            Side::Consumer => _ = { producers }.all(|seat| self.bury_if_dead(seat)),
        }
        if self.side == Side::Producer || self.inherits_messages() {
            self.roster.present(Side::Consumer).for_each(|seat| _ = self.bury_if_dead(seat));
        }
        self.read_roster();
    }

    /// Whether a consumer may get the messages that a dead one held.
    pub(super) fn inherits_messages(&self) -> bool {
        self.reclaim.is_some() && self.redelivers()
    }

    #[cold]
    fn patrol_if_due(&mut self) -> bool {
        let due = self.last_patrol.is_none_or(|last| last.elapsed() >= PATROL_EVERY);
        if due {
            self.patrol();
            self.last_patrol = Some(Instant::now());
        }
        due
    }

    #[cold]
    fn read_roster(&mut self) {
        (self.deserted, self.version) = self.roster.is_deserted(self.side.other());
        self.deserted &= !self.outlasts_peers;
        self.attended_version = if self.deserted { u64::MAX } else { self.version };
    }

    fn bury_if_dead(&self, seat: u32) -> bool {
        let is_held = || self.segment.is_held(seat);
        if self.reclaim.is_some() {
            // If another survivor is first, or we are short of descriptors, a later patrol sees to it.
            return !is_held()
                && self.segment.hold(seat).map(|_presence| self.vacate(seat)).is_ok();
        }
        let buried = self.roster.leave_unless(seat, is_held);
        if buried {
            self.wake_everyone();
        }
        buried
    }

    fn vacate(&self, seat: u32) {
        if let Some(reclaim) = self.reclaim {
            reclaim(&self.place, seat);
        }
        self.roster.leave(seat);
        self.wake_everyone();
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.is_here() {
            self.vacate(self.seat);
        }
    }
}

fn find_seat<T: ?Sized, K: Kind>(
    Ring { segment, layout, .. }: &Ring<T, K>,
    roster: &Roster,
    side: Side,
    number: Option<usize>,
) -> Result<(u32, Presence)> {
    let mut candidates = roster.candidates(side).take(kind::seats::<K>(layout.place.shape, side));
    let try_seat = |seat| match (!segment.is_held(seat)).then(|| segment.hold(seat))? {
        Err(Error::SeatTaken(_)) => None,
        outcome => Some(outcome.map(|presence| (seat, presence))),
    };
    let found = match number {
        Some(number) => {
            candidates.nth(number).inspect(|&seat| roster.reserve(seat)).and_then(try_seat)
        }
        // From the top, which leaves the low numbers to those who ask for them.
        None if K::BROADCASTS => {
            let unreserved: Vec<_> = candidates.filter(|&seat| !roster.is_reserved(seat)).collect();
            let mut taken = unreserved.into_iter().rev().filter_map(try_seat);
            // A numbered consumer may have come and gone meanwhile, and left its position there.
            taken.find(|outcome| !matches!(outcome, Ok((seat, _)) if roster.is_reserved(*seat)))
        }
        None => candidates.find_map(try_seat),
    };
    let side = if side == Side::Producer { "producer" } else { "consumer" };
    found.unwrap_or(Err(Error::NoSeat { side, rule: K::SEAT_RULE }))
}
