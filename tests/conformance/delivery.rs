//! Every byte arrives, once, and in the order sent.

use nearwire::TransportKind;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::prelude::*;

#[apply(everywhere)]
fn every_length_reaches_every_rank_and_the_sender_itself(job: Job) {
    let local = job.is_local();
    job.all(3, |ep| {
        let (me, size) = (ep.rank(), ep.size());
        assert_eq!(ep.transport(me)?, None);
        assert_eq!(ep.provider()?.is_none(), local);
        if me == Rank(0) {
            assert_eq!(ep.transport(Rank(2))? == Some(TransportKind::Shm), local);
        }
        for (distance, len) in (0..size).flat_map(|distance| LENGTHS.map(|len| (distance, len))) {
            let (to, from) =
                (Rank((me.0 + distance) % size), Rank((me.0 + size - distance) % size));
            let (tag, mut buffer) = (Tag(u64::MAX - len as u64), vec![0u8; len + 5]);
            let data = payload(me.index() + len, len);
            let status = ep.send_recv(to, tag, &data, from, tag, &mut buffer)?;
            assert_eq!(status, Status { source: from, tag, len });
            assert_payload(&buffer[..len], from.index() + len, len);
            assert_eq!(buffer[len..], [0; 5]);
        }
        Ok(())
    });
}

#[apply(everywhere)]
fn messages_of_every_length_wait_for_a_late_receive(job: Job) {
    job.pair(
        |ep, to| {
            for (nth, len) in LENGTHS.into_iter().enumerate() {
                post(ep, to, Tag(nth as u64), payload(nth, len));
            }
            signal(ep, to)
        },
        |ep, from| {
            hear(ep, from)?;
            let mut last_first = LENGTHS.into_iter().enumerate().rev();
            last_first.try_for_each(|(nth, len)| expect(ep, from, Tag(nth as u64), nth, len))
        },
    );
}

