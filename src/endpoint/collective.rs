//! The collectives, each in a logarithmic number of steps, in a context of the group's own.
//!
//! A rank that meets trouble still takes every step, but sends word of the trouble in place of
//! data. So it reaches everyone who depends on that rank, nobody is left waiting, and no message is
//! left over for the next collective.
#![forbid(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;

use super::Endpoint;
use crate::transport::Transport;
use crate::{Error, Failure, Group, Rank, Result, Status, Tag, Tags};

/// The high half of a tag: which collective a message is for, or which trouble it tells of. The low
/// half of a trouble is the job's rank of the peer concerned.
mod kind {
    pub const BARRIER: u64 = 1;
    pub const BROADCAST: u64 = 2;
    pub const ALLREDUCE: u64 = 3;
    pub const ALLGATHER: u64 = 4;
    pub const FAILED: u64 = 5;
    pub const CLOSED: u64 = 6;
    pub const MISMATCH: u64 = 7;
}

/// Every member of a group must call the same collectives in the same order, one at a time. If one
/// has failed or closed, those whose result depends on it get its error.
impl Endpoint {
    /// Returns once every member of `group` has called it.
    pub fn barrier(&mut self, group: &Group) -> Result<()> {
        let mut steps = Steps::new(self, group, kind::BARRIER)?;
        let (rank, size) = (group.rank().0, group.size());
        for distance in doublings(size) {
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            steps.exchange::<u8>(Some((to, &[])), Some((from, &mut [])));
        }
        steps.outcome()
    }

    /// Copies `data` from the member `root` to every other, whose slices must be as long.
    pub fn broadcast<T: Pod>(&mut self, group: &Group, root: Rank, data: &mut [T]) -> Result<()> {
        group.at(root).resolve(self.size)?;
        let mut steps = Steps::new(self, group, kind::BROADCAST)?;
        let size = group.size();
        let place = (group.rank().0 + size - root.0) % size;
        for distance in doublings(size) {
            if place < distance && place + distance < size {
                steps.exchange(Some(((place + distance + root.0) % size, data)), None);
            } else if (distance..2 * distance).contains(&place) {
                steps.exchange(None, Some(((place - distance + root.0) % size, data)));
            }
        }
        steps.outcome()
    }

    /// Combines the members' `data`, item by item, and leaves the result in it.
    ///
    /// `combine` should be associative, and gets the lower ranks' value first. Every member
    /// computes the same expression, so even a floating-point sum has the same bits on all.
    ///
    /// ```
    /// # let mut ep = nearwire::Endpoint::from_env()?;
    /// let mut total = [u64::from(ep.rank().0) + 1];
    /// ep.allreduce(&ep.world(), &mut total, |a, b| a + b)?;
    /// assert_eq!(total[0], (1..=u64::from(ep.size())).sum());
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn allreduce<T: Pod>(
        &mut self,
        group: &Group,
        data: &mut [T],
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let mut steps = Steps::new(self, group, kind::ALLREDUCE)?;
        let (rank, size) = (group.rank().0, group.size());
        // The first ranks pair up, until a power of two are left.
        let core = 1 << size.ilog2();
        let pairs = size - core;
        let paired = rank < 2 * pairs;
        if paired && rank % 2 == 0 {
            steps.exchange(Some((rank + 1, data)), None);
            steps.exchange(None, Some((rank + 1, data)));
            return steps.outcome();
        }
        let mut theirs = data.to_vec();
        let mut absorb = |steps: &mut Steps<'_>, data: &mut [T], partner: u32, both_ways: bool| {
            steps.exchange(both_ways.then_some((partner, data)), Some((partner, &mut theirs)));
            for (own, &other) in data.iter_mut().zip(&theirs).filter(|_| steps.trouble.is_none()) {
                let (lower, higher) = if partner < rank { (other, *own) } else { (*own, other) };
                *own = combine(lower, higher);
            }
        };
        if paired {
            absorb(&mut steps, data, rank - 1, false);
        }
        let place = if paired { rank / 2 } else { rank - pairs };
        for partner in doublings(core).map(|distance| place ^ distance) {
            let partner = if partner < pairs { 2 * partner + 1 } else { partner + pairs };
            absorb(&mut steps, data, partner, true);
        }
        if paired {
            steps.exchange(Some((rank - 1, data)), None);
        }
        steps.outcome()
    }

    /// Every member's `data`, end to end in rank order. All must give the same number of items.
    pub fn allgather<T: Pod>(&mut self, group: &Group, data: &[T]) -> Result<Vec<T>> {
        let mut steps = Steps::new(self, group, kind::ALLGATHER)?;
        let (rank, size) = (group.rank().0, group.size());
        let items = |ranks: u32| ranks as usize * data.len();
        // Until the end, this rank's part comes first and those of the following ranks after it.
        let mut all = data.repeat(size as usize);
        for distance in doublings(size) {
            let count = items(distance.min(size - distance));
            let (known, unknown) = all.split_at_mut(items(distance));
            let (to, from) = ((rank + size - distance) % size, (rank + distance) % size);
            steps.exchange(Some((to, &known[..count])), Some((from, &mut unknown[..count])));
        }
        all.rotate_right(items(rank));
        steps.outcome().map(|()| all)
    }
}

