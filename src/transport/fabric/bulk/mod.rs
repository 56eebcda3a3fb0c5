//! Large payloads, moved between users' buffers by the provider's tagged calls.
//!
//! The receiver posts a receive with a fresh tag and says `Ready`; only then does the sender send,
//! so the provider never sees an unexpected or a truncated message. A payload over the provider's
//! limit goes piece by piece. The receiver ends with `Done`. Some providers allow a payload to be
//! sent [`ahead`] of all that.
//!
//! A buffer that the provider will not give back is freed by closing the [`Port`]. The transfers
//! that this interrupts, and any that the provider refuses, fall back to a copy: they go as
//! records, from their first byte. Nothing interrupts a copy, so every transfer ends.
//!
//! The provider has the buffer of a [`Transfer`] exactly while its stage is `Posted` or `Cancelling`.

mod ahead;
mod cancel;
mod port;

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use nearwire_fabric::{Completion, DISCARDED, Endpoint, Offer};

use self::ahead::Ahead;
use self::port::{Port, part};
use super::routes::Routes;
use super::wire::packet::{News, Note, Outgoing, Piece, Record};
use crate::transport::{Class, Events, Job, Placement};
use crate::{Error, Rank, Result};

/// How many receives are posted for one peer, and how many if it has kept them all busy. Later ones
/// wait their turn.
const POSTED_FOR_PEER: usize = 8;
const POSTED_FOR_FAST_PEER: usize = 64;

/// With this many buffers in the provider's hands, more payloads are copied, so that peers which do
/// not poll cannot hold up the others. One that has been sent ahead is still received.
const POSTED: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// For its turn, for the peer's next note, or for the provider to take it.
    Waiting,
    /// With this many bytes.
    Posted(usize),
    Cancelling,
    Copying,
}

impl Stage {
    fn is_with_provider(self) -> bool {
        matches!(self, Self::Posted(_) | Self::Cancelling)
    }
}

struct Transfer {
    placement: Placement,
    stage: Stage,
    /// The tag of the payload that it receives, if that was sent ahead.
    ahead: Option<u64>,
    /// How many bytes have been moved.
    offset: usize,
    /// When the receiver said `Done`, if the provider still had the sender's buffer.
    done_since: Option<Instant>,
    /// How many ticks ago this side learnt that the latest piece had left the sender.
    ticks_since_sent: Option<u32>,
}

impl Transfer {
    fn is_whole(&self) -> bool {
        self.offset == self.placement.buffer.len()
    }
}

/// The incoming transfers from one peer, by token.
#[derive(Default)]
struct Queue {
    admitted: Vec<u64>,
    waiting: VecDeque<u64>,
    /// How many transfers have finished while others were waiting.
    growth: usize,
}

pub(super) struct Bulk {
    pub port: Port,
    ahead: Ahead,
    /// By token.
    transfers: HashMap<u64, Transfer>,
    /// Tokens by peer, key and whether the transfer is incoming.
    tokens: HashMap<(Rank, u64, bool), u64>,
    queues: HashMap<Rank, Queue>,
    /// What receivers have asked for and this side has not begun: a piece, or else a copy.
    requests: HashMap<(Rank, u64), Option<Piece>>,
    /// Outgoing transfers that may be able to move.
    runnable: VecDeque<u64>,
    posted: usize,
    /// A send that was ahead has failed. The next tick closes the port, which tells its receiver.
    broken: bool,
    completions: Vec<Completion>,
    /// Outcomes to report.
    ended: Vec<(u64, Result<()>)>,
    /// What peers are still to be told.
    notes: Vec<(Rank, Note)>,
}

// SAFETY: whoever places a buffer keeps it valid, on whichever thread the transport is used.
unsafe impl Send for Bulk {}

