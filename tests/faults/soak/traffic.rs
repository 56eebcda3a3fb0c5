//! One rank's part in the soak test.
//!
//! In each round a rank starts a batch of messages to every peer, and receives every peer's. The
//! seed decides how many a batch has, and each message's length and bytes, so both sides know them.
//! A message's tag is its number in the stream from its sender to its receiver.
//!
//! Some ranks never close. After the end of their streams they send a few last words, and exit.

use fastrand::Rng;
use nearwire::{Gather, Request, TransportKind};

use crate::prelude::*;

/// Marks the tag of the empty message that ends a stream.
const END: u64 = 1 << 63;
const LAST_WORDS: Tag = Tag(1 << 62);
const LAST_LENGTHS: [usize; 4] = [8, 60 * KIB, 4 * KIB, 8];
const LONGEST: usize = 2 * MIB;
/// How many messages a flood has, which come to a few MiB.
const FLOOD: u64 = 3000;

/// The streams to and from one peer.
#[derive(Clone, Default)]
struct Streams {
    sent: u64,
    received: u64,
    /// How many messages the peer's batches so far add up to.
    due: u64,
    ended: bool,
    last_words: usize,
    /// Whether a number has been left out, which only the peer's death excuses.
    has_gap: bool,
    lost: bool,
}

pub struct Traffic {
    ep: Endpoint,
    seed: u64,
    round: u64,
    /// Chooses the calls, which the other side need not know.
    random: Rng,
    peers: Vec<Streams>,
    sends: Vec<Request<u8>>,
    buffer: Vec<u8>,
}

impl Traffic {
    pub fn new(ep: Endpoint, seed: u64) -> Self {
        Self {
            seed,
            round: 0,
            random: Rng::with_seed(seed << 8 | u64::from(ep.rank().0)),
            peers: vec![Streams::default(); ep.size() as usize],
            sends: Vec::new(),
            buffer: vec![1; LONGEST],
            ep,
        }
    }

    pub fn sent(&self) -> u64 {
        self.peers.iter().map(|peer| peer.sent).sum()
    }

    /// Once one rank has finished, the others must not start another round.
    pub fn is_ending(&self) -> bool {
        self.peers.iter().any(|peer| peer.ended)
    }

    pub fn round(&mut self) -> Result<()> {
        self.round += 1;
        let me = self.ep.rank();
        for peer in others(&self.ep) {
            // Three local peers and four remote ones, so that the fabric has a tenth.
            let local = self.ep.transport(peer)? == Some(TransportKind::Shm);
            let mean = if local { 96 } else { 8 };
            let batch = |from, to| match self.dice(from, to, !self.round).u64(..) {
                roll if roll % 251 == 0 => FLOOD,
                roll => mean / 2 + roll % (mean + 1),
            };
            let (outgoing, incoming) = (batch(me, peer), batch(peer, me));
            self.peers[peer.index()].due += incoming;
            for _ in 0..outgoing {
                if !self.peers[peer.index()].lost {
                    self.send(peer).or_else(|error| self.mourn(error))?;
                }
            }
        }
        self.receive_while(|peer| peer.received < peer.due)
    }

    /// Ends every stream, takes what is still to come, and closes or gets ready to exit.
    pub fn finish(mut self) -> Result<()> {
        for peer in others(&self.ep) {
            let end = Tag(END | self.peers[peer.index()].sent);
            self.sends.push(self.ep.start_send::<u8>(peer, end, Vec::new()));
        }
        self.receive_while(|_| true)?;
        self.ep.flush().or_else(|error| self.mourn(error))?;
        let snapshot = self.ep.snapshot()?;
        println!("sent: {} by shm, {} by the fabric", snapshot.shm.sent, snapshot.fabric.sent);
        if self.exits(self.ep.rank()) {
            return self.say_last_words();
        }
        for from in others(&self.ep) {
            while !(self.has_heard_all_from(from) || self.peers[from.index()].lost) {
                self.receive_next(from).or_else(|error| self.mourn(error))?;
            }
        }
        let exited: Vec<_> = others(&self.ep).filter(|&rank| self.exits(rank)).collect();
        let lost = self.ep.close().err().map_or(Ok(Vec::new()), failed_ranks)?;
        lost.into_iter().filter(|rank| !exited.contains(rank)).for_each(report_loss);
        Ok(())
    }

    /// Whether `rank` ends without a close. One on each node does.
    fn exits(&self, rank: Rank) -> bool {
        u64::from(rank.0 % 4) == self.seed % 4
    }

    fn say_last_words(mut self) -> Result<()> {
        for (nth, len) in LAST_LENGTHS.into_iter().enumerate() {
            for to in others(&self.ep) {
                if !self.exits(to) {
                    let sent = self.ep.send(to, LAST_WORDS, &payload(nth, len));
                    sent.or_else(|error| self.mourn(error))?;
                }
            }
        }
        std::mem::forget(self.ep);
        Ok(())
    }

    fn has_heard_all_from(&self, from: Rank) -> bool {
        let peer = &self.peers[from.index()];
        let has_last_words = self.exits(from) && !self.exits(self.ep.rank());
        peer.ended && !peer.has_gap && (!has_last_words || peer.last_words == LAST_LENGTHS.len())
    }

    /// The same on both sides of a stream.
    fn dice(&self, from: Rank, to: Rank, number: u64) -> Rng {
        let words = [from.0.into(), to.0.into(), number];
        let stir = |state, word| Rng::with_seed(state ^ word).u64(..);
        Rng::with_seed(words.into_iter().fold(self.seed, stir))
    }

