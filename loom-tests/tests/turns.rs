//! A transport's owner keeps using it while the exit handler visits.

use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::atomic::fence;
use loom::thread;
use loom_tests::check;

#[path = "../../src/transport/exit/turns.rs"]
mod turns;

use turns::{Side, Turns};

/// Tries for two turns, and returns how many it got. loom fails if one races with another's.
fn take_turns((turns, value): &(Turns, UnsafeCell<()>), side: Side) -> usize {
    let take = |_: &u32| {
        let is_inside = turns.try_enter(side, || fence(SeqCst) == ());
        if is_inside {
            value.with_mut(|_| {});
            turns.leave(side);
        }
        is_inside
    };
    (0..2).filter(take).count()
}

#[test]
fn each_turn_comes_wholly_before_or_after_those_of_the_other_side() {
    static EVER_SHARED: AtomicBool = AtomicBool::new(false);
    check(3, || {
        let shared = Rc::new((Turns::default(), UnsafeCell::new(())));
        let visitor = thread::spawn({
            let shared = shared.clone();
            move || take_turns(&shared, Side::Visitor)
        });
        let turns = [take_turns(&shared, Side::Owner), visitor.join().unwrap()];
        EVER_SHARED.fetch_or(turns == [2, 2], Relaxed);
    });
    assert!(EVER_SHARED.load(Relaxed), "the model misses a case");
}
