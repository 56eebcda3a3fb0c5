//! State that the GIL guards, so that a call takes no lock of its own.

use pyo3::Python;

/// A value that only the thread with the GIL can reach. The module declares that it needs the GIL.
#[derive(Default)]
pub struct Guarded<T>(T);

// SAFETY: the GIL orders all accesses, and a reference lasts no longer than its proof of the GIL.
unsafe impl<T: Send> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub const fn new(value: T) -> Self {
        Self(value)
    }

    #[inline]
    pub fn get<'a>(&'a self, _: Python<'a>) -> &'a T {
        &self.0
    }

    pub fn get_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
