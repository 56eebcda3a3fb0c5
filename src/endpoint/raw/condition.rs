//! Waiting for something that is no operation, such as a change in shared memory.
#![forbid(unsafe_code)]

use crate::engine::Wait;
use crate::{Endpoint, Error, Group, Result};

impl Endpoint {
    /// Keeps the endpoint moving until `ready` gives a value. Nothing wakes this wait, so it sleeps
    /// for at most 2 ms between two calls of `ready`, which must not use a handle to this endpoint.
    ///
    /// `what` ends the sentence "rank 0 has waited 60s ..." in a stall report.
    ///
    /// ```
    /// # let mut ep = nearwire::Endpoint::from_env()?;
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// std::thread::spawn(move || sender.send(7));
    /// assert_eq!(ep.wait_until("for a number", None, || receiver.try_recv().ok())?, 7);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Deadlock`] if the wait `depends_on` a group, and all its other members have left.
    pub fn wait_until<R>(
        &mut self,
        what: &'static str,
        depends_on: Option<&Group>,
        mut ready: impl FnMut() -> Option<R>,
    ) -> Result<R> {
        let value = self.handle.wait_until(
            Wait::new(what, None),
            |_| ready(),
            |engine| depends_on.is_some_and(|group| engine.is_alone_in(group)),
        );
        value?.ok_or(Error::Cancelled)
    }
}