/// 1, 2, 4 and so on, below `size`.
fn doublings(size: u32) -> impl Iterator<Item = u32> {
    (0..u32::BITS).map(|step| 1 << step).take_while(move |&distance| distance < size)
}

/// One rank's way through one collective.
struct Steps<'a> {
    endpoint: &'a mut Endpoint,
    group: Group,
    kind: u64,
    trouble: Option<Error>,
}

impl<'a> Steps<'a> {
    fn new(endpoint: &'a mut Endpoint, group: &Group, kind: u64) -> Result<Self> {
        if group.members()[group.rank().index()] != endpoint.rank {
            return Err(Error::invalid("this group belongs to another endpoint"));
        }
        let group = group.in_context(group.context().collective());
        Ok(Self { endpoint, group, kind, trouble: None })
    }

    fn exchange<T: Pod>(&mut self, send: Option<(u32, &[T])>, receive: Option<(u32, &mut [T])>) {
        let tag = Tag(match &self.trouble {
            None => self.kind << 32,
            Some(Error::PeerFailed(failure)) => kind::FAILED << 32 | u64::from(failure.rank.0),
            Some(Error::PeerClosed { rank, .. }) => kind::CLOSED << 32 | u64::from(rank.0),
            Some(_) => kind::MISMATCH << 32,
        });
        let send = send.map(|(to, data)| (to, if self.trouble.is_none() { data } else { &[] }));
        let expected = receive.as_ref().map_or(0, |(_, buffer)| size_of_val(*buffer));
        let group = &self.group;
        let mut received = Ok(None);
        let sent = self.endpoint.scope(|scope| {
            // As bytes, so that a message of any length is taken.
            let receive = receive.map(|(from, buffer)| {
                scope.recv(
                    group.at(Rank(from)),
                    Tags::ANY,
                    bytemuck::cast_slice_mut::<T, u8>(buffer),
                )
            });
            send.map(|(to, data)| scope.send(group.at(Rank(to)), tag, data)).transpose()?;
            received = receive.map(|ticket| scope.conclude(ticket?)).transpose();
            Ok(())
        });
        let checked = match received {
            Ok(None) => Ok(()),
            Ok(Some(status)) | Err(Error::Truncated { status, .. }) => self.check(status, expected),
            Err(error) => Err(error),
        };
        self.trouble = self.trouble.take().or(checked.and(sent).err());
    }

    fn check(&mut self, status: Status, expected: usize) -> Result<()> {
        let rank = Rank((status.tag.0 as u32).min(self.endpoint.size - 1));
        let mut host = || Ok(self.endpoint.observe()?.wire.host(rank));
        match status.tag.0 >> 32 {
            kind if kind == self.kind && status.len == expected => Ok(()),
            kind::CLOSED => Err(Error::PeerClosed { rank, host: host()? }),
            kind::FAILED => {
                let cause = "another rank lost it during a collective".into();
                Err(Error::PeerFailed(Arc::new(Failure { rank, host: host()?, cause })))
            }
            _ => Err(Error::invalid(
                "the ranks disagree on which collective to call, or on its length",
            )),
        }
    }

    fn outcome(self) -> Result<()> {
        self.trouble.map_or(Ok(()), Err)
    }
}
