//! A network that advances every rank's run, in a random order and as unkindly as the rules allow.
//!
//! A send may wait for its receive, and is then read only at the last moment. A message is written in
//! fragments of any length. So a step that touches a busy buffer gives a wrong result.

use std::collections::HashMap;
use std::sync::Arc;

use fastrand::Rng;

use crate::buffer::Region;
use crate::engine::schedule::{OFFER, Port, Run};
use crate::engine::{Completion, Held, Mode, OpId, Target};
use crate::envelope::{Envelope, Pattern};
use crate::group::Address;
use crate::{Error, Failure, Rank, Result, Status};

enum Payload {
    Copied(Vec<u8>),
    Waiting(OpId, Region),
}

struct Receive {
    id: OpId,
    pattern: Pattern,
    /// `None` for one that makes a vector.
    buffer: Option<Region>,
}

#[derive(Default)]
struct Mailbox {
    messages: Vec<(Envelope, Payload)>,
    receives: Vec<Receive>,
}

pub struct Network {
    rng: Rng,
    /// The rank whose turn it is.
    me: Rank,
    nodes: Vec<u32>,
    mailboxes: Vec<Mailbox>,
    /// How many more messages each rank starts before it dies.
    lives: Vec<usize>,
    finished: HashMap<OpId, Result<(Held, Status)>>,
    operations: u64,
    events: u64,
}

impl Network {
    pub fn new(rng: Rng, nodes: &[u32], lives: Vec<usize>) -> Self {
        let (nodes, mailboxes) =
            (nodes.to_vec(), nodes.iter().map(|_| Mailbox::default()).collect());
        let finished = HashMap::new();
        Self { rng, me: Rank(0), nodes, mailboxes, lives, finished, operations: 0, events: 0 }
    }

    /// Gives each rank's outcome, or `None` if it died first. Panics if one would wait for ever, or
    /// if a message to a living rank is left over.
    pub fn run(&mut self, runs: &mut [Run]) -> Vec<Option<Result<()>>> {
        let mut outcomes = vec![None; runs.len()];
        let mut active: Vec<_> = (0..runs.len()).collect();
        let mut failed = Vec::new();
        while !active.is_empty() {
            let (before, is_thorough) = ((self.events, active.len()), self.rng.u8(..3) == 0);
            active.retain(|&rank| {
                self.me = Rank(rank as u32);
                if self.lives[rank] > 0 && (is_thorough || self.rng.bool()) {
                    self.deliver();
                    if runs[rank].advance(self) && self.lives[rank] > 0 {
                        outcomes[rank] = Some(runs[rank].end().unwrap());
                    }
                }
                if self.lives[rank] == 0 {
                    self.bury();
                } else if matches!(outcomes[rank], Some(Err(_))) {
                    failed.push(self.me);
                }
                self.lives[rank] > 0 && outcomes[rank].is_none()
            });
            failed.iter().for_each(|&rank| self.turn_offers_away(rank));
            assert!(!is_thorough || before != (self.events, active.len()), "{active:?} hang");
        }
        let mut living = self.mailboxes.iter().zip(&self.lives).filter(|(_, lives)| **lives > 0);
        let is_stray = |(from, _): &(Envelope, _)| self.lives[from.source.index()] > 0;
        assert!(living.all(|(it, _)| it.receives.is_empty() && !it.messages.iter().any(is_stray)));
        outcomes
    }

    /// Matches what can be matched of this rank's receives, and fails those that nothing will match.
    fn deliver(&mut self) {
        for receive in std::mem::take(&mut self.mailboxes[self.me.index()].receives) {
            let messages = &mut self.mailboxes[self.me.index()].messages;
            let found = messages.iter().position(|(envelope, _)| receive.pattern.matches(envelope));
            match (found.map(|nth| messages.remove(nth)), receive.pattern.source) {
                (Some((envelope, payload)), _) => self.transfer(envelope, payload, &receive),
                (None, Some(from)) if self.is_dead(from) => {
                    self.finish(receive.id, Err(lost(from)))
                }
                (None, _) => self.mailboxes[self.me.index()].receives.push(receive),
            }
        }
    }

    fn transfer(
        &mut self,
        Envelope { source, tag, .. }: Envelope,
        payload: Payload,
        receive: &Receive,
    ) {
        let bytes = match payload {
            Payload::Copied(bytes) => bytes,
            Payload::Waiting(send, region) => {
                self.finish(send, Ok(Default::default()));
                copy_of(&region)
            }
        };
        let status = Status { source, tag, len: bytes.len() };
        let Some(buffer) = receive.buffer else {
            return self.finish(receive.id, Ok((Held::Vector(Box::new(bytes)), status)));
        };
        let fragment = self.rng.usize(bytes.len() / 4..=bytes.len()).max(1);
        bytes.chunks(fragment).enumerate().for_each(|(nth, it)| buffer.write(nth * fragment, it));
        let outcome = match buffer.len() {
            capacity if capacity < status.len => Err(Error::Truncated { status, capacity }),
            _ => Ok((Held::Nothing, status)),
        };
        self.finish(receive.id, outcome);
    }

