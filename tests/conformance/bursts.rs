//! A burst takes time and memory in step with its length, and gives the memory back.

use crate::budget::tight;
use crate::harness::process::eventually;
use crate::prelude::*;

const COUNT: u64 = 100_000;

/// Starts many budgets of sends before `to` receives any, since that first waits for the last.
fn burst(ep: &mut Endpoint, to: Rank) -> Result<()> {
    (0..COUNT).for_each(|nth| drop(ep.start_send(to, DATA, vec![nth; 12])));
    signal(ep, to)?;
    ep.flush()
}

fn take_burst(ep: &mut Endpoint, from: Rank) -> Result<()> {
    hear(ep, from)?;
    let mut message = [0u64; 12];
    for nth in 0..COUNT {
        ep.recv(from, DATA, &mut message)?;
        assert_eq!(message, [nth; 12]);
    }
    Ok(())
}

/// Polls until `measure` has fallen to `limit`.
fn poll_down_to(ep: &mut Endpoint, measure: fn() -> usize, limit: usize) {
    eventually("the memory to be given back", || {
        ep.progress().unwrap();
        (measure() <= limit).then_some(())
    });
}

/// If each message walked the others, a rank would be killed for its use of CPU time.
#[apply(on_each_transport)]
fn a_flood_far_past_the_budget_arrives_in_order_and_takes_a_kibibyte_a_message(job: Job) {
    let within_limit = |part: fn(&mut Endpoint, Rank) -> Result<()>| {
        move |ep: &mut Endpoint, peer| {
            let growth = usage::peak_growth_in(|| part(ep, peer).unwrap());
            // A provider's own pools of buffers come on top.
            let fixed = if uses_libfabric(ep)? { 80 * MIB } else { 16 * MIB };
            assert!(growth < fixed + COUNT as usize * KIB, "it grew by {} KiB", growth / KIB);
            Ok(())
        }
    };
    tight(job).under(&["prlimit", "--cpu=30"]).pair(within_limit(burst), within_limit(take_burst));
}

#[test]
fn a_receive_that_is_posted_after_a_burst_does_not_hold_its_memory() {
    Job::new(Layout::Shm).all(1, |ep| {
        let (me, before) = (ep.rank(), usage::heap());
        let mut sends: Vec<_> = (0..COUNT).map(|nth| ep.start_ssend(me, DATA, vec![nth])).collect();
        (0..COUNT).try_for_each(|_| ep.recv(me, DATA, &mut 0u64).map(drop))?;
        ep.wait_all(&mut sends, None)?;
        let _standing = ep.start_recv(Source::Any, OTHER, vec![0u8]);
        drop(sends);
        poll_down_to(ep, usage::heap, before + 4 * MIB);
        Ok(())
    });
}

/// The C library keeps small blocks that are freed, unless it is asked to let them go.
#[test]
fn the_memory_of_a_burst_does_not_stay_resident() {
    let then_idle = |part: fn(&mut Endpoint, Rank) -> Result<()>| {
        move |ep: &mut Endpoint, peer| {
            let before = usage::private_memory();
            part(ep, peer)?;
            poll_down_to(ep, usage::private_memory, before + 8 * MIB);
            Ok(())
        }
    };
    // A test is not on the main thread, and glibc cannot be asked for the top of another's arena.
    let job = tight(Job::new(Layout::Shm)).set("MALLOC_ARENA_MAX", "1");
    job.pair(then_idle(burst), then_idle(take_burst));
}
