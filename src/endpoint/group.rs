//! Making groups.
#![forbid(unsafe_code)]

use super::Endpoint;
use crate::{Group, Result, collective};

impl Endpoint {
    /// The group of the ranks that share memory with this one, in the job's order.
    pub fn node(&mut self) -> Result<Group> {
        self.handle.with(|engine| engine.node())
    }

    /// A group of the same ranks, whose messages match none of `group`'s. It is a collective.
    pub fn duplicate(&mut self, group: &Group) -> Result<Group> {
        collective::duplicate(&mut self.handle, group)
    }

    /// Divides `group`, and returns the part whose members gave the same `colour` as this one. They
    /// are ordered by `key`, and then as in `group`. It is a collective.
    ///
    /// ```
    /// # let mut ep = nearwire::Endpoint::from_env()?;
    /// let (rank, columns) = (u64::from(ep.rank().0), 4);
    /// let row = ep.split(&ep.world(), rank / columns, rank % columns)?;
    /// assert_eq!(u64::from(row.rank().0), rank % columns);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn split(&mut self, group: &Group, colour: u64, key: u64) -> Result<Group> {
        collective::split(&mut self.handle, group, colour, key)
    }

    /// A group of the members of `group` that have neither failed nor closed, in the same order.
    ///
    /// Every survivor must call it, and all get the same group even if more die meanwhile. One that
    /// dies during the call may still be a member, so be ready to shrink again.
    ///
    /// The survivors need not have made the same calls before. If a member has been lost, or waits for
    /// this rank in a call that it has skipped, the collectives of `group` and of the groups made from it
    /// end with an error on every member, so that all can come here. Once this returns, the messages of
    /// those collectives are gone, and the old groups count their calls afresh.
    ///
    /// Of two live members that cannot reach each other, the job's higher rank is left out, and gets
    /// [`Error::System`](crate::Error::System).
    ///
    /// ```
    /// # use nearwire::{Error, op};
    /// # let mut ep = nearwire::Endpoint::from_env()?;
    /// let (mut group, mut total) = (ep.world(), [0.0]);
    /// if let Err(Error::PeerFailed(_)) = ep.allreduce_into(&group, &[1.5], &mut total, op::sum) {
    ///     group = ep.shrink(&group)?;
    /// }
    /// assert_eq!(group.size(), ep.size());
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn shrink(&mut self, group: &Group) -> Result<Group> {
        self.handle.shrink(group)
    }

    /// Ends the sends, receives and collectives of `group` and of the groups made from it, on every
    /// member, and drops their messages. Later ones fail too, until a [`shrink`](Self::shrink) of
    /// `group` returns. It is no collective, and does not wait.
    ///
    /// Call it before `shrink` if members may be waiting for this rank in plain sends or receives. They
    /// get the error of a member that this rank knows to have failed or closed, or else
    /// [`Error::Revoked`](crate::Error::Revoked). A transfer that has matched still finishes.
    ///
    /// ```
    /// # use nearwire::{Error, Source, Tag};
    /// # let mut ep = nearwire::Endpoint::from_env()?;
    /// let world = ep.world();
    /// ep.revoke(&world)?;
    /// assert!(matches!(ep.recv_vec::<u8>(Source::Any, Tag(0)), Err(Error::Revoked { .. })));
    /// let survivors = ep.shrink(&world)?;
    /// ep.barrier(&survivors)?;
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn revoke(&mut self, group: &Group) -> Result<()> {
        self.handle.with(|engine| engine.revoke(group))?
    }
}
