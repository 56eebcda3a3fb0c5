//! An end's membership of a ring: its seat, its bells, and its watch on the other side.
//!
//! Whoever holds a seat's kernel lock is the only one who acts for that seat. So to clear up after
//! the dead, a survivor takes their seat; if it dies too, the next one starts again.
#![forbid(unsafe_code)]

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

use super::wait::{Bell, Wait};
use super::{Ring, layout};
use crate::kind::Place;
use crate::protocol::roster::{self, Roster, Side};
use crate::raw::fence;
use crate::raw::region::Region;
use crate::{Error, Kind, Origin, Presence, Result, Segment};

/// How often an end that cannot proceed asks the kernel who has died.
const PATROL_EVERY: Duration = Duration::from_millis(50);
/// The longest sleep where the system refuses the fence, and so a bell can be missed.
const UNFENCED_NAP: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Member<K: Kind> {
    roster: Roster<Region<{ roster::HEAD }>>,
    /// Whether the other side has gone, as of this version of the roster.
    deserted: bool,
    version: u64,
    origin: Origin,
    own_bell: Bell,
    other_bell: Bell,
    nap: Duration,
    /// The coarse clock at the last failed attempt.
    last_reading: Timespec,
    last_patrol: Option<Instant>,
    side: Side,
    seat: u32,
    segment: Segment,
    place: Place,
    _presence: Presence,
    kind: PhantomData<fn(K)>,
}

impl<K: Kind> Member<K> {
    pub(super) fn join<T: ?Sized>(ring: &Ring<T, K>, side: Side) -> Result<Self> {
        let Ring { segment, place, .. } = ring.clone();
        let roster = layout::roster::<K>(&place);
        let (seat, presence) = find_seat::<K>(&segment, &roster, side)?;
        let nap = if fence::register() { PATROL_EVERY } else { UNFENCED_NAP };
        if roster.was_joined(seat) {
            K::reclaim(&place, seat);
        }
        roster.join(seat);
        let (deserted, version) = roster.is_deserted(other(side));
        let member = Self {
            roster,
            deserted,
            version,
            origin: Origin::here(),
            own_bell: Bell(layout::signal(&place, side)),
            other_bell: Bell(layout::signal(&place, other(side))),
            nap,
            last_reading: Timespec::default(),
            last_patrol: None,
            side,
            seat,
            segment,
            place,
            _presence: presence,
            kind: PhantomData,
        };
        member.wake_everyone();
        Ok(member)
    }

    pub(super) fn seat(&self) -> u32 {
        self.seat
    }

    /// False in a forked child, where the seat is still the parent's.
    #[inline]
    pub(super) fn is_here(&self) -> bool {
        self.origin.is_here()
    }

    #[inline]
    pub(super) fn wake_own_side(&self) {
        self.own_bell.ring();
    }

    #[inline]
    pub(super) fn wake_other_side(&self) {
        self.other_bell.ring();
    }

    /// Whether the other side is known to have gone. Makes no system call.
    #[inline]
    pub(super) fn is_deserted(&mut self) -> bool {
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

    /// Clears up after the dead: a system call for each member asked about.
    pub(super) fn patrol(&mut self) {
        let producers = self.roster.present(Side::Producer);
        match self.side {
            // Any member may have died holding a slot that this one needs.
            Side::Producer => {
                let everyone = producers.chain(self.roster.present(Side::Consumer));
                everyone.for_each(|seat| _ = self.bury_if_dead(seat));
            }
            // One live producer is reason enough to go on waiting.
            Side::Consumer => _ = { producers }.all(|seat| self.bury_if_dead(seat)),
        }
        self.read_roster();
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
        (self.deserted, self.version) = self.roster.is_deserted(other(self.side));
    }

    fn bury_if_dead(&self, seat: u32) -> bool {
        if self.segment.is_held(seat) {
            return false;
        }
        // If another survivor is first, or we are short of descriptors, a later patrol sees to it.
        self.segment.hold(seat).map(|_presence| self.vacate(seat)).is_ok()
    }

    fn vacate(&self, seat: u32) {
        K::reclaim(&self.place, seat);
        self.roster.leave(seat);
        self.wake_everyone();
    }

    fn wake_everyone(&self) {
        self.wake_own_side();
        self.wake_other_side();
    }
}

impl<K: Kind> Drop for Member<K> {
    fn drop(&mut self) {
        if self.is_here() {
            self.vacate(self.seat);
        }
    }
}

fn other(side: Side) -> Side {
    match side {
        Side::Producer => Side::Consumer,
        Side::Consumer => Side::Producer,
    }
}

fn find_seat<K: Kind>(
    segment: &Segment,
    roster: &Roster<Region<{ roster::HEAD }>>,
    side: Side,
) -> Result<(u32, Presence)> {
    for seat in roster.candidates(side).filter(|&seat| !segment.is_held(seat)) {
        match segment.hold(seat) {
            Ok(presence) if K::REUSES_SEATS || !roster.was_joined(seat) => {
                return Ok((seat, presence));
            }
            Ok(_) | Err(Error::SeatTaken(_)) => {}
            Err(error) => return Err(error),
        }
    }
    let side = if side == Side::Producer { "producer" } else { "consumer" };
    Err(Error::NoSeat { side, rule: K::SEAT_RULE })
}
