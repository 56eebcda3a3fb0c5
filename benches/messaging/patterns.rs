//! What ranks 0 and 1 do. Both run the same code, and every payload is checked.

use std::time::{Duration, Instant};

use nearwire::{Endpoint, Rank, Result, Tag};
use rustix::time::{ClockId, clock_gettime};

const DATA: Tag = Tag(1 << 32);
const ACK: Tag = Tag(2 << 32);
const WINDOW: usize = 64;
/// The sender writes, and the receiver reads, one word of each cache line.
const LINE_WORDS: usize = 8;

#[derive(Clone, Copy)]
pub enum Pattern {
    /// Blocking messages of `size` bytes, in turn.
    PingPong,
    /// The same with loans, of which only the first word is touched.
    Loans,
    /// Windows of non-blocking one-word messages.
    Windows,
    /// `size` receives are posted, and their messages come in reverse order.
    Posted,
    /// `size` messages are unexpected, and received in reverse order.
    Early,
    /// Ranks 0 and 1 play ping-pong until a message from rank 2 has reached rank 0.
    Interrupted,
}

impl Pattern {
    pub const ALL: [Self; 6] =
        [Self::PingPong, Self::Loans, Self::Windows, Self::Posted, Self::Early, Self::Interrupted];

    /// Runs whole rounds, and scales their time to `messages`.
    pub fn run(self, ep: &mut Endpoint, size: usize, messages: u64) -> Result<Duration> {
        let (words, per_round) = match self {
            Self::PingPong => (size / 8, 2),
            Self::Loans => (0, 2),
            Self::Interrupted => return interrupted(ep),
            Self::Windows => (WINDOW, WINDOW),
            Self::Posted | Self::Early => (size, size),
        };
        let (mut outgoing, mut incoming) = (vec![1; words], vec![1; words]);
        let rounds = messages.div_ceil(per_round as u64);
        acknowledge(ep, Rank(1))?;
        let start = Instant::now();
        for round in 0..rounds {
            match self {
                Self::PingPong | Self::Interrupted => {
                    ping_pong(ep, &mut outgoing, &mut incoming, round)?
                }
                Self::Loans => loans(ep, size / 8, round)?,
                Self::Windows => window(ep, &mut incoming, round)?,
                Self::Posted => deep_queue(ep, &mut incoming, round, Rank(1))?,
                Self::Early => deep_queue(ep, &mut incoming, round, Rank(0))?,
            }
        }
        Ok(start.elapsed().mul_f64(messages as f64 / (rounds * per_round as u64) as f64))
    }
}

fn partner(ep: &Endpoint) -> Rank {
    Rank(1 - ep.rank().0)
}

fn acknowledge(ep: &mut Endpoint, from: Rank) -> Result<()> {
    if ep.rank() == from {
        return ep.send(partner(ep), ACK, &[0u8; 0]);
    }
    ep.recv(from, ACK, &mut [0u8; 0]).map(drop)
}

fn ping_pong(
    ep: &mut Endpoint,
    outgoing: &mut [u64],
    incoming: &mut [u64],
    round: u64,
) -> Result<()> {
    for sender in [Rank(0), Rank(1)] {
        if ep.rank() == sender {
            outgoing.iter_mut().step_by(LINE_WORDS).for_each(|word| *word = round);
            ep.send(partner(ep), DATA, outgoing)?;
        } else {
            ep.recv(sender, DATA, incoming)?;
            assert!(incoming.iter().step_by(LINE_WORDS).all(|&word| word == round));
        }
    }
    Ok(())
}

fn loans(ep: &mut Endpoint, words: usize, round: u64) -> Result<()> {
    for sender in [Rank(0), Rank(1)] {
        if ep.rank() == sender {
            let mut loan = ep.loan::<u64>(words)?;
            loan[0] = round;
            ep.send_loan(partner(ep), DATA, loan)?;
        } else {
            let view = ep.recv_view::<u64>(sender, DATA)?;
            assert!(view.len() == words && view[0] == round);
        }
    }
    Ok(())
}

fn window(ep: &mut Endpoint, words: &mut [u64], round: u64) -> Result<()> {
    let sending = ep.rank() == Rank(0);
    words.fill(if sending { round } else { !0 });
    ep.scope(|s| {
        words.iter_mut().try_for_each(|word| {
            if sending { s.send(Rank(1), DATA, word) } else { s.recv(Rank(0), DATA, word) }
                .map(drop)
        })
    })?;
    assert!(words.iter().all(|&word| word == round));
    acknowledge(ep, Rank(1))
}

/// The leader starts all its operations, and only then does the other, in reverse.
fn deep_queue(ep: &mut Endpoint, words: &mut [u64], round: u64, leader: Rank) -> Result<()> {
    let (sending, leading, peer) = (ep.rank() == Rank(0), ep.rank() == leader, partner(ep));
    words
        .iter_mut()
        .zip(round..)
        .for_each(|(word, value)| *word = if sending { value } else { !0 });
    if !leading {
        acknowledge(ep, leader)?;
    }
    ep.scope(|s| {
        let mut tagged = words.iter_mut().enumerate();
        while let Some((tag, word)) = if leading { tagged.next() } else { tagged.next_back() } {
            let tag = Tag(tag as u64);
            if sending { s.send(peer, tag, word) } else { s.recv(peer, tag, word) }?;
        }
        if leading {
            s.send(peer, ACK, &[0u8; 0])?;
        }
        Ok(())
    })?;
    assert!(words.iter().zip(round..).all(|(&word, value)| word == value));
    acknowledge(ep, Rank(1))
}

/// On rank 0, the time from the end of rank 2's send until the engine has the message.
fn interrupted(ep: &mut Endpoint) -> Result<Duration> {
    const PAUSE: Duration = Duration::from_millis(2);
    let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap();
    let (mut going, mut sent_at) = (1u64, 0u64);
    match ep.rank() {
        Rank(0) => {
            let before = ep.snapshot()?.fabric.received;
            let mut seen_at = now();
            while going == 1 {
                going = u64::from(ep.snapshot()?.fabric.received == before);
                seen_at = now();
                ep.send(Rank(1), DATA, &going)?;
                ep.recv(Rank(1), DATA, &mut 0u64)?;
            }
            ep.recv(Rank(2), DATA, &mut 0u64)?;
            ep.recv(Rank(2), ACK, &mut sent_at)?;
            return Ok(seen_at.saturating_sub(Duration::from_nanos(sent_at)));
        }
        Rank(1) => {
            while going == 1 {
                ep.recv(Rank(0), DATA, &mut going)?;
                ep.send(Rank(0), DATA, &going)?;
            }
        }
        _ => {
            std::thread::sleep(PAUSE);
            ep.send(Rank(0), DATA, &going)?;
            sent_at = now().as_nanos() as u64;
            std::thread::sleep(PAUSE);
            ep.send(Rank(0), ACK, &sent_at)?;
        }
    }
    Ok(Duration::ZERO)
}
