//! The future that keeps an async endpoint moving, and how it joins tokio.

use std::fmt;
use std::future::poll_fn;
use std::mem::replace;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::Result;
use crate::engine::{Pacing, Shared, Turn};

/// Polls an [`AsyncEndpoint`](crate::AsyncEndpoint) for all its futures, on the program's executor.
///
/// Once it is dropped, futures that would have to wait end with an error.
#[must_use = "nothing that waits moves unless the driver runs"]
pub struct Driver {
    pub(super) shared: Arc<Shared>,
    /// Names its async endpoint.
    pub(super) owner: u64,
    pub(super) descriptor: Arc<OwnedFd>,
}

impl Driver {
    /// The endpoint's [descriptor](crate::Endpoint::descriptor), for the executor's reactor.
    pub fn descriptor(&self) -> Arc<OwnedFd> {
        self.descriptor.clone()
    }

    /// Drives the endpoint until it closes. It shares its thread with other tasks while it spins.
    ///
    /// `sleep` gives a future that ends once the [`descriptor`](Self::descriptor) is readable, or
    /// the given time has passed. It may end early, or be dropped.
    pub async fn run<F: Future>(self, sleep: impl FnMut(Duration) -> F) -> Result<()> {
        let yield_now =
            || {
                let mut has_yielded = false;
                poll_fn(move |cx| {
                    if replace(&mut has_yielded, true) { Poll::Ready(()) } else { yield_in(cx) }
                })
            };
        self.run_with(sleep, yield_now).await
    }

    /// `yield_now` gives the executor its thread back between two turns.
    pub(super) async fn run_with<F: Future, Y: Future>(
        self,
        mut sleep: impl FnMut(Duration) -> F,
        yield_now: impl Fn() -> Y,
    ) -> Result<()> {
        let mut pacing = Pacing::default();
        loop {
            let turn =
                self.shared.lock(false, |it| it.settled().drive_tasks(self.owner, &mut pacing));
            // The lock fails only once the endpoint has closed.
            let (turn, _) = turn.unwrap_or(Ok((Turn::End, None)))?;
            let mut has_yielded = false;
            match turn {
                Turn::End => return Ok(()),
                Turn::Spin => {}
                Turn::Yield => pacing.give_way(),
                Turn::Sleep(limit) => {
                    let mut sleep = pin!(sleep(limit));
                    poll_fn(|cx| {
                        if self.is_summoned(cx) || sleep.as_mut().poll(cx).is_ready() {
                            return Poll::Ready(());
                        }
                        has_yielded = true;
                        Poll::Pending
                    })
                    .await;
                }
            }
            if !has_yielded {
                yield_now().await;
            }
        }
    }

    /// Whether a task needs another turn. If not, the next that does wakes the driver.
    fn is_summoned(&self, cx: &Context<'_>) -> bool {
        let mut waker = Some(cx.waker().clone());
        self.shared.lock(false, |engine| engine.is_summoned(self.owner, &mut waker)).unwrap_or(true)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let _waker = self.shared.lock(false, |engine| engine.lose_driver(self.owner));
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").field("descriptor", &self.descriptor).finish()
    }
}

/// Lets the executor run its other tasks before it polls this one again.
pub(super) fn yield_in<R>(cx: &Context<'_>) -> Poll<R> {
    cx.waker().wake_by_ref();
    Poll::Pending
}
