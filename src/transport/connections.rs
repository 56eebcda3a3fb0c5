//! The table of connections: each peer is reached by the first transport that can.

use std::ops::{DerefMut, Range};
use std::sync::Arc;
use std::time::Instant;

use super::network::Carrier;
use super::pace::Pace;
use super::shm::Shm;
use super::{
    Awaited, Block, Class, Events, Exposure, Frame, Link, Network, Pools, RemoteBuffer,
    SharedMemory, Sleep, Transport, ZeroCopy,
};
use crate::buffer::Region;
use crate::{Rank, Result};

pub(crate) struct Connections {
    shm: Shm,
    /// Present if any peer is beyond shared memory.
    network: Option<Box<Network>>,
    pace: Pace,
}

impl Connections {
    pub fn new(shm: Shm, network: Option<Network>) -> Self {
        Self { shm, network: network.map(Box::new), pace: Pace::new() }
    }

    pub fn network(&self) -> Option<&Network> {
        self.network.as_deref()
    }

    /// Whether `peer` is reached through shared memory.
    #[inline(always)]
    pub fn is_local(&self, peer: Rank) -> bool {
        self.shm.reaches(peer)
    }

    /// The ranks of this rank's node, in order.
    pub fn node(&self) -> Vec<Rank> {
        self.shm.node.ranks()
    }

    /// The node's loan pools.
    #[inline(always)]
    pub fn pools(&mut self) -> &mut Pools {
        &mut self.shm.pools
    }

    /// Whether any peer has a loan from this rank's pool.
    pub fn has_borrowers(&self) -> bool {
        self.shm.pools.has_borrowers()
    }

    /// The rank that a message from any rank is likeliest to come from. It may be none of the job's.
    #[inline(always)]
    pub fn likely_sender(&self) -> Rank {
        self.shm.only_hot
    }

    /// As [`Shm::take_frames`]. There are none from a peer on another node.
    #[inline(always)]
    pub fn take_frames(
        &mut self,
        peer: Rank,
        take: impl FnMut(&[u8]) -> Option<bool>,
    ) -> Option<bool> {
        self.shm.take_frames(peer, take)
    }

    /// Has the next poll cover the network, because more time has passed than the count shows.
    #[inline]
    pub fn poll_network_next(&mut self) {
        self.pace.poll_network_next();
    }

    /// The network, which the next poll covers because it is in use.
    #[inline]
    fn remote(&mut self) -> Option<impl DerefMut<Target = Carrier>> {
        self.pace.note_use();
        Some(self.network.as_ref()?.carrier.lock())
    }

    /// Makes a `call` on the transport that reaches `peer`.
    #[inline(always)]
    fn with<R>(&mut self, peer: Rank, call: impl FnOnce(&mut dyn Transport) -> R) -> R {
        if !self.shm.reaches(peer)
            && let Some(mut remote) = self.remote()
        {
            return call(&mut **remote);
        }
        call(&mut self.shm)
    }

    #[inline(never)]
    fn poll_remote(&mut self, events: &mut impl Events) -> bool {
        let moved = self.network.as_ref().is_some_and(|it| it.carrier.lock().poll(events));
        self.pace.count(moved, self.shm.has_hot_rings());
        moved
    }
}

impl Transport for Connections {
    fn connect(&mut self, peer: Rank) -> Result<Link> {
        self.with(peer, |it| it.connect(peer))
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        self.with(peer, |it| it.host(peer))
    }

    #[inline(always)]
    fn send(&mut self, peer: Rank, class: Class, frame: &Frame<'_>) -> bool {
        self.with(
            peer,
            #[inline(always)]
            |it| it.send(peer, class, frame),
        )
    }

    fn fragment(&mut self, peer: Rank, len: usize) -> usize {
        self.with(peer, |it| it.fragment(peer, len))
    }

    fn head_room(&mut self, peer: Rank, len: usize) -> usize {
        self.with(peer, |it| it.head_room(peer, len))
    }

    fn in_flight(&mut self, peer: Rank) -> u64 {
        self.with(peer, |it| it.in_flight(peer))
    }

    unsafe fn post_zero_copy(&mut self, side: ZeroCopy, receivers_tag: Option<u64>) -> Option<u64> {
        // SAFETY: the caller's promise is passed on unchanged.
        self.with(side.peer, |it| unsafe { it.post_zero_copy(side, receivers_tag) })
    }

    fn cancel_zero_copy(&mut self, token: u64, is_under_way: bool) {
        self.remote().iter_mut().for_each(|it| it.cancel_zero_copy(token, is_under_way));
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        self.shm.poll(events)
            | (self.network.is_some() && !self.pace.skip() && self.poll_remote(events))
    }

    /// The network's transports have no cheaper way to poll one peer.
    #[inline(always)]
    fn poll_peer(&mut self, peer: Rank, events: &mut impl Events) -> bool {
        self.shm.poll_peer(peer, events)
    }

    #[inline(always)]
    fn has_input(&self, peer: Rank) -> bool {
        self.shm.has_input(peer)
    }

    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        self.shm.is_idle() && (self.network.is_none() || self.pace.skip())
    }

    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        self.shm.tick(now, awaited, events);
        self.network.iter().for_each(|it| it.carrier.lock().tick(now, awaited, events));
    }

    fn prepare_sleep(&mut self) -> Option<Sleep> {
        self.poll_network_next();
        match &self.network {
            Some(network) => {
                Some(network.carrier.lock().prepare_sleep()?.and(self.shm.prepare_sleep()?))
            }
            None => self.shm.prepare_sleep(),
        }
    }

    fn end_sleep(&mut self) {
        self.shm.end_sleep();
        self.poll_network_next();
    }

    fn disown(&mut self, peer: Rank) {
        self.with(peer, |it| it.disown(peer));
    }

    fn settled(&mut self) -> bool {
        self.shm.settled() && self.remote().is_none_or(|mut it| it.settled())
    }

    fn close(&mut self) {
        self.shm.close();
        self.remote().iter_mut().for_each(|it| it.close());
    }
}

impl SharedMemory for Connections {
    #[inline(always)]
    fn send_local(&mut self, peer: Rank, frame: &Frame<'_>) -> bool {
        self.shm.send(peer, Class::Data, frame)
    }

    fn hand_over(&mut self, peer: Rank, block: Block) {
        self.shm.pools.hand_over(block, peer);
    }

    fn expose(&self, peer: Rank, key: u64, payload: &Region) -> Option<(Exposure, RemoteBuffer)> {
        let payload = payload.contiguous(payload.len()).filter(|_| self.shm.reaches(peer))?;
        Some(self.shm.expose(key, payload))
    }

    fn read(
        &self,
        peer: Rank,
        key: u64,
        from: RemoteBuffer,
        range: Range<usize>,
        into: &Region,
    ) -> bool {
        self.shm.read((peer, key), from, range, into)
    }
}
