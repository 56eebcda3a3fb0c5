//! A receiver copies an exposed payload while its sender takes the buffer back and uses it again.

use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU64;
use loom::thread;
use loom_tests::check;

#[path = "../../src/transport/shm/guard.rs"]
mod guard;

const NAME: u64 = 7;
const SENT: [u64; 2] = [1, 2];

/// The copy may race with the sender's writes, so the payload's words are relaxed atomics.
struct Exposed {
    guard: AtomicU64,
    payload: [AtomicU64; 2],
}

#[test]
fn a_copy_that_overlaps_the_reuse_of_its_buffer_is_never_accepted() {
    static EVER_ACCEPTED: AtomicBool = AtomicBool::new(false);
    static EVER_SPOILT: AtomicBool = AtomicBool::new(false);
    check(3, || {
        let exposed =
            Rc::new(Exposed { guard: AtomicU64::new(NAME), payload: SENT.map(AtomicU64::new) });
        let receiver = thread::spawn({
            let exposed = exposed.clone();
            move || {
                let mut copy = SENT;
                let accepted = guard::read(
                    || exposed.guard.load(Relaxed) == NAME,
                    || {
                        copy = exposed.payload.each_ref().map(|word| word.load(Relaxed));
                        true
                    },
                );
                (accepted, copy)
            }
        });
        guard::clear(&exposed.guard);
        exposed.payload.iter().for_each(|word| word.store(u64::MAX, Relaxed));

        let (accepted, copy) = receiver.join().unwrap();
        assert!(!accepted || copy == SENT, "{copy:?} was accepted");
        EVER_ACCEPTED.fetch_or(accepted, Relaxed);
        EVER_SPOILT.fetch_or(copy != SENT, Relaxed);
    });
    assert!(EVER_ACCEPTED.load(Relaxed) && EVER_SPOILT.load(Relaxed), "the model misses a case");
}