/// Over TCP, receives that wait for their messages have the next payload sent ahead of its match.
#[apply(everywhere)]
fn a_long_message_arrives_whole_though_its_receive_is_late_or_short_for_once(job: Job) {
    let lens = [64 * KIB + 1, 300 * KIB, MIB + 3].into_iter();
    let cases = || lens.clone().flat_map(|len| (0..20).map(move |nth| (nth, len))).enumerate();
    job.pair(
        |ep, to| {
            for (seed, (_, len)) in cases() {
                hear(ep, to)?;
                let mut send = ep.start_send(to, DATA, payload(seed, len));
                signal(ep, to)?;
                ep.wait(&mut send)?;
            }
            Ok(())
        },
        |ep, from| {
            for (seed, (nth, len)) in cases() {
                let (is_late, room) = (nth % 10 == 4, if nth % 10 == 9 { len / 2 } else { len });
                let early = (!is_late).then(|| ep.start_recv(from, DATA, vec![0u8; room]));
                signal(ep, from)?;
                hear(ep, from)?;
                let mut receive = early.unwrap_or_else(|| ep.start_recv(from, DATA, vec![0; room]));
                let outcome = ep.wait(&mut receive);
                assert_eq!(matches!(outcome, Err(Error::Truncated { .. })), room < len);
                assert_payload(receive.buffer().unwrap(), seed, room);
            }
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn short_and_large_messages_keep_their_order_behind_a_full_ring(job: Job) {
    const FILLERS: usize = 6000;
    let len = |nth: usize| if nth < FILLERS { 1000 } else { [8, LARGE][nth % 2] };
    let count = FILLERS + 12;
    job.pair(
        |ep, to| {
            cue::poll_until(ep, "the receiver has stopped polling")?;
            let mut sends: Vec<_> =
                (0..count).map(|nth| ep.start_send(to, DATA, payload(nth, len(nth)))).collect();
            assert!(sends[FILLERS - 1].buffer().is_none(), "the ring must be full");
            cue::give("all are queued");
            // These find room as the receiver drains the ring, and must not pass the backlog.
            (count..count + 100).try_for_each(|nth| ep.send(to, DATA, &payload(nth, 8)))?;
            ep.wait_all(&mut sends, None).map(drop)
        },
        |ep, from| {
            cue::give("the receiver has stopped polling");
            cue::take("all are queued");
            (0..count).try_for_each(|nth| expect(ep, from, DATA, nth, len(nth)))?;
            (count..count + 100).try_for_each(|nth| expect(ep, from, DATA, nth, 8))
        },
    );
}

#[apply(on_each_transport)]
fn short_blocking_sends_complete_head_to_head(job: Job) {
    let both = |ep: &mut Endpoint, peer| {
        for _ in 0..40 {
            (0..40).try_for_each(|nth| ep.send(peer, DATA, &payload(nth, 64 * KIB)))?;
            (0..40).try_for_each(|nth| expect(ep, peer, DATA, nth, 64 * KIB))?;
        }
        Ok(())
    };
    job.pair(both, both);
}

#[apply(on_each_transport)]
fn a_completed_send_arrives_though_its_sender_never_polls_again(job: Job) {
    job.pair(
        |ep, to| {
            for len in LENGTHS.into_iter().chain([32 * MIB]) {
                (0..3).try_for_each(|nth| ep.send(to, DATA, &payload(nth, len)))?;
                cue::take("they arrived");
            }
            Ok(())
        },
        |ep, from| {
            for len in LENGTHS.into_iter().chain([32 * MIB]) {
                (0..3).try_for_each(|nth| expect(ep, from, DATA, nth, len))?;
                cue::give("they arrived");
            }
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_message_longer_than_its_receive_fills_the_buffer_and_no_more(job: Job) {
    let cases = || {
        let rooms = |len: usize| [0, len / 2, len - 1].map(|room| (len, room));
        LENGTHS[1..].iter().copied().flat_map(rooms).flat_map(|it| [(it, true), (it, false)])
    };
    job.pair(
        |ep, to| {
            for ((len, _), _) in cases() {
                hear(ep, to)?;
                ep.send(to, DATA, &payload(len, len))?;
            }
            ep.send(to, DATA, &payload(0, 100))
        },
        |ep, from| {
            for ((len, room), posted_first) in cases() {
                let mut buffer = vec![0xee_u8; len];
                let outcome = if posted_first {
                    ep.scope(|s| {
                        s.recv(from, DATA, &mut buffer[..room])?;
                        s.send(from, SIGNAL, b"")
                    })
                    .map(drop)
                } else {
                    signal(ep, from)?;
                    ep.probe(from, DATA)?;
                    ep.recv(from, DATA, &mut buffer[..room]).map(drop)
                };
                let status = Status { source: from, tag: DATA, len };
                assert_eq!(outcome, Err(Error::Truncated { status, capacity: room }));
                assert_payload(&buffer[..room], len, room);
                assert!(buffer[room..] == vec![0xee; len - room]);
            }
            expect(ep, from, DATA, 0, 100)
        },
    );
}

#[apply(everywhere)]
fn new_memory_at_an_old_address_sends_its_new_bytes(job: Job) {
    /// New pages, in place of those at `address` unless that is null.
    fn remap(address: *mut u8) -> *mut u8 {
        let fixed = if address.is_null() { MapFlags::empty() } else { MapFlags::FIXED };
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | fixed);
        // SAFETY: only pages that this function mapped are replaced, and nothing borrows them.
        unsafe { mmap_anonymous(address.cast(), LARGE, access, flags) }.unwrap().cast()
    }
    fn rounds(mut round: impl FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
        let mut address = std::ptr::null_mut();
        (0..4).try_for_each(|nth| {
            address = remap(address);
            // SAFETY: the pages were just mapped, and the borrow ends before they are replaced.
            round(nth, unsafe { std::slice::from_raw_parts_mut(address, LARGE) })
        })
    }
    job.pair(
        |ep, to| {
            rounds(|nth, memory| {
                memory.copy_from_slice(&payload(nth, LARGE));
                ep.send(to, DATA, memory)
            })
        },
        |ep, from| {
            rounds(|nth, memory| {
                ep.recv(from, DATA, memory).map(|_| assert_payload(memory, nth, LARGE))
            })
        },
    );
}

#[apply(on_each_transport)]
#[ignore = "needs 9 GiB of memory"]
fn a_message_of_over_4_gib_arrives_whole(job: Job) {
    const LEN: usize = (4 << 30) + 12_345;
    job.pair(
        |ep, to| ep.send(to, DATA, &payload(1, LEN)),
        |ep, from| expect(ep, from, DATA, 1, LEN),
    );
}
