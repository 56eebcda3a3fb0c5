//! Running the driver on tokio.

use std::cell::RefCell;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, RuntimeFlavor};

use crate::engine::Signals;
use crate::{AsyncEndpoint, Endpoint, Error, Result};

impl Endpoint {
    /// As [`into_async`](Self::into_async), and spawns the driver on the current tokio runtime.
    ///
    /// Called from the main future of a runtime with several threads, it adds to the process's
    /// panic hook, so that a panic of that future fails the rank even if only tasks hold the endpoint.
    ///
    /// # Panics
    /// As tokio's own types do, if the runtime was built without I/O or timers.
    pub fn into_tokio(self) -> Result<AsyncEndpoint> {
        let runtime = Handle::try_current().map_err(Error::invalid)?;
        // A runtime with no timers panics here, where the caller sees it, and not in the driver.
        drop(tokio::time::sleep(Duration::ZERO));
        let (ep, driver) = self.into_async()?;
        // SAFETY: it is given a share of the descriptor, which stays open until all are dropped.
        let registered =
            unsafe { AsyncFd::register_with_interest(driver.descriptor(), Interest::READABLE) };
        let descriptor = registered
            .map_err(|error| Error::system(format!("tokio refuses the descriptor: {error}")))?;
        if runtime.runtime_flavor() == RuntimeFlavor::MultiThread && tokio::task::try_id().is_none()
        {
            watch_for_panic(&ep.0.shared.signals);
        }
        runtime.spawn(async move {
            let readable = async || descriptor.readable().await.map(|mut it| it.clear_ready());
            // A task that only wakes itself runs 61 times before `block_on`'s own future runs once.
            let yield_now = tokio::task::yield_now;
            driver.run_with(|limit| tokio::time::timeout(limit, readable()), yield_now).await
        });
        Ok(ep)
    }
}

/// Tells `signals` if this thread panics. The workers that then drop the tasks cannot tell that
/// from a normal end, and would close cleanly.
fn watch_for_panic(signals: &Arc<Signals>) {
    static HOOK: Once = Once::new();
    thread_local!(static WATCHING: RefCell<Vec<Weak<Signals>>> = const { RefCell::new(Vec::new()) });

    WATCHING.with_borrow_mut(|all| {
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(signals));
    });
    HOOK.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let all = WATCHING.try_with(|all| all.borrow().clone()).unwrap_or_default();
            all.iter().filter_map(Weak::upgrade).for_each(|signals| signals.note_panic());
            earlier(panic);
        }));
    });
}
