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
    /// The survivors need not have made the same calls before. One that waits for this rank in a
    /// collective that this rank has skipped gets an error, and can then shrink too.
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
        collective::shrink(&mut self.handle, group)
    }
}
