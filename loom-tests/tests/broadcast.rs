//! The broadcast ring, with room for one message: joining, lapping, pinning, and successors.
//!
//! A message is its position. Slots are loom cells, so a write to one that is being read fails the
//! model. Nobody spins.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread::{self, JoinHandle};
use loom_tests::{View, check, check_each_death, run_mortal};
use shm_ring::protocol::broadcast::{Reader, Start, Writer, body_size};
use shm_ring::protocol::packed::{Geometry, HEAD};
use shm_ring::protocol::roster::{self, Roster, Side};

const GEOMETRY: Geometry = Geometry { slots: 2, step: 1, copies: true };
const LOSSY: bool = true;
const HOLDING: bool = false;

#[derive(Clone)]
struct Ring {
    /// The ring, the roster and two cursors.
    views: [View; 4],
    /// Two in the lap, and a spare for each cursor.
    slots: Rc<[Cell<u64>; 4]>,
    lossy: bool,
    /// For each cursor, the message after the last that was handed out. Unknown to loom.
    handed_out: Rc<[std::cell::Cell<u64>; 2]>,
}

impl Ring {
    fn new(lossy: bool) -> Self {
        let sizes = [(HEAD, body_size(GEOMETRY)), (roster::HEAD, 4 * 8), (HEAD, 0), (HEAD, 0)];
        let views = sizes.map(|(head, body)| View::new(head, body));
        let ring = Self { views, slots: Rc::default(), lossy, handed_out: Rc::default() };
        assert_eq!(ring.roster().candidates(Side::Consumer).count(), 2);
        ring
    }

    fn roster(&self) -> Roster<View> {
        Roster(self.views[1].clone())
    }

    fn spawn<R: 'static>(&self, work: impl FnOnce(Self) -> R + 'static) -> JoinHandle<R> {
        let ring = self.clone();
        thread::spawn(move || work(ring))
    }

    fn dies(&self, writes: usize, work: impl FnOnce(Self)) -> bool {
        run_mortal(&self.views, writes, |views| work(Self { views, ..self.clone() })).is_none()
    }

    /// As a new writer, makes some attempts to send. Returns how many succeeded.
    fn send(&self, attempts: usize) -> usize {
        let (ring, cursors) = (self.views[0].clone(), self.views[2..].to_vec());
        let mut writer = Writer::new(ring, cursors, self.roster(), GEOMETRY, self.lossy);
        let mut attempt = || {
            let run =
                writer.claim(1).or_else(|| (writer.look() > 0).then(|| writer.claim(1))?)?;
            self.slots[run.slot].set(writer.position());
            writer.publish(1, None);
            Some(())
        };
        (0..attempts).filter_map(|_| attempt()).count()
    }

    fn join(&self, index: usize, start: Start) -> Reader<View> {
        let seat = 2 * index as u32 + 1;
        self.roster().join(seat);
        let (ring, cursor) = (self.views[0].clone(), self.views[2 + index].clone());
        let reader = Reader::new(ring, cursor, GEOMETRY, self.lossy, start);
        self.roster().settle(seat);
        reader
    }

    /// Makes some attempts to receive. Returns each message, and how many were missed before it.
    fn recv(&self, index: usize, reader: &mut Reader<View>, attempts: usize) -> Vec<(u64, u64)> {
        let mut attempt = || {
            reader.look();
            let run = reader.take(1)?;
            let (message, packed) = (self.slots[run.slot].get(), reader.packed());
            assert_eq!(message, packed.position(), "the slot has been reused");
            let is_repeat = message < self.handed_out[index].replace(message + 1);
            assert!(!is_repeat || packed.redelivered() > 0, "it came again unmarked");
            let missed = packed.missed();
            reader.release(1);
            Some((message, missed))
        };
        (0..attempts).filter_map(|_| attempt()).collect()
    }
}

/// Every message up to `sent` was either received or counted as missed.
fn assert_accounted_for(received: &[(u64, u64)], sent: usize) {
    let accounted: u64 = received.iter().map(|(_, missed)| 1 + missed).sum();
    assert_eq!(accounted, sent as u64, "received {received:?}");
}

#[test]
fn readers_that_hold_the_writer_back_each_get_everything() {
    check(2, || {
        let ring = Ring::new(HOLDING);
        let (mut first, mut second) = (ring.join(0, Start::Next), ring.join(1, Start::Next));
        let writer = ring.spawn(|ring| ring.send(3));
        let mut received = [ring.recv(0, &mut first, 1), ring.recv(1, &mut second, 2)];
        let sent = writer.join().unwrap() as u64;
        received[0].extend(ring.recv(0, &mut first, 3));
        received[1].extend(ring.recv(1, &mut second, 3));
        let all: Vec<_> = (0..sent).map(|message| (message, 0)).collect();
        assert_eq!(received, [all.clone(), all]);
    });
}

