//! A transport that does nothing by itself: frames and placements wait until a test moves them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use crate::transport::{Awaited, Class, Events, Frame, Link, Nap, Placement, Transport};
use crate::{Rank, Result};

pub struct Wire {
    link: Link,
    /// How many data frames a lane takes. One more may be a control frame.
    room: usize,
    /// The frames on their way to each rank.
    pub lanes: Vec<VecDeque<Vec<u8>>>,
    /// How many of each lane's frames have not been reported as transmitted.
    pub untransmitted: Vec<u64>,
    pub placements: Vec<Placement>,
}

impl Wire {
    pub fn new(size: u32, budget: u64, instant: bool, room: usize) -> Self {
        let place_from = if instant { usize::MAX } else { 300 };
        let link = Link {
            allowance: crate::protocol::allowance(budget, size),
            max_payload: 128,
            instant,
            shares_memory: false,
            place_from,
        };
        let size = size as usize;
        Self {
            link,
            room,
            lanes: vec![VecDeque::new(); size],
            untransmitted: vec![0; size],
            placements: Vec::new(),
        }
    }
}

impl Transport for Wire {
    fn connect(&mut self, _: Rank) -> Result<Link> {
        Ok(self.link)
    }

    fn host(&mut self, _: Rank) -> Arc<str> {
        "simulated".into()
    }

    fn send(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        let lane = &mut self.lanes[peer.index()];
        if lane.len() >= self.room + usize::from(class == Class::Control) {
            return false;
        }
        let mut bytes = vec![0xee; frame.len()];
        frame.write(&mut bytes);
        lane.push_back(bytes);
        self.untransmitted[peer.index()] += u64::from(!self.link.instant);
        true
    }

    fn fragment(&self, _: Rank, len: usize) -> usize {
        (len / 4).max(64)
    }

    fn in_flight(&self, peer: Rank) -> u64 {
        self.untransmitted[peer.index()]
    }

    unsafe fn place(&mut self, placement: Placement) {
        self.placements.push(placement);
    }

    fn recall(&mut self, token: u64) {
        self.placements.retain(|placement| placement.token != token);
    }

    fn poll(&mut self, _: &mut impl Events) -> bool {
        false
    }

    fn tick(&mut self, _: Instant, _: &Awaited, _: &mut impl Events) {}

    fn prepare_nap(&mut self) -> Option<Nap> {
        None
    }

    fn settled(&mut self) -> bool {
        true
    }

    fn close(&mut self) {}
}
