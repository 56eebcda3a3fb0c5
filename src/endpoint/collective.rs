//! Collectives, and making groups. A new group takes a context that its first member has made, so
//! there is nothing to negotiate, and nothing to give back.
#![forbid(unsafe_code)]

use bytemuck::Pod;

use super::Endpoint;
use crate::envelope::Context;
use crate::{Group, Rank, Result, collective};

/// Every member of a group must call the same collectives in the same order, one at a time. If one
/// has failed or closed, those whose result depends on it get its error.
impl Endpoint {
    /// Returns once every member of `group` has called it.
    pub fn barrier(&mut self, group: &Group) -> Result<()> {
        collective::barrier(&mut self.handle, group)
    }

    /// Copies `data` from the member `root` to every other, whose slices must be as long.
    pub fn broadcast<T: Pod>(&mut self, group: &Group, root: Rank, data: &mut [T]) -> Result<()> {
        collective::broadcast(&mut self.handle, group, root, bytemuck::cast_slice_mut(data))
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
        collective::allreduce(&mut self.handle, group, data, combine)
    }

    /// Every member's `data`, end to end in rank order. All must give the same number of items.
    pub fn allgather<T: Pod>(&mut self, group: &Group, data: &[T]) -> Result<Vec<T>> {
        collective::allgather(&mut self.handle, group, data)
    }

    /// The group of the ranks that share memory with this one, in the job's order.
    pub fn node(&mut self) -> Result<Group> {
        let members = self.handle.with(|engine| engine.node())?;
        Ok(Group::new(Context::NODE, members, self.rank()))
    }

    /// A group of the same ranks, whose messages match none of `group`'s. It is a collective.
    pub fn duplicate(&mut self, group: &Group) -> Result<Group> {
        let mut context = [self.handle.with(|engine| engine.found_context())??.0];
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
        let context = self.handle.with(|engine| engine.found_context())??.0;
        let all = self.allgather(group, &[[colour, key, context]])?;
        let mut part: Vec<_> =
            all.iter().zip(group.members()).filter(|(it, _)| it[0] == colour).collect();
        part.sort_by_key(|(it, _)| it[1]);
        let context = Context(part[0].0[2]);
        Ok(Group::new(context, part.into_iter().map(|(_, &member)| member).collect(), self.rank()))
    }
}
