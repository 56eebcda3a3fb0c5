//! The packed SPSC ring, in two slots: batches, the copy beside the tail, and successors.
//!
//! A message is its position. Nobody spins: the end of each model drains the ring.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::Cell;
use loom::thread;
use loom_tests::{View, check, check_each_death, run_mortal};
use shm_ring::protocol::packed::{Geometry, HEAD, OWN_COPY, Reader, Writer};
use shm_ring::protocol::{Memory, Word};

const GEOMETRY: Geometry = Geometry { slots: 2, step: 1, copies: true };

#[derive(Clone)]
struct Ring {
    /// The ring and the cursor.
    views: [View; 2],
    /// loom cells, so that a race on a slot fails the model.
    slots: Rc<[Cell<u64>; 2]>,
    /// Each message that was handed out, and whether it was marked. Unknown to loom.
    received: Rc<RefCell<Vec<(u64, bool)>>>,
}

impl Ring {
    fn new() -> Self {
        let views = [(); 2].map(|()| View::new(HEAD, 0));
        Self { views, slots: Rc::default(), received: Rc::default() }
    }

    fn dies(&self, writes: usize, work: impl FnOnce(Self)) -> bool {
        run_mortal(&self.views, writes, |views| work(Self { views, ..self.clone() })).is_none()
    }

    /// As a new writer, tries to send batches of these sizes. Returns how many were ever sent.
    fn send(&self, batches: &[usize]) -> u64 {
        let [ring, cursor] = &self.views;
        let mut writer = Writer::new(ring.clone(), cursor, GEOMETRY);
        for &most in batches {
            let run = writer.claim(most).or_else(|| {
                writer.look(cursor);
                writer.claim(most)
            });
            let (Some(run), first) = (run, writer.position()) else { continue };
            run.slots().zip(first..).for_each(|(slot, message)| self.slots[slot].set(message));
            let twice = [first.to_ne_bytes(); 2];
            writer.publish(run.count, (run.count == 1).then_some(twice.as_flattened()));
        }
        writer.position()
    }

    /// As a new reader, tries to receive batches of these sizes.
    fn recv(&self, batches: &[usize]) {
        let [ring, cursor] = self.views.clone();
        let mut reader = Reader::new(ring, cursor, GEOMETRY, 0);
        for &most in batches {
            reader.look();
            let Some(run) = reader.take(most) else { continue };
            if reader.copied().is_some() {
                let copy = [0, 8].map(|at| reader.cursor().head(OWN_COPY + at).load(Relaxed));
                assert_eq!(copy, [reader.position(); 2], "a torn copy");
            }
            for (i, slot) in run.slots().enumerate() {
                let message = (self.slots[slot].get(), i < reader.redelivered());
                self.received.borrow_mut().push(message);
            }
            reader.release(run.count);
        }
    }

    /// Drains the ring. Every message came, in order, and came again only if it was marked.
    fn audit(&self) -> usize {
        self.recv(&[2, 2]);
        let (received, mut next) = (self.received.take(), 0);
        for &(message, marked) in &received {
            assert!(message == next || (message < next && marked), "received {received:?}");
            next = next.max(message + 1);
        }
        assert_eq!(next, self.send(&[]), "received {received:?}");
        assert_eq!(self.send(&[1, 1, 1]), next + 2, "the capacity has changed");
        received.iter().filter(|(_, marked)| *marked).count()
    }
}

fn check_stream(preemptions: usize, sends: &'static [usize], receives: &'static [usize]) {
    check(preemptions, move || {
        let ring = Ring::new();
        let theirs = ring.clone();
        let writer = thread::spawn(move || theirs.send(sends));
        ring.recv(receives);
        writer.join().unwrap();
        assert_eq!(ring.audit(), 0);
    });
}

#[test]
fn batches_fill_the_ring_and_wrap() {
    check_stream(3, &[2, 2, 2], &[1, 2, 2]);
}

#[test]
fn the_copy_of_a_lone_message_is_never_torn() {
    check_stream(3, &[1, 1, 1], &[1, 1]);
}

#[test]
fn a_writer_that_dies_at_any_step_is_succeeded_without_a_gap() {
    check_each_death(2, |writes| {
        let ring = Ring::new();
        let theirs = ring.clone();
        let writers = thread::spawn(move || {
            let died = theirs.dies(writes, |ring| _ = ring.send(&[1, 1]));
            theirs.send(&[1]);
            died
        });
        ring.recv(&[1, 1]);
        let died = writers.join().unwrap();
        assert_eq!(ring.audit(), 0);
        died
    });
}

#[test]
fn a_reader_that_dies_at_any_step_loses_nothing_and_repeats_only_with_a_mark() {
    check_each_death(2, |writes| {
        let ring = Ring::new();
        ring.send(&[2]);
        let theirs = ring.clone();
        let readers = thread::spawn(move || {
            let died = theirs.dies(writes, |ring| ring.recv(&[2, 1]));
            // It takes less than the first did, and dies too, so the marks must outlive it.
            theirs.dies(3, |ring| ring.recv(&[1]));
            died
        });
        ring.send(&[1, 1]);
        let died = readers.join().unwrap();
        ring.audit();
        died
    });
}
