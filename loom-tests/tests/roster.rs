//! Notice that the other side has gone: never early, and never missed.

use std::rc::Rc;

use loom::cell::Cell;
use loom::sync::Mutex;
use loom::thread;
use loom_tests::{View, check};
use shm_ring::protocol::roster::{HEAD, Roster, Side::Producer};

/// Two views of a roster in which these producers' seats have been joined.
fn roster(members: usize) -> [Roster<View>; 2] {
    let view = View::new(HEAD, 4 * 8);
    let roster = Roster(view.clone());
    roster.candidates(Producer).take(members).for_each(|seat| roster.join(seat));
    [roster, Roster(view)]
}

#[test]
fn whoever_sees_a_side_gone_sees_all_that_it_sent() {
    check_leaving(|roster| roster.leave(0));
}

#[test]
fn the_same_holds_when_a_survivor_reports_the_death() {
    check_leaving(|roster| assert!(roster.leave_unless(0, || false)));
}

fn check_leaving(leave: fn(Roster<View>)) {
    check(4, move || {
        let ([ours, theirs], sent) = (roster(1), Rc::new(Cell::new(false)));
        let message = sent.clone();
        let leaver = thread::spawn(move || {
            message.set(true);
            leave(theirs);
        });
        let (deserted, version) = ours.is_deserted(Producer);
        assert!(!deserted || sent.get());
        leaver.join().unwrap();
        assert!(deserted || version != ours.version(), "the news would never be read");
    });
}

#[test]
fn a_side_is_not_deserted_while_one_member_relieves_another() {
    check(4, || {
        let [ours, theirs] = roster(2);
        ours.leave(0);
        let relief = thread::spawn(move || {
            theirs.join(0);
            theirs.leave(2);
        });
        assert!(!ours.is_deserted(Producer).0);
        relief.join().unwrap();
    });
}

#[test]
fn a_successor_is_never_buried_in_place_of_the_dead() {
    check(4, || {
        let ([ours, theirs], is_held) = (roster(1), Rc::new(Mutex::new(false)));
        let kernel = is_held.clone();
        let successor = thread::spawn(move || {
            *kernel.lock().unwrap() = true;
            theirs.join(0);
        });
        ours.leave_unless(0, || *is_held.lock().unwrap());
        successor.join().unwrap();
        assert_eq!(ours.present(Producer).count(), 1);
    });
}
