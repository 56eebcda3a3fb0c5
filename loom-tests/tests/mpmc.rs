//! The MPMC ring, in two slots, starting a lap before its positions wrap.
//!
//! Nobody spins: each thread makes a few attempts, and the end of the model accounts for every
//! message and every slot.

use std::cell::RefCell;
use std::rc::Rc;

use loom::cell::Cell;
use loom::thread::{self, JoinHandle};
use loom_tests::{View, check, check_each_death, run_mortal};
use shm_ring::protocol::mpmc::{End, HEAD, Pool};

const SLOTS: usize = 2;
/// The writes of a send that meets no rival: claim, hint, offer, entry, hint.
const SEND_WRITES: usize = 5;
/// The writes of a receive, which are the same with the queues exchanged.
const RECV_WRITES: usize = 5;

/// A message is its writer's seat times 10, plus a serial number.
type Message = usize;

#[derive(Clone)]
struct Ring {
    views: [View; 3],
    /// loom cells, so that a race on a payload fails the model.
    payloads: Rc<[Cell<Message>; SLOTS]>,
    /// Unknown to loom, so they order nothing.
    sent: Rc<RefCell<Vec<Message>>>,
    received: Rc<RefCell<Vec<Message>>>,
    redelivered: Rc<RefCell<Vec<Message>>>,
}

impl Ring {
    fn new() -> Self {
        let views = [(); 3].map(|()| View::sparse(HEAD, SLOTS * 8));
        Pool::new(views.clone()).format(u64::MAX);
        let [sent, received, redelivered] = Default::default();
        Self { views, payloads: Rc::default(), sent, received, redelivered }
    }

    /// Writers have the even seats.
    fn end(&self, seat: u32) -> End<View> {
        let new = if seat.is_multiple_of(2) { End::writer } else { End::reader };
        new(Pool::new(self.views.clone()), seat)
    }

    fn spawn<R: 'static>(&self, work: impl FnOnce(Self) -> R + 'static) -> JoinHandle<R> {
        let ring = self.clone();
        thread::spawn(move || work(ring))
    }

    fn run_mortal(&self, writes: usize, work: impl FnOnce(Self)) -> bool {
        run_mortal(&self.views, writes, |views| work(Self { views, ..self.clone() })).is_some()
    }

    fn send(&self, seat: u32, attempts: usize) -> usize {
        let mut writer = self.end(seat);
        let messages = (0..attempts).map(|serial| seat as usize * 10 + serial);
        messages.filter(|&message| self.send_one(&mut writer, message)).count()
    }

    fn send_one(&self, writer: &mut End<View>, message: Message) -> bool {
        let Some(run) = writer.claim(1) else { return false };
        self.payloads[run.slot].set(message);
        writer.publish(run);
        self.sent.borrow_mut().push(message);
        true
    }

    fn recv(&self, seat: u32, attempts: usize) -> Vec<Message> {
        self.recv_with(&mut self.end(seat), attempts)
    }

    fn recv_with(&self, reader: &mut End<View>, attempts: usize) -> Vec<Message> {
        let mut taken: Vec<Message> = Vec::new();
        for _ in 0..attempts {
            let Some(run) = reader.take(1, drop) else { continue };
            let message = self.payloads[run.slot].get();
            if reader.took_redelivered() {
                self.redelivered.borrow_mut().push(message);
            } else {
                assert!(
                    taken.iter().all(|&m| m / 10 != message / 10 || m < message),
                    "out of order"
                );
                taken.push(message);
                self.received.borrow_mut().push(message);
            }
            reader.free(run);
        }
        taken
    }

    /// Drains the ring. No message came twice unmarked, at most `may_lose` are missing, and no slot is.
    fn audit(&self, may_lose: usize) {
        self.recv(9, SLOTS);
        let (sent, mut received) = (self.sent.take(), self.received.take());
        received.sort_unstable();
        assert!(received.is_sorted_by(|a, b| a < b), "taken twice: {received:?}");
        received.extend(self.redelivered.take());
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
        let (mut writer, mut reader) = (ring.end(4), ring.end(3));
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
            // It may find the ring full, having seen a slot claimed and not yet seen it freed.
            let send = |ring: Ring| {
                while ring.send(2, 1) == 0 {
                    thread::yield_now()
                }
            };
            let stopped = ring.spawn(move |ring| ring.run_mortal(writes, send));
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
            let mut writer = ring.end(4);
            let mut reader = ring.end(1);
            if !dies_in_traffic {
                ring.run_mortal(writes, victim);
            }
            let heir = ring.spawn(move |ring| {
                if dies_in_traffic {
                    ring.run_mortal(writes, victim);
                }
                ring.end(seat).reclaim(false);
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
    // Each slot takes four writes.
    for writes in 0..4 * SLOTS {
        check(2, move || {
            let ring = Ring::new();
            let mut victim = ring.end(2);
            while victim.claim(1).is_some() {}
            let heirs = ring.spawn(move |ring| {
                assert!(!ring.run_mortal(writes, |ring| ring.end(2).reclaim(false)));
                ring.end(2).reclaim(false);
                ring.send(2, 1);
            });
            ring.send(4, 2);
            heirs.join().unwrap();
            ring.audit(0);
        });
    }
}

#[test]
fn runs_of_slots_are_shared_out_whole() {
    check(1, || {
        let ring = Ring::new();
        let rival = ring.spawn(|ring| (ring.send(2, 1), ring.recv(3, 1)));
        let mut end = ring.end(4);
        if let Some(run) = end.claim(SLOTS) {
            run.slots().for_each(|slot| ring.payloads[slot].set(40 + slot));
            ring.sent.borrow_mut().extend(run.slots().map(|slot| 40 + slot));
            end.publish(run);
        }
        let mut end = ring.end(1);
        if let Some(run) = end.take(SLOTS, drop) {
            let messages: Vec<_> = run.slots().map(|slot| ring.payloads[slot].get()).collect();
            ring.received.borrow_mut().extend(messages);
            end.free(run);
        }
        rival.join().unwrap();
        ring.audit(0);
    });
}

#[test]
fn with_redelivery_nothing_is_lost_though_a_reader_and_then_its_heir_die() {
    check_each_death(1, |writes| {
        let ring = Ring::new();
        ring.send(0, 1);
        let heirs = ring.spawn(move |ring| {
            // Three lives in one seat: a take, its recovery, and a whole receive.
            let lived = ring.run_mortal(writes, |ring| {
                let run = ring.end(3).take(1, drop);
                ring.end(3).reclaim(true);
                ring.recv(3, usize::from(run.is_some()));
            });
            ring.end(3).reclaim(true);
            !lived
        });
        ring.send(4, 1);
        ring.recv(1, 1);
        let died = heirs.join().unwrap();
        ring.audit(0);
        died
    });
}
