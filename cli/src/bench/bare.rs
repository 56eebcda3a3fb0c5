//! The same loops on libfabric alone: `fi_tsend`, `fi_trecv` and `fi_cq_read` on the program's own
//! buffers, with the job's provider and device.

use anyhow::{Context, Result, ensure};
use nearwire::Tag;
use nearwire_fabric::{Address, Endpoint, Options, Transfer};

use super::pair::{Pair, each};
use super::payload::{Buffer, is_stamped, stamp};
use super::transfers::window_layout;

const SETUP: Tag = Tag(4);

/// After this many polls in vain, a rank asks whether its peer lives.
const PATIENCE: u32 = 1 << 18;

pub struct Bare {
    // Gives the buffers back before they are freed.
    endpoint: Endpoint,
    peer: Address,
    memory: Buffer,
    /// The memory is slots, one for each of the operations that may be unfinished at once.
    stride: usize,
    busy: Vec<bool>,
}

impl Bare {
    pub fn open(pair: &mut Pair) -> Result<Self> {
        let (provider, device) = (pair.ep.provider()?, pair.ep.device()?);
        let (provider, device) = provider
            .filter(|name| name != "none")
            .zip(device)
            .context("--bare needs a libfabric provider: name one in NEARWIRE_PROVIDER")?;
        let offers = nearwire_fabric::discover()?;
        let same =
            offers.iter().filter(|it| (it.provider(), it.domain()) == (&provider, &device.name));
        let offer = same.min_by_key(|offer| (offer.ip().is_none(), offer.ip()));
        let mut job = [fastrand::u128(..)];
        pair.ep.broadcast(&pair.group, nearwire::Rank(0), &mut job)?;
        let options = Options { peers: 2, job: job[0] };
        let mut endpoint = Endpoint::open(offer.context("the device is gone")?, options)?;
        let mut sent = pair.ep.start_send(pair.peer, SETUP, endpoint.name().to_vec());
        let peer = endpoint.insert(&pair.ep.recv_vec(pair.peer, SETUP)?.0)?;
        pair.ep.wait(&mut sent)?;
        Ok(Self { endpoint, peer, memory: Buffer::new(0), stride: 0, busy: Vec::new() })
    }

    pub fn latency(&mut self, pair: &mut Pair, len: usize, repeats: u64) -> Result<f64> {
        const OUT: usize = 0;
        const IN: usize = 1;
        self.lay_out(window_layout(len, 1).0, 2);
        let start = pair.start()?;
        for turn in 1..repeats + 1 {
            self.post(pair, IN, len, false)?;
            for sends in [pair.leads, !pair.leads] {
                if sends {
                    stamp(self.slot(OUT, len), turn);
                    self.post(pair, OUT, len, true)?;
                    self.wait(pair, OUT)?;
                } else {
                    self.wait(pair, IN)?;
                    ensure!(is_stamped(self.slot(IN, len), turn), "wrong payload from libfabric");
                }
            }
        }
        Ok(each(start, repeats * 2))
    }

    pub fn windows(
        &mut self,
        pair: &mut Pair,
        len: usize,
        repeats: u64,
        most: usize,
    ) -> Result<f64> {
        let (stride, window) = window_layout(len, most);
        let (leads, ack) = (pair.leads, window);
        self.lay_out(stride, window + 1);
        let start = pair.start()?;
        for turn in 1..repeats + 1 {
            for (slot, value) in (0..window).zip(turn..) {
                if leads {
                    stamp(self.slot(slot, len), value);
                }
                self.post(pair, slot, len, leads)?;
            }
            (0..window).try_for_each(|slot| self.wait(pair, slot))?;
            for (slot, value) in (0..window).zip(turn..).filter(|_| !leads) {
                ensure!(is_stamped(self.slot(slot, len), value), "wrong payload from libfabric");
            }
            self.post(pair, ack, 1, !leads)?;
            self.wait(pair, ack)?;
        }
        Ok(each(start, repeats * window as u64))
    }

    fn lay_out(&mut self, stride: usize, slots: usize) {
        assert!(!self.busy.contains(&true));
        (self.memory, self.stride, self.busy) =
            (Buffer::new(stride * slots), stride, vec![false; slots]);
    }

    fn slot(&mut self, slot: usize, len: usize) -> &mut [u8] {
        assert!(!self.busy[slot] && len <= self.stride);
        // SAFETY: the slot is inside the memory, and the provider has only others.
        unsafe { std::slice::from_raw_parts_mut(self.memory.start().add(slot * self.stride), len) }
    }

    fn post(&mut self, pair: &mut Pair, slot: usize, len: usize, sends: bool) -> Result<()> {
        // The only slots that differ between the ranks are those of a ping-pong.
        let tag = if self.busy.len() == 2 { 0 } else { slot as u64 };
        let transfer = Transfer { buffer: self.slot(slot, len).into(), tag, token: slot as u64 };
        self.poll_until(pair, |bare| {
            // SAFETY: the slot is not touched while it is busy, and the endpoint closes first.
            bare.busy[slot] = unsafe {
                if sends {
                    bare.endpoint.send_tagged(transfer, bare.peer)
                } else {
                    bare.endpoint.receive_tagged(transfer)
                }
            }?;
            Ok(bare.busy[slot])
        })
    }

    fn wait(&mut self, pair: &mut Pair, slot: usize) -> Result<()> {
        self.poll_until(pair, |bare| Ok(!bare.busy[slot]))
    }

    fn poll_until(
        &mut self,
        pair: &mut Pair,
        done: impl Fn(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        loop {
            for _ in 0..PATIENCE {
                if done(self)? {
                    return Ok(());
                }
                let mut outcome = Ok(0);
                self.endpoint.poll(|completion| {
                    self.busy[completion.token as usize] = false;
                    outcome = outcome.and(completion.outcome);
                })?;
                outcome?;
            }
            ensure!(pair.ep.failures()?.is_empty(), "a rank has failed");
        }
    }
}
