//! How long a message from another node waits while its receiver is busy with a local peer.

use std::time::Duration;

use nearwire::{Endpoint, Rank, Result, Tag};
use rustix::time::{ClockId, clock_gettime};

const DATA: Tag = Tag(1 << 32);
const ACK: Tag = Tag(2 << 32);

/// Ranks 0 and 1 play ping-pong until a message from rank 2 has reached rank 0. That gets the time from
/// the end of rank 2's send until its engine has the message.
pub fn run(ep: &mut Endpoint) -> Result<Duration> {
    const PAUSE: Duration = Duration::from_millis(2);
    let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap();
    let (mut going, mut sent_at) = (1u64, 0u64);
    match ep.rank() {
        Rank(0) => {
            let before = ep.snapshot()?.fabric.received;
            let mut seen_at = now();
            while going == 1 {
                going = u64::from(ep.snapshot()?.fabric.received == before);
                seen_at = now();
                ep.send(Rank(1), DATA, &going)?;
                ep.recv(Rank(1), DATA, &mut 0u64)?;
            }
            ep.recv(Rank(2), DATA, &mut 0u64)?;
            ep.recv(Rank(2), ACK, &mut sent_at)?;
            return Ok(seen_at.saturating_sub(Duration::from_nanos(sent_at)));
        }
        Rank(1) => {
            while going == 1 {
                ep.recv(Rank(0), DATA, &mut going)?;
                ep.send(Rank(0), DATA, &going)?;
            }
        }
        _ => {
            std::thread::sleep(PAUSE);
            ep.send(Rank(0), DATA, &going)?;
            sent_at = now().as_nanos() as u64;
            std::thread::sleep(PAUSE);
            ep.send(Rank(0), ACK, &sent_at)?;
        }
    }
    Ok(Duration::ZERO)
}
