//! More full packets at once than the pool holds: all arrive, and no peer starves.

use super::{Member, introduce, pattern, run, start};
use crate::Rank;

const PEERS: u32 = 48;

/// A job in which rank 0 is connected to all others, and a frame that fills a packet.
fn crowd() -> (Vec<Member>, Vec<u8>) {
    let mut job = start("tcp", PEERS as usize + 1);
    for peer in 1..=PEERS {
        while !job[0].with_ofi(|ofi| ofi.has_switched(Rank(peer))) {
            introduce(&mut job, 0, peer);
        }
    }
    let frame = pattern(1, job[0].wire().connect(Rank(1)).unwrap().max_payload);
    (job, frame)
}

#[test]
fn a_burst_to_many_peers_arrives_while_they_send_too() {
    const EACH: usize = 4;
    let (mut job, frame) = crowd();
    assert!(job[1..].iter_mut().all(|peer| peer.send(0, b"meanwhile")));
    let mut unsent = (1..=PEERS).flat_map(|peer| [peer; EACH]).peekable();
    run(&mut job, |job| {
        while unsent.next_if(|&peer| job[0].send(peer, &frame)).is_some() {}
        job[0].log.frames.len() == PEERS as usize
            && job[1..].iter().all(|peer| peer.log.frames.len() == EACH)
    });
    assert!(job[1..].iter().flat_map(|peer| &peer.log.frames).all(|(_, got)| *got == frame));
    run(&mut job, |job| (1..=PEERS).all(|peer| job[0].wire().in_flight(Rank(peer)) == 0));
}

#[test]
fn endless_streams_to_many_peers_all_move() {
    let (mut job, frame) = crowd();
    let mut unserved: Vec<_> = (1..=PEERS as usize).collect();
    run(&mut job, |job| {
        (1..=PEERS).for_each(|peer| while job[0].send(peer, &frame) {});
        unserved.retain(|&peer| job[peer].log.frames.is_empty());
        job.iter_mut().for_each(|member| member.log.frames.clear());
        unserved.is_empty()
    });
}
