//! Makes the connection to a peer, by calling it or by taking its call.
#![forbid(unsafe_code)]

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::probes::End;
use super::{Answer, Dial, Socket, Tcp};
use crate::Rank;
use crate::transport::wire::hello;

impl Tcp {
    /// Finds out where `peer` listens, or else gives it up.
    pub(super) fn locate(&mut self, peer: Rank) -> Option<SocketAddr> {
        self.roster.listener(peer).map_err(|reason| self.give_up(peer, &reason)).ok()
    }

    /// Starts to connect to `peer`, unless that has been done, and waits for at most `limit`.
    #[inline]
    pub(in crate::transport) fn dial(&mut self, peer: Rank, limit: Duration) {
        let stream = self.streams.open(peer);
        if !(stream.is_open() || stream.ended || stream.dial.is_some()) {
            self.streams.open(peer).dial = self.locate(peer).map(|to| Dial::new(to, self.patience));
            self.advance_dial(peer);
            self.streams.open(peer).dial.iter().for_each(|dial| dial.wait(limit));
            self.advance_dial(peer);
        }
    }

    pub(super) fn advance_dial(&mut self, peer: Rank) {
        let stream = self.streams.open(peer);
        let Some(dial) = &mut stream.dial else { return };
        let end = match dial.advance(Instant::now()) {
            None => return,
            // A listener that hangs up before the hello has taken this rank for a stranger.
            Some(Answer::Connected(socket)) if socket.is_readable() => {
                return *dial = Dial::new(dial.to, self.patience);
            }
            Some(Answer::Connected(socket)) => match self.adopt(&socket, peer) {
                Ok(()) => {
                    socket.say(&hello::encode(self.job.key, self.job.rank, peer));
                    return self.streams.open(peer).dialled = Some(socket);
                }
                Err(error) => End::Lost(format!("it cannot be watched: {error}")),
            },
            Some(Answer::Refused) => End::Vanished,
            // A rank that is closing has not tried for long enough to tell others of a death.
            Some(Answer::Unreachable(why)) => {
                let end = if stream.said_goodbye { End::Lost } else { End::Dead };
                end(format!("its host cannot be reached: {why}"))
            }
        };
        self.end(peer, end);
    }

    /// Prepares a new connection to `peer`, which needs no dial from then on.
    fn adopt(&mut self, socket: &Socket, peer: Rank) -> io::Result<()> {
        socket.keep_alive(self.host_timeout)?;
        socket.send_at_once()?;
        self.poller.watch(socket, peer.0.into())?;
        let stream = self.streams.open(peer);
        (stream.first_buffer, stream.dial) = (socket.send_buffer(), None);
        Ok(())
    }

    /// Takes every waiting call. One from a rank that has ended may still hold its last records.
    #[cold]
    pub(super) fn accept(&mut self) {
        for (peer, socket) in self.listeners.accept(&self.job, &self.poller) {
            let stream = self.streams.open(peer);
            let is_wanted = stream.accepted.is_none() && !stream.banned;
            if is_wanted && self.locate(peer).is_some() && self.adopt(&socket, peer).is_ok() {
                let (yields, stream) = (self.job.rank > peer, self.list(peer));
                (stream.accepted, stream.yields) = (Some(socket), yields);
                self.poller.readable.push(peer);
            }
        }
    }
}
