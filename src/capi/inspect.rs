//! What an endpoint knows of itself and its peers.

use super::envelope::array;
use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_OK};
use super::result::required;

/// How many messages an endpoint has moved, and what it holds.
#[repr(C)]
pub struct nw_counters {
    /// Sent over shared memory.
    pub shm_sent: u64,
    /// Arrived over shared memory.
    pub shm_received: u64,
    /// Sent over the fabric.
    pub fabric_sent: u64,
    /// Arrived over the fabric.
    pub fabric_received: u64,
    /// Sent by this rank to itself.
    pub own: u64,
    /// Operations that have not finished.
    pub pending: u64,
    /// Messages that no receive has matched.
    pub unexpected: u64,
}

/// Gives this process's rank, and how many ranks the job has.
#[unsafe(no_mangle)]
pub extern "C" fn nw_place(
    endpoint: nw_endpoint,
    rank: Option<&mut u32>,
    size: Option<&mut u32>,
) -> nw_result {
    endpoint.enter(|handle| {
        *required(rank, "rank")? = handle.rank().0;
        *required(size, "size")? = handle.size();
        Ok(NW_OK)
    })
}

/// Reads the counters.
#[unsafe(no_mangle)]
pub extern "C" fn nw_count(endpoint: nw_endpoint, counters: Option<&mut nw_counters>) -> nw_result {
    endpoint.enter(|handle| {
        let now = handle.with(|engine| engine.snapshot())?;
        *required(counters, "counters")? = nw_counters {
            shm_sent: now.shm.sent,
            shm_received: now.shm.received,
            fabric_sent: now.fabric.sent,
            fabric_received: now.fabric.received,
            own: now.own.sent,
            pending: now.pending_count as u64,
            unexpected: now.unexpected_count as u64,
        };
        Ok(NW_OK)
    })
}

/// Counts the peers known to have failed, and writes up to `capacity` of them, in the order
/// noticed. Remote peers are watched only while something waits for them or this is being asked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_failures(
    endpoint: nw_endpoint,
    ranks: *mut u32,
    capacity: usize,
    count: Option<&mut usize>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller has room for `capacity` ranks.
        let ranks = unsafe { &mut *array(ranks, capacity, "ranks")? };
        let failures = handle.failures()?;
        *required(count, "count")? = failures.len();
        ranks.iter_mut().zip(failures).for_each(|(rank, failure)| *rank = failure.rank.0);
        Ok(NW_OK)
    })
}