impl Bulk {
    pub fn new(offer: Offer, job: &Job) -> Self {
        Self {
            port: Port::new(offer, job),
            ahead: Ahead::default(),
            transfers: HashMap::new(),
            tokens: HashMap::new(),
            queues: HashMap::new(),
            requests: HashMap::new(),
            runnable: VecDeque::new(),
            posted: 0,
            broken: false,
            completions: Vec::new(),
            ended: Vec::new(),
            notes: Vec::new(),
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.transfers.is_empty()
            && self.ended.is_empty()
            && self.ahead.is_idle()
            && self.port.discards == 0
    }

    /// Why payloads are copied, if the provider's endpoint for them has been given up.
    pub fn failure(&self) -> Option<String> {
        self.port.failure.clone()
    }

    /// Whether the provider has a buffer.
    pub fn is_moving(&self) -> bool {
        self.posted > 0
    }

    /// Queues the notes that the last calls have made.
    #[inline]
    pub fn post_notes(&mut self, routes: &mut Routes) {
        self.notes.drain(..).for_each(|(peer, note)| routes.note(peer, &note));
    }

    pub fn is_using_provider(&mut self) -> bool {
        self.port.endpoint().is_some()
    }

    /// Frees the provider's descriptors. Every payload is copied from now on.
    pub fn stop_using_provider(&mut self) {
        self.port.shortest = usize::MAX;
        self.close_port();
    }

    pub fn has_outcomes(&self) -> bool {
        !(self.ended.is_empty() && self.ahead.returned.is_empty())
    }

    pub fn endpoint(&mut self) -> Option<&mut Endpoint> {
        self.port.endpoint()
    }

    /// # Safety
    /// As for [`Transport::place`](crate::transport::Transport::place).
    pub unsafe fn place(&mut self, placement: Placement) {
        let Placement { peer, key, token, incoming, .. } = placement;
        let transfer = Transfer {
            placement,
            stage: Stage::Waiting,
            ahead: None,
            offset: 0,
            done_since: None,
            ticks_since_sent: None,
        };
        self.transfers.insert(token, transfer);
        self.tokens.insert((peer, key, incoming), token);
        if incoming {
            self.queues.entry(peer).or_default().waiting.push_back(token);
            self.admit(peer);
        } else if !self.send_piece(token) {
            self.runnable.push_back(token);
        }
    }

    fn admit(&mut self, peer: Rank) {
        while let Some(queue) = self.queues.get_mut(&peer)
            && queue.admitted.len() < (POSTED_FOR_PEER + queue.growth).min(POSTED_FOR_FAST_PEER)
            && let Some(token) = queue.waiting.pop_front()
        {
            queue.admitted.push(token);
            self.receive_piece(token);
        }
    }

    fn receive_piece(&mut self, token: u64) {
        let is_waiting = self.transfers.get(&token).is_some_and(|it| it.stage == Stage::Waiting);
        if !is_waiting || self.receive_ahead(token) {
            return;
        }
        let Some(transfer) = self.transfers.get_mut(&token) else { return };
        let Placement { peer, key, buffer, .. } = transfer.placement;
        if buffer.len() >= self.port.shortest && self.posted < POSTED
            // SAFETY: a placed buffer is ours until its transfer ends, which one that is posted
            // never does.
            && let Some(piece) = unsafe { self.port.receive(token, buffer, transfer.offset, peer) }
        {
            transfer.stage = Stage::Posted(piece.len as usize);
            self.posted += 1;
            return self.notes.push((peer, Note { key, news: News::Ready(piece) }));
        }
        self.fall_back(token);
    }

    /// Sends the piece that the receiver has asked for. Returns false if that must be tried again.
    fn send_piece(&mut self, token: u64) -> bool {
        let Some(transfer) = self.transfers.get_mut(&token) else { return true };
        let Placement { peer, key, buffer, .. } = transfer.placement;
        let (Stage::Waiting, Some(request)) = (transfer.stage, self.requests.get(&(peer, key)))
        else {
            return true;
        };
        if let Some(piece) = request
            && self.posted < POSTED
            // SAFETY: as in `receive_piece`.
            && let Some(posted) = unsafe { self.port.send(token, buffer, peer, piece) }
        {
            if posted {
                transfer.stage = Stage::Posted(piece.len as usize);
                self.posted += 1;
                self.requests.remove(&(peer, key));
            }
            return posted;
        }
        self.fall_back(token);
        true
    }

    /// Restarts a transfer that the provider does not have, as a copy in records.
    fn fall_back(&mut self, token: u64) {
        let Some(transfer) = self.transfers.get_mut(&token) else { return };
        if transfer.stage == Stage::Copying {
            return;
        }
        (transfer.stage, transfer.offset) = (Stage::Copying, 0);
        let Placement { peer, key, incoming, .. } = transfer.placement;
        if transfer.done_since.is_some() {
            self.end(token, Some(Ok(())));
        } else if incoming {
            self.notes.push((peer, Note { key, news: News::Copy }));
        } else {
            self.runnable.push_back(token);
        }
    }

    /// Copies chunks into records while there is room. Returns whether all are in.
    fn send_chunks(transfer: &mut Transfer, routes: &mut Routes) -> bool {
        let Placement { peer, key, buffer, .. } = transfer.placement;
        let most = routes.max_record() - Record::CHUNK_PREFIX;
        while transfer.offset < buffer.len() {
            let offset = transfer.offset;
            let len = routes.fragment(peer, most.min(buffer.len() - offset));
            // SAFETY: a placed buffer is valid until its transfer ends.
            let bytes = unsafe { part(buffer, offset, len).as_ref() };
            if !routes.write(peer, Class::Data, &Outgoing::chunk(key, offset as u64, bytes)) {
                return false;
            }
            transfer.offset += len;
        }
        true
    }

    /// Takes a chunk from `peer`. `None` if it does not continue its transfer.
    pub fn chunk(&mut self, (peer, key): (Rank, u64), offset: u64, bytes: &[u8]) -> Option<()> {
        let Some(&token) = self.tokens.get(&(peer, key, true)) else { return Some(()) };
        self.cancel(&[token]);
        self.fall_back(token);
        let transfer = self.transfers.get_mut(&token)?;
        let buffer = transfer.placement.buffer;
        if offset != transfer.offset as u64 || bytes.len() > buffer.len() - transfer.offset {
            return None;
        }
        // SAFETY: a placed buffer is ours until its transfer ends, and the provider has let go.
        unsafe { part(buffer, transfer.offset, bytes.len()).as_mut() }.copy_from_slice(bytes);
        transfer.offset += bytes.len();
        if transfer.is_whole() {
            self.end(token, Some(Ok(())));
        }
        Some(())
    }

    /// Acts on a note from `peer`. A request may come before its transfer is placed.
    pub fn note(&mut self, peer: Rank, Note { key, news }: Note) {
        let incoming = matches!(news, News::Withdrawn | News::Sent);
        let token = self.tokens.get(&(peer, key, incoming)).copied();
        if matches!(news, News::Done | News::Declined) {
            self.requests.remove(&(peer, key));
        }
        if matches!(news, News::Ready(_) | News::Copy | News::Done | News::Declined) {
            self.ahead.judge(peer, key, news == News::Done);
        }
        if news == News::Withdrawn {
            self.discard(peer, key);
        }
        match (news, token) {
            (News::Ahead { len, tag, port }, _) => self.expect((peer, key), len, tag, port),
            (News::PortClosed, _) => self.hear_of_closed_port(peer),
            (News::Ready(piece), _) => {
                self.requests.insert((peer, key), Some(piece));
                self.runnable.extend(token);
            }
            (News::Copy, None) => drop(self.requests.insert((peer, key), None)),
            (News::Copy, Some(token)) => {
                self.cancel(&[token]);
                self.fall_back(token);
            }
            (News::Done, Some(token)) => match self.transfers.get_mut(&token) {
                Some(Transfer { stage: Stage::Posted(_), done_since, .. }) => {
                    *done_since = Some(Instant::now());
                }
                _ => self.end(token, Some(Ok(()))),
            },
            (News::Declined | News::Withdrawn, Some(token)) => {
                self.take_back(token);
                self.end(token, Some(Err(Error::Withdrawn { rank: peer })));
            }
            (News::Sent, Some(token)) => {
                self.transfers.entry(token).and_modify(|each| each.ticks_since_sent = Some(0));
            }
            (_, None) => {}
        }
    }

    /// Moves every transfer along, and reports those that have ended.
    pub fn poll(&mut self, routes: &mut Routes, events: &mut impl Events) -> bool {
        for _ in 0..self.runnable.len() {
            let Some(token) = self.runnable.pop_front() else { break };
            let ran = match self.transfers.get_mut(&token) {
                Some(transfer) if transfer.placement.incoming => true,
                Some(transfer) if transfer.stage == Stage::Copying => {
                    Self::send_chunks(transfer, routes)
                }
                _ => self.send_piece(token),
            };
            if !ran {
                self.runnable.push_back(token);
            }
        }
        let moved = self.collect() || self.has_outcomes();
        self.report(events);
        moved
    }

    /// Polls the provider once. Returns whether anything completed.
    pub fn collect(&mut self) -> bool {
        let Some(endpoint) = self.port.endpoint() else { return false };
        let mut completions = std::mem::take(&mut self.completions);
        let healthy = endpoint.poll(|completion| completions.push(completion)).is_ok();
        let moved = !completions.is_empty();
        completions.drain(..).for_each(|completion| self.completed(completion));
        self.completions = completions;
        if !healthy {
            self.close_port();
        }
        moved
    }

    fn completed(&mut self, Completion { token, outcome }: Completion) {
        if token == DISCARDED {
            self.port.discards = self.port.discards.saturating_sub(1);
            return;
        }
        if self.ahead.let_go(token) {
            self.posted -= 1;
            self.broken |= outcome.is_err();
            return;
        }
        let Some(transfer) = self.transfers.get_mut(&token) else { return };
        self.posted -= 1;
        let Stage::Posted(len) = std::mem::replace(&mut transfer.stage, Stage::Waiting) else {
            // A receive that was cancelled before its match leaves the sender waiting.
            if let (Some(tag), Err(_)) = (transfer.ahead, outcome) {
                self.port.discard(tag);
            }
            return;
        };
        let incoming = transfer.placement.incoming;
        if !outcome.is_ok_and(|received| !incoming || received == len) {
            return self.fall_back(token);
        }
        transfer.offset += len;
        transfer.ticks_since_sent = (!incoming).then_some(0);
        if transfer.done_since.is_some() || incoming && transfer.is_whole() {
            self.end(token, Some(Ok(())));
        } else if incoming {
            self.receive_piece(token);
        } else {
            self.runnable.push_back(token);
        }
    }

    /// Forgets a transfer that the provider does not have, and tells whoever needs to know.
    fn end(&mut self, token: u64, outcome: Option<Result<()>>) {
        let Some(transfer) = self.transfers.remove(&token) else { return };
        debug_assert!(!transfer.stage.is_with_provider());
        let Placement { peer, key, incoming, .. } = transfer.placement;
        self.tokens.remove(&(peer, key, incoming));
        let news = match (incoming, &outcome) {
            (true, Some(Ok(()))) => Some(News::Done),
            (true, _) => Some(News::Declined),
            (false, None) => Some(News::Withdrawn),
            (false, Some(_)) => None,
        };
        if let Some(news) = news {
            self.notes.push((peer, Note { key, news }));
        }
        self.ended.extend(outcome.map(|outcome| (token, outcome)));
        if incoming && let Some(queue) = self.queues.get_mut(&peer) {
            queue.growth += usize::from(!queue.waiting.is_empty() && self.posted < POSTED / 2);
            match queue.admitted.iter().position(|&each| each == token) {
                Some(index) => drop(queue.admitted.swap_remove(index)),
                None => queue.waiting.retain(|&each| each != token),
            }
            self.admit(peer);
        }
    }

    fn report(&mut self, events: &mut impl Events) {
        let outcomes = self.ended.drain(..).chain(self.ahead.returned.drain(..));
        outcomes.for_each(|(token, outcome)| events.placed(token, outcome));
    }
}
