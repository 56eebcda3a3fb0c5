//! Groups, and making them. `messages`, `pickled` and `collective` add their other methods.

use std::sync::Arc;

use pyo3::prelude::*;

use crate::handles::Handles;

/// Some of the job's ranks, numbered from zero. A message that is sent in a group is only ever
/// matched in that group.
#[pyclass(frozen, subclass, module = "nearwire")]
pub struct Group {
    pub handles: Arc<Handles>,
    pub group: nearwire::Group,
}

#[pymethods]
impl Group {
    /// This process's rank in the group.
    #[getter]
    pub fn rank(&self) -> u32 {
        self.group.rank().0
    }

    /// How many ranks the group has.
    #[getter]
    pub fn size(&self) -> u32 {
        self.group.size()
    }

    /// The job's rank of each member, in the group's order.
    #[getter]
    fn members(&self) -> Vec<u32> {
        self.group.members().iter().map(|rank| rank.0).collect()
    }

    /// A group of the same ranks, whose messages match none of this one's. It is a collective.
    fn duplicate(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, |ep| ep.duplicate(&self.group))
    }

    /// The members that gave the same `colour`, ordered by `key` and then as here. It is a collective.
    #[pyo3(signature = (colour, key = 0))]
    fn split(&self, py: Python<'_>, colour: i64, key: i64) -> PyResult<Self> {
        self.derive(py, |ep| ep.split(&self.group, colour as u64, key.abs_diff(i64::MIN)))
    }

    /// The members that have neither failed nor closed. Every survivor must call it.
    fn shrink(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, |ep| ep.shrink(&self.group))
    }

    /// Ends the sends, receives and collectives of this group and of those made from it, on every
    /// member, until it is shrunk.
    fn revoke(&self, py: Python<'_>) -> PyResult<()> {
        self.handles.call(py, |ep| ep.revoke(&self.group))
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let (class, it) = (this.get_type().name()?, this.get());
        Ok(format!("<nearwire.{class}: rank {} of {}>", it.rank(), it.size()))
    }
}

impl Group {
    pub fn derive(
        &self,
        py: Python<'_>,
        make: impl FnOnce(&mut nearwire::Endpoint) -> nearwire::Result<nearwire::Group>,
    ) -> PyResult<Self> {
        Ok(Self { group: self.handles.call(py, make)?, handles: self.handles.clone() })
    }
}
