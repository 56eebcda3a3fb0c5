//! The groups that a C program holds, by names that are not used again.

use std::sync::Arc;

use slab::Slab;

use crate::Group;

#[derive(Default)]
pub(crate) struct NamedGroups {
    /// Each with its name, whose low half is its slot.
    groups: Slab<(u64, Arc<Group>)>,
    serial: u64,
}

impl NamedGroups {
    pub fn insert(&mut self, group: Group) -> u64 {
        self.serial += 1;
        let name = self.serial << 32 | self.groups.vacant_key() as u64;
        self.groups.insert((name, Arc::new(group)));
        name
    }

    /// The pointer is good until the group is removed.
    #[inline]
    pub fn get(&self, name: u64) -> Option<*const Group> {
        self.groups.get(name as u32 as usize).filter(|it| it.0 == name).map(|it| Arc::as_ptr(&it.1))
    }

    /// Returns whether there was such a group.
    pub fn remove(&mut self, name: u64) -> bool {
        self.get(name).map(|_| self.groups.remove(name as u32 as usize)).is_some()
    }
}
