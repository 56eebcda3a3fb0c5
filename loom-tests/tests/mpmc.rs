//! The MPMC ring, in two slots, starting a lap before its positions wrap.
//!
//! Nobody spins: each thread makes a few attempts, and the end of the model accounts for every
//! message and every slot.

use std::cell::RefCell;
use std::rc::Rc;

use loom::cell::Cell;
use loom::thread::{self, JoinHandle};
use loom_tests::{View, check};
use shm_ring::protocol::mpmc::{HEAD, Pool, Reader, Writer, body_size};

const SLOTS: usize = 2;
/// The writes of a send that meets no rival: claim, length, offer, entry, hint.
const SEND_WRITES: usize = 5;
/// The writes of a receive: take, hint, free.
const RECV_WRITES: usize = 3;

/// A message is its writer's seat times 10, plus a serial number. It is sent as the length too.
type Message = usize;

#[derive(Clone)]
struct Ring {
    view: View,
    /// loom cells, so that a race on a payload fails the model.
    payloads: Rc<[Cell<Message>; SLOTS]>,
    /// Unknown to loom, so they order nothing.
    sent: Rc<RefCell<Vec<Message>>>,
    received: Rc<RefCell<Vec<Message>>>,
}

impl Ring {
    fn new() -> Self {
        let view = View::new(HEAD, body_size(SLOTS));
        Pool::new(view.clone()).format(u64::MAX);
        Self { view, payloads: Rc::default(), sent: Rc::default(), received: Rc::default() }
    }

    fn pool(&self) -> Pool<View> {
        Pool::new(self.view.clone())
    }

    fn spawn<R: 'static>(&self, work: impl FnOnce(Self) -> R + 'static) -> JoinHandle<R> {
        let ring = self.clone();
        thread::spawn(move || work(ring))
    }

    fn run_mortal(&self, writes: usize, work: impl FnOnce(Self)) -> bool {
        self.view.run_mortal(writes, |view| work(Self { view, ..self.clone() })).is_some()
    }

    fn send(&self, seat: u32, attempts: usize) -> usize {
        let mut writer = Writer::new(self.pool(), seat);
        let messages = (0..attempts).map(|serial| seat as usize * 10 + serial);
        messages.filter(|&message| self.send_one(&mut writer, message)).count()
    }

    fn send_one(&self, writer: &mut Writer<View>, message: Message) -> bool {
        let Some(slot) = writer.claim() else { return false };
        self.payloads[slot].set(message);
        writer.publish(slot, message);
        self.sent.borrow_mut().push(message);
        true
    }

    fn recv(&self, seat: u32, attempts: usize) -> Vec<Message> {
        self.recv_with(&mut Reader::new(self.pool(), seat), attempts)
    }

    fn recv_with(&self, reader: &mut Reader<View>, attempts: usize) -> Vec<Message> {
        let mut taken: Vec<Message> = Vec::new();
        for _ in 0..attempts {
            let Some((slot, message)) = reader.take() else { continue };
            assert_eq!(self.payloads[slot].get(), message, "torn");
            assert!(taken.iter().all(|&m| m / 10 != message / 10 || m < message), "out of order");
            taken.push(message);
            self.received.borrow_mut().push(message);
            reader.pool().free(slot);
        }
        taken
    }

    /// Drains the ring. No message came twice, at most `may_lose` are missing, and no slot is.
    fn audit(&self, may_lose: usize) {
        self.recv(9, SLOTS);
        let (sent, mut received) = (self.sent.take(), self.received.take());
        received.sort_unstable();
        assert!(received.is_sorted_by(|a, b| a < b), "taken twice: {received:?}");
        let lost = sent.iter().filter(|message| !received.contains(message)).count();
        assert!(lost <= may_lose, "sent {sent:?}, received {received:?}");
        assert_eq!(self.send(8, SLOTS + 1), SLOTS, "the capacity has changed");
        assert_eq!(self.recv(9, SLOTS + 1), [80, 81]);
    }
}

fn join_all<R>(threads: impl IntoIterator<Item = JoinHandle<R>>) {
    threads.into_iter().for_each(|thread| _ = thread.join().unwrap());
}

#[test]
fn two_writers_and_a_reader() {
    check(2, || {
        let ring = Ring::new();
        let writers = [ring.spawn(|ring| ring.send(2, 2)), ring.spawn(|ring| ring.send(4, 1))];
        ring.recv(1, 2);
        join_all(writers);
        ring.audit(0);
    });
}

