//! Loans under limits on address space and file size, and with holders that leave.

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::prelude::*;
use crate::seccomp;
use crate::victim::{Victim, await_death};

fn lend(ep: &mut Endpoint, to: Rank, seed: usize, len: usize) -> Result<()> {
    let mut loan = ep.loan(len)?;
    loan.copy_from_slice(&payload(seed, len));
    ep.send_loan(to, DATA, loan)
}

fn limit(resource: Resource, bytes: usize) {
    let bytes = Some(bytes as u64);
    setrlimit(resource, Rlimit { current: bytes, maximum: bytes }).unwrap();
}

fn address_space() -> usize {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    sizes.split(' ').next().unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

#[test]
fn small_loans_take_little_address_space_from_their_senders_or_their_receiver() {
    Job::new(Layout::Shm).all(8, |ep| {
        let before = address_space();
        let mut views = Vec::new();
        if ep.rank() == Rank(0) {
            views = others(ep).map(|from| ep.recv_view::<u8>(from, DATA)).collect::<Result<_>>()?;
        } else {
            lend(ep, Rank(0), 0, 64)?;
        }
        assert!(address_space() - before < 2 * MIB);
        assert!(views.iter().all(|view| view.is_in_place() && **view == payload(0, 64)));
        Ok(())
    });
}

#[test]
fn queued_loans_that_exceed_the_receivers_address_space_all_arrive_in_place() {
    const LEN: usize = 48 * MIB;
    Job::new(Layout::Shm).all(9, |ep| {
        if ep.rank() == Rank(0) {
            limit(Resource::As, address_space() + 6 * LEN);
        }
        ep.barrier(&ep.world())?;
        if ep.rank() != Rank(0) {
            let mut loan = ep.loan::<u8>(LEN)?;
            loan[LEN - 1] = ep.rank().0 as u8;
            ep.send_loan(Rank(0), DATA, loan)?;
            lend(ep, Rank(0), 1, 64)?;
            return signal(ep, Rank(0));
        }
        others(ep).try_for_each(|from| hear(ep, from))?;
        assert!(Vec::<u8>::new().try_reserve(2 * LEN).is_ok(), "the program has room of its own");
        for from in others(ep) {
            let view = ep.recv_view::<u8>(from, DATA)?;
            assert!(view.is_in_place() && view[LEN - 1] == from.0 as u8);
            assert_payload(&ep.recv_view(from, DATA)?, 1, 64);
        }
        Ok(())
    });
}

#[test]
fn a_receiver_that_can_map_nothing_gets_copies_and_returns_the_loans() {
    let lengths = [0, 64, 100 * KIB + 1, MIB];
    Job::new(Layout::Shm).set("NEARWIRE_LOAN_POOL", "1MiB").pair(
        |ep, to| {
            hear(ep, to)?;
            for len in lengths {
                (0..3).try_for_each(|seed| lend(ep, to, seed, len))?;
            }
            ep.loan::<u8>(MIB).map(drop)
        },
        |ep, from| {
            seccomp::refuse(libc::SYS_mmap, libc::ENOMEM);
            signal(ep, from)?;
            for len in lengths {
                let mut buffer = vec![0u8; len];
                ep.peek(from, DATA, &mut buffer[..len / 2])?;
                assert_eq!(buffer[..len / 2], payload(0, len)[..len / 2]);
                ep.recv(from, DATA, &mut buffer)?;
                assert_payload(&buffer, 0, len);
                expect(ep, from, DATA, 1, len)?;
                let view = ep.recv_view(from, DATA)?;
                assert!(!view.is_in_place());
                assert_payload(&view, 2, len);
            }
            Ok(())
        },
    );
}

#[test]
fn a_loan_too_large_to_map_or_to_copy_stays_for_a_receive_that_brings_a_buffer() {
    const LEN: usize = 100 * MIB;
    Job::new(Layout::Shm).pair(
        |ep, to| {
            hear(ep, to)?;
            let mut loan = ep.loan::<u8>(LEN)?;
            loan[LEN - 1] = 7;
            ep.send_loan(to, DATA, loan)
        },
        |ep, from| {
            let mut buffer = vec![0u8; LEN];
            limit(Resource::As, address_space() + 8 * MIB);
            signal(ep, from)?;
            assert_fails!(ep.recv_view::<u8>(from, DATA), Error::System(_), "cannot allocate");
            ep.recv(from, DATA, &mut buffer)?;
            assert_eq!(buffer[LEN - 1], 7);
            Ok(())
        },
    );
}

#[test]
fn a_sender_that_is_refused_a_mapping_gets_an_error_and_keeps_its_pool() {
    Job::new(Layout::Shm).all(1, |ep| {
        limit(Resource::As, address_space() + 64 * MIB);
        for _ in 0..4 {
            assert_fails!(ep.try_loan::<u8>(200 * MIB), Error::System(_), "bytes of shared memory");
        }
        ep.try_loan::<u8>(40 * MIB).map(drop)
    });
}

#[test]
fn whole_pools_are_lent_under_a_file_size_limit_that_only_just_holds_them() {
    Job::new(Layout::Shm).set("NEARWIRE_LOAN_POOL", "8MiB").run_unjoined(2, &[], || {
        limit(Resource::Fsize, 21 * MIB);
        let mut ep = Endpoint::from_env()?;
        if ep.rank() == Rank(0) {
            // It has no address space to spare, and a write through the descriptor would kill it.
            limit(Resource::Fsize, MIB);
            limit(Resource::As, address_space() + 64 * MIB);
        }
        let peer = Rank(1 - ep.rank().0);
        for seed in 0..3 {
            lend(&mut ep, peer, seed, 8 * MIB)?;
            expect(&mut ep, peer, DATA, seed, 8 * MIB)?;
        }
        ep.close()
    });
}

#[test]
fn what_a_dead_rank_held_or_had_just_returned_is_lent_again_once() {
    const LEN: usize = 100 * KIB;
    Job::new(Layout::Shm).set("NEARWIRE_LOAN_POOL", "1MiB").run(3, &[2], |mut ep| {
        let ranks = Victim::all(&mut ep)?;
        if ep.rank() == Rank(0) {
            (0..10).try_for_each(|nth| lend(&mut ep, Rank(1 + nth as u32 % 2), nth, LEN))?;
            hear(&mut ep, Rank(2))?;
            ranks[2].kill();
            let mut large = ep.try_loan::<u8>(4 * LEN)?;
            large.fill(0);
            let mut small = ep.try_loan::<u8>(LEN)?;
            small.fill(1);
            assert!(!large.contains(&1));
            assert_fails!(ep.try_loan::<u8>(LEN), Error::PoolExhausted { .. });
            return signal(&mut ep, Rank(1));
        }
        let views = (0..5).map(|_| ep.recv_view(Rank(0), DATA));
        let mut views = views.collect::<Result<Vec<_>>>()?;
        if ep.rank() == Rank(2) {
            views.truncate(3);
            signal(&mut ep, Rank(0))?;
            return await_death(&mut ep);
        }
        hear(&mut ep, Rank(0))?;
        views.iter().enumerate().for_each(|(nth, view)| assert_payload(view, 2 * nth, LEN));
        Ok(())
    });
}

#[test]
fn loans_of_mixed_sizes_settle_down_to_no_allocation_mapping_or_commit() {
    fn rounds(ep: &mut Endpoint) -> Result<()> {
        let peer = Rank(1 - ep.rank().0);
        for len in [8, 3 * KIB, 64, 2 * MIB, 100 * KIB].into_iter().cycle().take(1000) {
            ep.loan::<u8>(len).and_then(|loan| ep.send_loan(peer, DATA, loan))?;
            ep.recv_view::<u8>(peer, DATA)?;
            signal(ep, peer)?;
            hear(ep, peer)?;
        }
        Ok(())
    }
    Job::new(Layout::Shm).all(2, |ep| {
        rounds(ep)?;
        for call in [libc::SYS_mmap, libc::SYS_fallocate, libc::SYS_pread64] {
            seccomp::refuse(call, libc::ENOMEM);
        }
        let before = usage::allocations();
        rounds(ep)?;
        assert_eq!(usage::allocations(), before);
        Ok(())
    });
}
