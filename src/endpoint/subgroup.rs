//! Making groups. A new group takes a context that its first member has made, so there is nothing
//! to negotiate, and nothing to give back.
#![forbid(unsafe_code)]

use super::Endpoint;
use crate::envelope::Context;
use crate::{Group, Result};

impl Endpoint {
    /// The group of the ranks that share memory with this one, in the job's order.
    pub fn node(&mut self) -> Result<Group> {
        let members = self.observe()?.node.clone();
        Ok(Group::new(Context::NODE, members, self.rank))
    }

    /// A group of the same ranks, whose messages match none of `group`'s. It is a collective.
    pub fn duplicate(&mut self, group: &Group) -> Result<Group> {
        let mut context = [self.observe()?.found_context()?.0];
        self.allreduce(group, &mut context, |first, _| first)?;
        Ok(group.in_context(Context(context[0])))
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
        let context = self.observe()?.found_context()?.0;
        let all = self.allgather(group, &[[colour, key, context]])?;
        let mut part: Vec<_> =
            all.iter().zip(group.members()).filter(|(it, _)| it[0] == colour).collect();
        part.sort_by_key(|(it, _)| it[1]);
        let context = Context(part[0].0[2]);
        Ok(Group::new(context, part.into_iter().map(|(_, &member)| member).collect(), self.rank))
    }
}
