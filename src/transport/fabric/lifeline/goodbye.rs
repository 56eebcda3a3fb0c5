//! How a rank that closes tells its peers, before its listeners stop answering.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{Answer, Dial, Lifelines, MOST_CALLS, Patience, Watch};
use crate::Rank;
use crate::transport::fabric::wire::hello::Farewell;

/// How often a rank that is closing tries again to reach a host.
const RETRIES: u32 = 2;

impl Lifelines {
    /// Says goodbye on every line, and at the `listener` of each of `peers` that has no line and
    /// has not gone. It waits only for their kernels.
    pub fn close(
        &mut self,
        mut peers: impl Iterator<Item = Rank>,
        mut listener: impl FnMut(Rank) -> Option<SocketAddr>,
        acknowledgement: impl Fn(Rank) -> Option<u32>,
    ) {
        let farewell = |peer: Option<Rank>| Farewell::Closed(peer.and_then(&acknowledgement));
        let patience = Patience { retries: self.patience.retries.min(RETRIES), ..self.patience };
        self.dials.clear();
        let mut calls = Vec::new();
        loop {
            self.answer_with(farewell);
            let untold =
                |peer: &Rank| matches!(self.watches.get(peer), None | Some(Watch::Dialling));
            let call = |peer| Some((peer, Dial::new(listener(peer)?, patience)));
            let room = MOST_CALLS - calls.len();
            calls.extend(peers.by_ref().filter(untold).filter_map(call).take(room));
            if calls.is_empty() {
                break;
            }
            calls.retain_mut(|(peer, dial)| {
                let answer = dial.advance(Instant::now());
                if let Some(Answer::Connected(socket)) = &answer {
                    socket.say(&[&self.hello(*peer)[..], &farewell(Some(*peer)).encode()].concat());
                }
                answer.is_none()
            });
            if !calls.is_empty() {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        self.listeners.clear();
    }

    /// Ends every line, those of new callers too: a peer that has called meanwhile may have dropped
    /// the line that has the goodbye on it.
    fn answer_with(&mut self, farewell: impl Fn(Option<Rank>) -> Farewell) {
        self.read();
        while let Some((&number, line)) = self.lines.first_key_value() {
            self.hang_up(number, Some(farewell(line.peer)));
        }
    }
}