#[test]
fn a_reader_that_joins_in_full_flow_is_not_overwritten() {
    for start in [Start::Next, Start::Resume] {
        check(2, move || {
            let ring = Ring::new(HOLDING);
            ring.send(1);
            let writer = ring.spawn(|ring| ring.send(2));
            let mut reader = ring.join(0, start);
            let mut received = ring.recv(0, &mut reader, 1);
            let sent = 1 + writer.join().unwrap();
            assert!(reader.packed().position() <= sent as u64, "it began past the end");
            received.extend(ring.recv(0, &mut reader, 3));
            if start == Start::Resume {
                assert_accounted_for(&received, sent);
            }
        });
    }
}

#[test]
fn a_reader_that_the_writer_has_counted_gets_the_next_message() {
    check(3, || {
        let ring = Ring::new(HOLDING);
        let joiner = ring.spawn(|ring| ring.join(0, Start::Next));
        let is_counted = ring.roster().settled(Side::Consumer) == 1;
        ring.send(1);
        let received = ring.recv(0, &mut joiner.join().unwrap(), 1);
        assert!(!is_counted || received == [(0, 0)]);
    });
}

#[test]
fn a_casual_reader_that_dies_at_any_step_leaves_nothing_to_a_numbered_one() {
    check_each_death(2, |writes| {
        let ring = Ring::new(HOLDING);
        ring.send(2);
        let died = ring.dies(writes, |ring| _ = ring.join(0, Start::Next));
        let writer = ring.spawn(|ring| ring.send(2));
        let mut reader = ring.join(0, Start::Resume);
        let mut received = ring.recv(0, &mut reader, 1);
        let sent = 2 + writer.join().unwrap();
        received.extend(ring.recv(0, &mut reader, 3));
        assert_accounted_for(&received, sent);
        died
    });
}

#[test]
fn a_writer_laps_a_lossy_reader_without_touching_what_it_reads() {
    check(2, || {
        let ring = Ring::new(LOSSY);
        let mut reader = ring.join(0, Start::Next);
        ring.send(1);
        let writer = ring.spawn(|ring| assert_eq!(ring.send(3), 3));
        let mut received = ring.recv(0, &mut reader, 2);
        writer.join().unwrap();
        received.extend(ring.recv(0, &mut reader, 3));
        assert_accounted_for(&received, 4);
    });
}

#[test]
fn a_lossy_writer_that_dies_at_any_step_leaves_pinned_slots_alone() {
    check_each_death(1, |writes| {
        let ring = Ring::new(LOSSY);
        let (mut stopped, mut reader) = (ring.join(0, Start::Next), ring.join(1, Start::Next));
        ring.send(1);
        stopped.look();
        let pinned = stopped.take(1).unwrap().slot;
        let writers = ring.spawn(move |ring| {
            let died = ring.dies(writes, |ring| _ = ring.send(2));
            assert_eq!(ring.send(2), 2);
            died
        });
        ring.recv(1, &mut reader, 2);
        let died = writers.join().unwrap();
        assert_eq!(ring.slots[pinned].get(), 0);
        died
    });
}

/// A numbered reader dies, is buried, and is succeeded, all beside a writer.
fn reader_dies(lossy: bool, writes: usize) -> bool {
    let ring = Ring::new(lossy);
    ring.send(1);
    let readers = ring.spawn(move |ring| {
        let died = ring.dies(writes, |ring| _ = ring.recv(0, &mut ring.join(0, Start::Resume), 1));
        ring.roster().leave_unless(1, || false);
        ring.recv(0, &mut ring.join(0, Start::Resume), 1);
        ring.roster().leave(1);
        died
    });
    let sent = 1 + ring.send(2);
    let died = readers.join().unwrap();
    assert_eq!(ring.send(3), 3, "the departed hold the writer back");
    let last = ring.recv(0, &mut ring.join(0, Start::Resume), 1);
    assert_eq!(last[0].0, sent as u64 + 2);
    died
}

#[test]
fn a_reader_that_dies_at_any_step_holds_nobody_back_and_is_succeeded() {
    check_each_death(1, |writes| reader_dies(HOLDING, writes));
    check_each_death(1, |writes| reader_dies(LOSSY, writes));
}

#[test]
fn a_holding_writer_that_dies_at_any_step_costs_no_message() {
    check_each_death(1, |writes| {
        let ring = Ring::new(HOLDING);
        let mut reader = ring.join(0, Start::Next);
        let writers = ring.spawn(move |ring| {
            let died = ring.dies(writes, |ring| _ = ring.send(2));
            ring.send(2);
            died
        });
        let mut received = ring.recv(0, &mut reader, 2);
        let died = writers.join().unwrap();
        received.extend(ring.recv(0, &mut reader, 3));
        assert!(
            received.len() >= 2
                && received.iter().copied().eq((0..).map(|i| (i, 0)).take(received.len()))
        );
        died
    });
}
