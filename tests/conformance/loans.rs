//! Loans and views.

use nearwire::{Loan, TransportKind};

use crate::prelude::*;

fn filled(ep: &mut Endpoint, seed: usize, len: usize) -> Result<Loan<u8>> {
    let mut loan = ep.loan(len)?;
    loan.copy_from_slice(&payload(seed, len));
    Ok(loan)
}

pub fn lend(ep: &mut Endpoint, to: Rank, seed: usize, len: usize) -> Result<()> {
    filled(ep, seed, len).and_then(|loan| ep.send_loan(to, DATA, loan))
}

#[apply(everywhere)]
fn loans_and_views_mix_in_order_with_ordinary_sends_and_receives(job: Job) {
    job.pair(
        |ep, to| {
            for len in LENGTHS {
                lend(ep, to, 0, len)?;
                ep.send(to, DATA, &payload(1, len))?;
                (2..5).try_for_each(|seed| lend(ep, to, seed, len))?;
            }
            Ok(())
        },
        |ep, from| {
            let local = ep.transport(from)? == Some(TransportKind::Shm);
            for len in LENGTHS {
                let views = [ep.recv_view(from, DATA)?, ep.recv_view(Source::Any, Tags::ANY)?];
                assert_eq!([views[0].is_in_place(), views[1].is_in_place()], [local, false]);
                assert_eq!(views[0].status(), Status { source: from, tag: DATA, len });
                expect(ep, from, DATA, 2, len)?;
                let mut buffer = vec![0u8; len];
                assert_eq!(ep.peek(from, DATA, &mut buffer)?.len, len);
                assert_payload(&buffer, 3, len);
                assert_eq!(ep.recv(from, DATA, &mut buffer[..len / 2]).is_ok(), len == 0);
                ep.recv(from, DATA, &mut buffer)?;
                assert_payload(&buffer, 4, len);
                views.iter().enumerate().for_each(|(seed, view)| assert_payload(view, seed, len));
            }
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_small_pool_lends_many_times_its_size_and_never_overwrites_a_view(job: Job) {
    let len = |nth: usize| 1 + nth * 7919 % (200 * KIB);
    job.set("NEARWIRE_LOAN_POOL", "1MiB").pair(
        |ep, to| (0..300).try_for_each(|nth| lend(ep, to, nth, len(nth))),
        |ep, from| {
            let kept = ep.recv_view(from, DATA)?;
            for nth in 1..300 {
                assert_payload(&ep.recv_view(from, DATA)?, nth, len(nth));
            }
            assert_payload(&kept, 0, len(0));
            Ok(())
        },
    );
}

#[test]
fn a_pool_held_by_views_fails_or_waits_as_asked_and_holds_up_no_other_traffic() {
    Job::new(Layout::Shm).set("NEARWIRE_LOAN_POOL", "1MiB").pair(
        |ep, to| {
            lend(ep, to, 0, MIB)?;
            let words =
                "no room for a loan of 1048576 bytes in a pool of 1048576: see NEARWIRE_LOAN";
            assert_fails!(ep.try_loan::<u8>(MIB), Error::PoolExhausted { .. }, words);
            ep.send(to, DATA, &payload(1, LARGE))?;
            lend(ep, to, 2, MIB)
        },
        |ep, from| {
            let view = ep.recv_view(from, DATA)?;
            expect(ep, from, DATA, 1, LARGE)?;
            std::thread::sleep(MOMENT);
            assert_payload(&view, 0, MIB);
            drop(view);
            expect(ep, from, DATA, 2, MIB)
        },
    );
}

#[apply(on_each_transport)]
fn a_loan_that_no_wait_could_satisfy_fails_at_once(job: Job) {
    job.set("NEARWIRE_LOAN_POOL", "1MiB").all(2, |ep| {
        assert_fails!(ep.loan::<u8>(MIB + 1), Error::PoolExhausted { .. });
        assert_fails!(ep.loan::<u64>(usize::MAX), Error::PoolExhausted { .. });
        let whole = ep.loan::<u8>(MIB)?;
        assert_fails!(ep.loan::<u8>(MIB), Error::PoolExhausted { .. });
        drop(whole);
        std::mem::forget(ep.loan::<u8>(MIB)?);
        assert_fails!(ep.loan::<u8>(MIB), Error::PoolExhausted { .. });
        Ok(())
    });
}

#[apply(everywhere)]
fn loans_and_views_outlive_both_endpoints(job: Job) {
    job.run(2, &[], |mut ep| {
        if ep.rank() == Rank(1) {
            let mut unsent = filled(&mut ep, 1, MIB)?;
            lend(&mut ep, Rank(0), 0, MIB)?;
            ep.close()?;
            assert_payload(&unsent, 1, MIB);
            unsent.fill(0);
            cue::give("the sender has closed");
        } else {
            let view = ep.recv_view(Rank(1), DATA)?;
            ep.close()?;
            cue::take("the sender has closed");
            assert_payload(&view, 0, MIB);
        }
        Ok(())
    });
}

#[test]
fn small_views_that_are_kept_block_no_loan_that_fits_beside_them() {
    let frames = [3, 4, 1, 5, 6, 2, 7].map(|len| len * MIB);
    Job::new(Layout::Shm).set("NEARWIRE_LOAN_POOL", "8MiB").pair(
        |ep, to| {
            ep.send(to, DATA, b"")?;
            let before = usage::shared_memory();
            for (nth, len) in frames.into_iter().enumerate() {
                let mut frame = ep.try_loan(len)?;
                frame.copy_from_slice(&payload(nth, len));
                lend(ep, to, nth, 64)?;
                ep.send_loan(to, DATA, frame)?;
                hear(ep, to)?;
                assert!(usage::shared_memory() - before <= 8 * MIB + 64 * KIB);
            }
            Ok(())
        },
        |ep, from| {
            expect(ep, from, DATA, 0, 0)?;
            let mut kept = Vec::new();
            for (nth, len) in frames.into_iter().enumerate() {
                kept.push(ep.recv_view(from, DATA)?);
                assert_payload(&ep.recv_view(from, DATA)?, nth, len);
                signal(ep, from)?;
            }
            kept.iter().enumerate().for_each(|(nth, view)| assert_payload(view, nth, 64));
            Ok(())
        },
    );
}

#[test]
fn a_pool_full_of_small_loans_lends_again_whichever_view_is_dropped() {
    Job::new(Layout::Shm).set("NEARWIRE_LOAN_POOL", "8MiB").pair(
        |ep, to| {
            let mut count = 0usize;
            while let Ok(loan) = ep.try_loan::<u8>(KIB) {
                ep.send_loan(to, DATA, loan)?;
                count += 1;
            }
            ep.send(to, OTHER, &count)?;
            for _ in 0..100 {
                hear(ep, to)?;
                let loan = ep.try_loan::<u8>(KIB)?;
                assert_fails!(ep.try_loan::<u8>(KIB), Error::PoolExhausted { .. });
                ep.send_loan(to, DATA, loan)?;
            }
            ep.loan::<u8>(8 * MIB).map(drop)
        },
        |ep, from| {
            let mut count = 0usize;
            ep.recv(from, OTHER, &mut count)?;
            let views = (0..count).map(|_| ep.recv_view::<u8>(from, DATA));
            let mut views = views.collect::<Result<Vec<_>>>()?;
            for nth in 0..100 {
                views.swap_remove(nth * 7919 % count);
                signal(ep, from)?;
                views.push(ep.recv_view(from, DATA)?);
            }
            Ok(())
        },
    );
}