    /// The seed and the length of a message's payload.
    fn message(&self, from: Rank, to: Rank, number: u64) -> (usize, usize) {
        let mut dice = self.dice(from, to, number);
        let longest = match dice.u32(..2000) {
            0 => LONGEST,
            1..4 => 256 * KIB,
            4..24 => 64 * KIB,
            24..200 => 4 * KIB,
            _ => 64,
        };
        (dice.usize(..1 << 16), dice.usize(..=longest))
    }

    /// No call here waits for its receive, since every rank sends before it receives.
    fn send(&mut self, to: Rank) -> Result<()> {
        let number = self.peers[to.index()].sent;
        self.peers[to.index()].sent += 1;
        let (seed, len) = self.message(self.ep.rank(), to, number);
        let (ep, tag, data) = (&mut self.ep, Tag(number), payload(seed, len));
        let eager = len <= 64 * KIB;
        match self.random.u32(..16) {
            0 => self.sends.push(ep.start_ssend(to, tag, data)),
            1 if len <= 256 * KIB => {
                let mut loan = ep.loan(len)?;
                loan.copy_from_slice(&data);
                ep.send_loan(to, tag, loan)?;
            }
            2 if eager => {
                ep.send(to, tag, &Gather::new().and(&data[..len / 2]).and(&data[len / 2..]))?;
            }
            3..12 if eager => ep.send(to, tag, &data)?,
            12 => drop(ep.start_send(to, tag, data)),
            13 if len > 64 => drop(ep.start_ssend(to, tag, data)),
            _ => self.sends.push(ep.start_send(to, tag, data)),
        }
        Ok(())
    }

    /// Receives from each living peer while it `owes` messages, and then finishes the sends.
    fn receive_while(&mut self, owes: impl Fn(&Streams) -> bool) -> Result<()> {
        for from in others(&self.ep) {
            while let peer = &self.peers[from.index()]
                && owes(peer)
                && !(peer.ended || peer.lost)
            {
                self.receive(from).or_else(|error| self.mourn(error))?;
            }
        }
        while let Some(mut send) = self.sends.pop() {
            self.ep.wait(&mut send).map(drop).or_else(|error| self.mourn(error))?;
        }
        Ok(())
    }

    fn receive(&mut self, from: Rank) -> Result<()> {
        let (ep, buffer, tags) = (&mut self.ep, &mut self.buffer, Tags::ANY);
        let source = if self.random.u32(..4) == 0 { Source::Any } else { from.into() };
        let status = match self.random.u32(..12) {
            0 => {
                return ep
                    .recv_view(source, tags)
                    .map(|view| self.check(view.status(), Some(&view)));
            }
            1 => return ep.recv_vec(source, tags).map(|(data, it)| self.check(it, Some(&data))),
            2 => ep.claim(source, tags).and_then(|claim| ep.recv(&claim, tags, buffer))?,
            3 => {
                let next = ep.peek(source, tags, &mut buffer[..16])?;
                ep.recv(next.source, next.tag, buffer)?
            }
            4 => ep.scope(|s| s.recv(source, tags, buffer).and_then(|ticket| s.wait(ticket)))?,
            5 => {
                let mut receive = ep.start_recv_vec(from, tags);
                ep.progress()?;
                if ep.cancel(&receive)? {
                    return Ok(());
                }
                return ep.wait(&mut receive).map(|status| self.check(status, receive.buffer()));
            }
            _ => ep.recv(source, tags, buffer)?,
        };
        self.check(status, None);
        Ok(())
    }

    fn receive_next(&mut self, from: Rank) -> Result<()> {
        self.ep.recv(from, Tags::ANY, &mut self.buffer).map(|status| self.check(status, None))
    }

    /// Checks a message, whose bytes are `elsewhere` or in the buffer.
    fn check(&mut self, status: Status, elsewhere: Option<&[u8]>) {
        let bytes = elsewhere.unwrap_or(&self.buffer[..status.len]);
        if status.tag == LAST_WORDS {
            let nth = &mut self.peers[status.source.index()].last_words;
            assert_payload(bytes, *nth, LAST_LENGTHS[*nth]);
            return *nth += 1;
        }
        let (number, is_end) = (status.tag.0 & !END, status.tag.0 & END != 0);
        let (seed, len) = self.message(status.source, self.ep.rank(), number);
        assert_payload(bytes, seed, if is_end { 0 } else { len });

        // A receive that failed for a dead peer took a number with it.
        let peer = &mut self.peers[status.source.index()];
        let in_order = number == peer.received || peer.lost && number > peer.received;
        assert!(in_order && !peer.ended, "{status:?} came after {}", peer.received);
        peer.has_gap |= number != peer.received;
        (peer.received, peer.ended) = (number + 1, is_end);
    }

    /// A rank that exits counts as failed, but it is no loss if all that it sent is here.
    fn mourn(&mut self, error: Error) -> Result<()> {
        for rank in failed_ranks(error)? {
            if std::mem::replace(&mut self.peers[rank.index()].lost, true) {
                continue;
            }
            while self.exits(rank) && self.receive_next(rank).is_ok() {}
            if !(self.exits(rank) && self.has_heard_all_from(rank)) {
                report_loss(rank);
            }
        }
        Ok(())
    }
}

/// The failed peers that caused `error`. No other cause is allowed.
fn failed_ranks(error: Error) -> Result<Vec<Rank>> {
    let rank = |error: &Error| match error {
        Error::PeerFailed(failure) => Ok(failure.rank),
        other => Err(other.clone()),
    };
    match &error {
        Error::Undelivered { first, .. } => first.iter().map(|send| rank(&send.reason)).collect(),
        _ => Ok(vec![rank(&error)?]),
    }
}

/// The test checks that the rank was really killed.
fn report_loss(rank: Rank) {
    println!("lost rank {rank}");
}
