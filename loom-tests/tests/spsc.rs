//! The SPSC ring, in four cells: publication, wrap-around, a full ring, and both sides' bells.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::Cell;
use loom::thread;
use loom_tests::{View, check, heavy_fence};
use shm_ring::protocol::doorbell::{self, Doorbell};
use shm_ring::protocol::spsc::{CELL, Extent, HEAD, Reader, Writer};
use shm_ring::protocol::{Memory, Word};

const SIZE: usize = 4 * CELL;
const SHORT: usize = 8;
const LONG: usize = CELL + 8;

/// Each cell's payload is a loom cell, so that a race on it fails the model.
type Payloads = Rc<[Cell<usize>; 4]>;

struct Sender(Writer<View>, Payloads);
struct Receiver(Reader<View>, Payloads);

fn ring() -> (Sender, Receiver) {
    let (view, payloads) = (View::new(HEAD, SIZE), Payloads::default());
    (Sender(Writer::new(view.clone()), payloads.clone()), Receiver(Reader::new(view), payloads))
}

fn bell() -> Doorbell<View> {
    Doorbell::new(View::new(doorbell::HEAD, 8), 1)
}

fn cells(offset: usize, len: usize) -> std::ops::Range<usize> {
    offset / CELL..(offset + len).div_ceil(CELL)
}

impl Sender {
    /// The payload imitates the stamp that its second cell will have in the second lap.
    fn send(&mut self, value: usize, len: usize) -> bool {
        let Some(offset) = self.0.reserve(len, 0) else { return false };
        cells(offset, len).for_each(|cell| self.1[cell].set(value));
        for start in cells(offset, len).skip(1).map(|cell| cell * CELL) {
            self.0.memory().body(start as u64).store((SIZE + start) as u64 | 1, Relaxed);
        }
        self.0.commit(len);
        true
    }
}

impl Receiver {
    /// The value and length of a message, and whether the writer must be told.
    fn recv(&mut self) -> Option<((usize, usize), bool)> {
        let Extent { offset, len } = self.0.peek().unwrap()?;
        let value = self.1[offset / CELL].get();
        cells(offset, len).for_each(|cell| assert_eq!(self.1[cell].get(), value));
        Some(((value, len), self.0.release(len)))
    }

    fn recv_up_to(&mut self, most: usize) -> Vec<(usize, usize)> {
        (0..most).filter_map(|_| self.recv()).map(|(message, _)| message).collect()
    }
}

/// Whatever found room arrives, in order, and nothing else does.
fn check_stream(lengths: &'static [usize]) {
    check(3, move || {
        let (mut sender, mut receiver) = ring();
        let writer = thread::spawn(move || {
            let messages = (1..).zip(lengths.iter().copied());
            messages.filter(|&(value, len)| sender.send(value, len)).collect::<Vec<_>>()
        });
        let mut received = receiver.recv_up_to(lengths.len() + 1);
        let sent = writer.join().unwrap();
        received.extend(receiver.recv_up_to(lengths.len()));
        assert_eq!(received, sent);
    });
}

#[test]
fn short_messages_fill_the_ring_and_wrap() {
    check_stream(&[SHORT; 6]);
}

#[test]
fn old_payload_never_passes_for_a_stamp() {
    check_stream(&[LONG, LONG, SHORT]);
}

#[test]
fn padding_is_skipped() {
    check_stream(&[LONG, SHORT, LONG, SHORT]);
}

#[test]
fn a_reader_that_goes_to_sleep_misses_no_message() {
    check(4, || {
        let ((mut sender, mut receiver), bell) = (ring(), bell());
        let ringer = bell.clone();
        let writer = thread::spawn(move || {
            let wakes = (1..=2).filter(|&value| {
                assert!(sender.send(value, SHORT));
                sender.0.reader_wants_bell() && ringer.ring(0)
            });
            wakes.count()
        });
        let (mut polling, mut received) = (false, 0);
        bell.answer(|_| polling = true);
        if polling {
            receiver.0.set_wants_bell(false);
            received = receiver.recv_up_to(1).len();
            assert_eq!(received, 1, "the bell announced a message");
            receiver.0.set_wants_bell(true);
            heavy_fence();
        }
        let asleep = (!polling || receiver.0.is_empty()) && bell.try_sleep();
        let wakes = writer.join().unwrap();
        assert!(wakes <= usize::from(asleep));
        assert!(!asleep || wakes == 1, "asleep after {received} of 2 messages");
    });
}

#[test]
fn a_writer_that_goes_to_sleep_misses_no_space() {
    check(4, || {
        let ((mut sender, mut receiver), bell) = (ring(), bell());
        while sender.send(1, SHORT) {}
        let ringer = bell.clone();
        let reader = thread::spawn(move || receiver.recv().unwrap().1 && ringer.ring(0));
        sender.0.set_wants_bell(true);
        heavy_fence();
        let asleep = !sender.0.has_room(SHORT, 0) && bell.try_sleep();
        assert_eq!(reader.join().unwrap(), asleep);
    });
}