    /// Loses what this rank had not handed over, and fails the sends that wait for it.
    fn bury(&mut self) {
        let me = self.me;
        for mailbox in &mut self.mailboxes {
            mailbox
                .messages
                .retain(|(it, payload)| it.source != me || matches!(payload, Payload::Copied(_)));
        }
        for (_, payload) in std::mem::take(&mut self.mailboxes[me.index()]).messages {
            if let Payload::Waiting(send, _) = payload {
                self.finish(send, Err(lost(me)));
            }
        }
    }

    /// Does what the engine's inquiry would, for a rank that has left a sparse exchange.
    fn turn_offers_away(&mut self, rank: Rank) {
        let messages = &mut self.mailboxes[rank.index()].messages;
        let offers: Vec<_> = messages.extract_if(.., |(it, _)| it.tag.0 & OFFER != 0).collect();
        for (_, payload) in offers {
            if let Payload::Waiting(send, _) = payload {
                self.finish(send, Err(Error::Withdrawn { rank }));
            }
        }
    }

    fn is_dead(&self, rank: Rank) -> bool {
        self.lives[rank.index()] == 0
    }

    fn finish(&mut self, id: OpId, outcome: Result<(Held, Status)>) {
        self.events += 1;
        self.finished.insert(id, outcome);
    }

    /// Names a new operation, and says whether this rank lives to start it.
    fn start(&mut self) -> (OpId, bool) {
        let lives = &mut self.lives[self.me.index()];
        *lives = lives.saturating_sub(1);
        (self.operations, self.events) = (self.operations + 1, self.events + 1);
        (OpId(self.operations), *lives > 0)
    }

    fn post(&mut self, pattern: Pattern, buffer: Option<Region>) -> OpId {
        let (id, _) = self.start();
        self.mailboxes[self.me.index()].receives.push(Receive { id, pattern, buffer });
        id
    }
}

impl Port for Network {
    fn send(&mut self, to: &Address, payload: &Region, mode: Mode) -> OpId {
        let (id, is_alive) = self.start();
        if self.is_dead(to.to) {
            self.finish(id, Err(lost(to.to)));
        } else if is_alive {
            let (envelope, waits) =
                (to.label(0).sent_by(self.me), mode == Mode::Synchronous || self.rng.bool());
            let payload = if waits {
                Payload::Waiting(id, *payload)
            } else {
                Payload::Copied(copy_of(payload))
            };
            self.mailboxes[to.to.index()].messages.push((envelope, payload));
            return if waits { id } else { OpId::NONE };
        }
        id
    }

    fn recv(&mut self, from: Pattern, buffer: &Region, _: bool) -> Result<Status, OpId> {
        let id = self.post(from, Some(*buffer));
        if self.rng.bool() && !self.is_dead(self.me) {
            self.deliver();
        }
        self.take_success(id).ok_or(id)
    }

    fn recv_offer(&mut self, from: Pattern, _: Target) -> OpId {
        self.post(from, None)
    }

    fn take_success(&mut self, id: OpId) -> Option<Status> {
        self.finished.get(&id)?.as_ref().ok()?;
        self.collect(id)?.outcome.ok().map(|(_, status)| status)
    }

    fn collect(&mut self, id: OpId) -> Option<Completion> {
        let outcome = self.finished.remove(&id)?;
        self.events += 1;
        Some(Completion { word: 0, outcome, pending: false })
    }

    fn withdraw_unmatched(&mut self, id: OpId) -> bool {
        // An engine would have matched it already with any message that has come.
        self.deliver();
        self.mailboxes[self.me.index()].receives.extract_if(.., |it| it.id == id).count() == 1
    }

    fn may_reduce_in_ring(&self, peer: Rank) -> bool {
        self.nodes[peer.index()] == self.nodes[self.me.index()]
    }

    fn gains_by_sending_early(&mut self, _: Rank, _: usize, _: bool) -> bool {
        false
    }

    fn revocation(&mut self, _: crate::envelope::Context) -> Option<Error> {
        None
    }

    fn job_size(&self) -> u32 {
        self.nodes.len() as u32
    }

    fn host(&mut self, _: Rank) -> Arc<str> {
        "here".into()
    }
}

fn copy_of(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.part(0, bytes.len()).copy_to(&mut bytes);
    bytes
}

fn lost(rank: Rank) -> Error {
    Error::PeerFailed(Arc::new(Failure { rank, host: "here".into(), cause: "on purpose".into() }))
}