#[test]
fn a_writer_and_two_readers() {
    check(2, || {
        let ring = Ring::new();
        let readers = [ring.spawn(|ring| ring.recv(1, 2)), ring.spawn(|ring| ring.recv(3, 1))];
        ring.send(2, 3);
        join_all(readers);
        ring.audit(0);
    });
}

#[test]
fn ends_that_were_lapped_catch_up() {
    check(1, || {
        let ring = Ring::new();
        let (mut writer, mut reader) = (Writer::new(ring.pool(), 4), Reader::new(ring.pool(), 3));
        let busy = ring.spawn(|ring| {
            for seat in [0, 2, 6] {
                ring.send(seat, 1);
                ring.recv(1, 1);
            }
        });
        ring.send_one(&mut writer, 40);
        ring.recv_with(&mut reader, 1);
        busy.join().unwrap();
        ring.audit(0);
    });
}

#[test]
fn the_ring_is_not_empty_to_one_who_has_just_sent() {
    check(2, || {
        let ring = Ring::new();
        let rival = ring.spawn(|ring| ring.send(2, 1));
        assert_eq!(ring.send(4, 1), 1);
        assert_eq!(ring.recv(1, 1).len(), 1);
        rival.join().unwrap();
        ring.audit(0);
    });
}

#[test]
fn a_writer_stopped_at_any_step_blocks_nobody() {
    for writes in 0..SEND_WRITES {
        check(2, move || {
            let ring = Ring::new();
            let stopped =
                ring.spawn(move |ring| ring.run_mortal(writes, |ring| _ = ring.send(2, 1)));
            for seat in [4, 6] {
                assert_eq!(ring.send(seat, 1), 1);
                assert!(ring.recv(1, 2).contains(&(seat as usize * 10)));
            }
            assert!(!stopped.join().unwrap());
        });
    }
}

#[test]
fn a_reader_stopped_at_any_step_blocks_nobody() {
    for writes in 0..RECV_WRITES {
        check(2, move || {
            let ring = Ring::new();
            ring.send(2, 1);
            let stopped =
                ring.spawn(move |ring| ring.run_mortal(writes, |ring| _ = ring.recv(3, 1)));
            for seat in [4, 6, 8] {
                ring.recv(1, 1);
                assert_eq!(ring.send(seat, 1), 1);
            }
            stopped.join().unwrap();
        });
    }
}

/// Live traffic races with a victim and its heir, and then, more finely, with the heir alone. One
/// thread plays both, as the kernel's lock orders them.
fn check_death(writes: usize, seat: u32, may_lose: usize, victim: fn(Ring)) {
    for (preemptions, dies_in_traffic) in [(1, true), (2, false)] {
        check(preemptions, move || {
            let ring = Ring::new();
            ring.send(0, 1);
            let mut writer = Writer::new(ring.pool(), 4);
            let mut reader = Reader::new(ring.pool(), 1);
            if !dies_in_traffic {
                ring.run_mortal(writes, victim);
            }
            let heir = ring.spawn(move |ring| {
                if dies_in_traffic {
                    ring.run_mortal(writes, victim);
                }
                ring.pool().reclaim(seat);
            });
            for message in [40, 41] {
                ring.recv_with(&mut reader, 1);
                ring.send_one(&mut writer, message);
            }
            heir.join().unwrap();
            ring.audit(may_lose);
        });
    }
}

#[test]
fn a_writer_that_dies_at_any_step_costs_no_message_and_no_slot() {
    // Three more writes cover a retry.
    for writes in 0..=SEND_WRITES + 3 {
        check_death(writes, 2, 0, |ring| _ = ring.send(2, 1));
    }
}

#[test]
fn a_reader_that_dies_at_any_step_costs_only_the_message_that_it_took() {
    for writes in 0..=RECV_WRITES + 1 {
        check_death(writes, 3, 1, |ring| _ = ring.recv(3, 1));
    }
}

#[test]
fn recovery_of_several_slots_survives_being_killed() {
    for writes in 0..SLOTS {
        check(2, move || {
            let ring = Ring::new();
            let mut victim = Writer::new(ring.pool(), 2);
            while victim.claim().is_some() {}
            let heirs = ring.spawn(move |ring| {
                assert!(!ring.run_mortal(writes, |ring| ring.pool().reclaim(2)));
                ring.pool().reclaim(2);
                ring.send(2, 1);
            });
            ring.send(4, 2);
            heirs.join().unwrap();
            ring.audit(0);
        });
    }
}
