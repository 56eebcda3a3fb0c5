//! Sleep and wake in the standalone rings, over the MPMC protocol.

use std::sync::atomic::Ordering::Relaxed;

use loom::thread;
use loom_tests::{View, check, heavy_fence};
use shm_ring::protocol::Word;
use shm_ring::protocol::mpmc::{self, End, Pool};
use shm_ring::protocol::signal::{self, Signal};

/// A ring of one slot, and a signal that is about to wrap.
fn setting() -> (impl Fn() -> Pool<View>, impl Fn() -> Signal<View>) {
    let (ring, word) = ([(); 3].map(|()| View::sparse(mpmc::HEAD, 8)), View::new(signal::HEAD, 8));
    let (pool, signal) = (move || Pool::new(ring.clone()), move || Signal(word.clone()));
    pool().format(0);
    signal().word().store(u64::MAX - 1, Relaxed);
    (pool, signal)
}

/// The value on which the caller goes to sleep, unless its last look succeeds.
fn prepare_to_sleep(signal: &Signal<View>, look: impl FnOnce() -> bool) -> Option<u64> {
    let armed = signal.arm();
    heavy_fence();
    (!look()).then_some(armed)
}

/// A futex sleeper is safe if the word has changed, as whoever changes it then wakes all.
fn assert_woken(signal: &Signal<View>, armed: u64, notified: bool) {
    assert!(notified && signal.word().load(Relaxed) != armed, "a wake-up was lost");
}

#[test]
fn of_two_sleepy_readers_one_takes_the_message_or_both_are_woken() {
    check(3, || {
        let (pool, signal) = setting();
        let readers = [1, 3].map(|seat| {
            let (mut reader, signal) = (End::reader(pool(), seat), signal());
            thread::spawn(move || prepare_to_sleep(&signal, || reader.take(1, drop).is_some()))
        });
        let mut writer = End::writer(pool(), 0);
        let run = writer.claim(1).unwrap();
        writer.publish(run);
        let notified = signal().notify();
        if let [Some(first), Some(second)] = readers.map(|reader| reader.join().unwrap()) {
            assert_woken(&signal(), first, notified);
            assert_woken(&signal(), second, notified);
        }
    });
}

#[test]
fn a_sleepy_writer_gets_the_freed_slot_or_is_woken() {
    check(4, || {
        let (pool, signal) = setting();
        let (mut writer, mut reader) = (End::writer(pool(), 0), End::reader(pool(), 1));
        let run = writer.claim(1).unwrap();
        writer.publish(run);
        let notifier = signal();
        let reader = thread::spawn(move || {
            let run = reader.take(1, drop).unwrap();
            reader.free(run);
            notifier.notify()
        });
        let asleep = prepare_to_sleep(&signal(), || writer.claim(1).is_some());
        let notified = reader.join().unwrap();
        if let Some(armed) = asleep {
            assert_woken(&signal(), armed, notified);
        }
    });
}

#[test]
fn a_later_sleeper_does_not_hide_a_notification() {
    check(4, || {
        let (_, signal) = setting();
        let armed = signal().arm();
        let later = signal();
        let later = thread::spawn(move || later.arm());
        let notified = signal().notify();
        later.join().unwrap();
        assert_woken(&signal(), armed, notified);
    });
}

#[test]
fn a_sleeper_on_a_descriptor_sees_the_message_or_is_written_to() {
    check(4, || {
        let (pool, signal) = setting();
        let (mut writer, notifier) = (End::writer(pool(), 0), signal());
        let writer = thread::spawn(move || {
            let run = writer.claim(1).unwrap();
            writer.publish(run);
            notifier.notify().then(|| notifier.take_address(1)).flatten()
        });
        signal().leave_address(1, 77);
        let asleep =
            prepare_to_sleep(&signal(), || End::reader(pool(), 1).may_have_message()).is_some();
        assert!(writer.join().unwrap() == Some(77) || !asleep, "a wake-up was lost");
    });
}

/// Its news may be stale, and no later notifier will find the signal armed.
#[test]
fn whoever_disarms_the_signal_finds_the_sleepers_address() {
    check(4, || {
        let (_, signal) = setting();
        let sleeper = signal();
        let sleeper = thread::spawn(move || {
            sleeper.leave_address(1, 77);
            sleeper.arm();
        });
        assert!(!signal().notify() || signal().take_address(1) == Some(77));
        sleeper.join().unwrap();
    });
}
