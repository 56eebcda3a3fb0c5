//! Lets a provider connect only while the peer is known to poll.
//!
//! psm connects inside the first send, and aborts the process if the peer does not answer in time.
//! So packets go on the stream at first, and the sender *asks* there. A peer that reads the question
//! says that it is *ready*, and stays in its poll until the sender is *done*: connected, or tired of
//! waiting. A sender that was not answered asks again after a tick, if it has sent more.
//!
//! The endpoint for payloads connects in the same way, and payloads are copied until it has. A rank
//! that is connecting one endpoint does not poll the other. So that two ranks cannot wait for each
//! other, none connects for payloads while it is ready for packets.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Fabric;
use super::tcp::has_forked;
use super::wire::packet::{Record, Step};
use crate::Rank;
use crate::transport::Events;

/// How long a rank waits for peers to be ready.
const ASKER_PATIENCE: Duration = Duration::from_millis(5);

/// How long a rank that is ready waits for an asker that has been stopped. An asker relies on only
/// the first half of that.
const ANSWERER_PATIENCE: Duration = Duration::from_secs(1);

/// A rank takes part only if it could open this many more descriptors.
const SPARE_DESCRIPTORS: usize = 8;

#[derive(Default)]
pub(super) struct Handshakes {
    /// Tells an answer to the latest questions from one that comes too late.
    round: u32,
    /// Each with the question, and the time of that or of the answer.
    asked: Vec<(Rank, Step, Instant)>,
    answered: Vec<(Rank, Step, Instant)>,
}

impl Fabric {
    #[inline]
    pub(super) fn has_handshakes_due(&self) -> bool {
        self.routes.packets.as_ref().is_some_and(|packets| {
            !(packets.unconnected.is_empty()
                && self.bulk.port.unconnected.is_empty()
                && self.handshakes.answered.is_empty())
        })
    }

    /// Asks the peers that have been sent to, and polls until no handshake is under way.
    #[cold]
    pub(super) fn shake_hands(&mut self, events: &mut impl Events) {
        let Some(packets) = &mut self.routes.packets else { return };
        let (wanted, question) = match packets.unconnected.is_empty() {
            false => (&mut packets.unconnected, Step::Ask),
            true => (&mut self.bulk.port.unconnected, Step::AskForPayloads),
        };
        let (mut asked, began) = (std::mem::take(wanted), Instant::now());
        asked.retain(|&peer| self.may_connect(peer));
        self.handshakes.round = self.handshakes.round.wrapping_add(1);
        asked.iter().for_each(|&peer| self.say(peer, question, self.handshakes.round));
        self.handshakes.asked = asked.into_iter().map(|peer| (peer, question, began)).collect();
        while !(self.handshakes.asked.is_empty() && self.handshakes.answered.is_empty()) {
            self.polls_to_streams = 0;
            let pass = Instant::now();
            if !(self.bulk.collect() | self.poll_once(events)) {
                std::thread::yield_now();
            }
            // A rank that was held up has not kept its promise yet, and an asker may be connecting.
            if pass.elapsed() > ANSWERER_PATIENCE / 2 {
                self.handshakes.answered.iter_mut().for_each(|(.., since)| *since = Instant::now());
            }
            if began.elapsed() > ASKER_PATIENCE {
                for (peer, ..) in std::mem::take(&mut self.handshakes.asked) {
                    self.say(peer, Step::Done, 0);
                }
            }
            self.handshakes.answered.retain(|&(peer, _, since)| {
                since.elapsed() < ANSWERER_PATIENCE && self.routes.streams.is_open(peer)
            });
        }
    }

    #[cold]
    pub(super) fn hear_handshake(&mut self, peer: Rank, step: Step, round: u32) {
        let may_connect = self.may_connect(peer);
        let may_answer = may_connect && (step == Step::Ask || self.bulk.is_using_provider());
        let Handshakes { round: latest, asked, answered } = &mut self.handshakes;
        match (step, &mut self.routes.packets) {
            (Step::Ask | Step::AskForPayloads, _) if may_answer => {
                answered.push((peer, step, Instant::now()));
                self.say(peer, Step::Ready, round);
            }
            (Step::Ready, Some(packets)) if round == *latest => {
                let question = asked.extract_if(.., |&mut (each, ..)| each == peer).next();
                match question.filter(|it| may_connect && it.2.elapsed() < ANSWERER_PATIENCE / 2) {
                    Some((_, Step::Ask, _)) => packets.connect(&mut self.routes.streams, peer),
                    Some(_) if answered.iter().all(|it| it.1 != Step::Ask) => {
                        self.bulk.port.connect(peer);
                    }
                    _ => {}
                }
                self.say(peer, Step::Done, 0);
            }
            (Step::Done, _) => answered.retain(|&(each, ..)| each != peer),
            _ => {}
        }
    }

    /// psm ends the process if it lacks a descriptor. Within a host it also needs a named file,
    /// which a forked child removes when it exits.
    fn may_connect(&self, peer: Rank) -> bool {
        let spare =
            [(); SPARE_DESCRIPTORS].map(|()| self.routes.streams.descriptor().try_clone_to_owned());
        spare.iter().all(Result::is_ok)
            && !(has_forked() && self.roster.known_host(peer) == self.job.host)
    }

    fn say(&mut self, peer: Rank, step: Step, round: u32) {
        self.routes.streams.push(peer, &Record::handshake(step, round), false);
        self.routes.streams.flush();
    }
}
