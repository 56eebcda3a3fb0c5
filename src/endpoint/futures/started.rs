//! The future of an operation that starts at once, and goes on if the future is dropped.
//!
//! As a [`Request`](crate::Request) does, it hides its buffers until the operation has finished.
//! Dropped before that, it leaves them to the engine; forgotten, it leaks them.
#![forbid(unsafe_code)]

use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::AsyncEndpoint;
use super::driver::{no_driver, yield_in};
use crate::engine::{Handle, Hub, OpId, Tasks};
use crate::{Error, Result, Status};

pub(in crate::endpoint) struct Started<'a, B: Send + 'static, F> {
    hub: &'a Hub<Tasks>,
    id: OpId,
    key: Option<usize>,
    refusal: Option<Box<Error>>,
    must_yield: bool,
    /// The buffers, and what makes the outcome of them.
    parts: Option<(B, F)>,
}

impl AsyncEndpoint {
    /// Starts an operation on `buffers`, which have `len` bytes. `post` may use any memory of
    /// theirs that does not move with them.
    #[inline(always)]
    pub(in crate::endpoint) fn start<B: Send, R, F: FnOnce(B, Status) -> R>(
        &self,
        len: usize,
        buffers: B,
        post: impl FnOnce(&mut Handle, &mut B) -> Result<OpId>,
        finish: F,
    ) -> Started<'_, B, F> {
        self.start_with(
            len,
            buffers,
            #[inline(always)]
            |tasks, buffers| post(tasks.handle(), buffers),
            finish,
        )
    }

    #[inline(always)]
    pub(super) fn start_with<B: Send, R, F: FnOnce(B, Status) -> R>(
        &self,
        len: usize,
        mut buffers: B,
        post: impl FnOnce(&mut Tasks, &mut B) -> Result<OpId>,
        finish: F,
    ) -> Started<'_, B, F> {
        let hub = &*self.0.hub;
        let (mut id, mut refusal) = (OpId::NONE, None);
        let must_yield = hub.with(
            #[inline(always)]
            |tasks| {
                match post(tasks, &mut buffers) {
                    Ok(posted) => id = posted,
                    Err(error) => refusal = Some(Box::new(error)),
                }
                tasks.spend(len);
                tasks.must_yield()
            },
        );
        if id != OpId::NONE {
            hub.summon();
        }
        Started { hub, id, key: None, refusal, must_yield, parts: Some((buffers, finish)) }
    }
}

/// Nothing in it is pinned.
impl<B: Send, F> Unpin for Started<'_, B, F> {}

impl<B: Send, R, F: FnOnce(B, Status) -> R> Future for Started<'_, B, F> {
    type Output = Result<R>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let Self { hub, id, key, refusal, must_yield, parts } = self.get_mut();
        if take(must_yield) {
            return yield_in(cx);
        }
        let mut status = Status::default();
        if let Some(refusal) = refusal.take() {
            return Poll::Ready(Err(*refusal));
        } else if *id != OpId::NONE {
            status = ready!(collect(hub, id, key, cx))?;
        }
        let (buffers, finish) = parts.take().expect("a future is not polled after its end");
        Poll::Ready(Ok(finish(buffers, status)))
    }
}

#[inline(never)]
fn collect(
    hub: &Hub<Tasks>,
    id: &mut OpId,
    key: &mut Option<usize>,
    cx: &Context<'_>,
) -> Poll<Result<Status>> {
    hub.poll(key, cx, |tasks| tasks.collect(id)).map(|it| it.unwrap_or_else(no_driver))
}

impl<B: Send, F> Started<'_, B, F> {
    #[inline(never)]
    fn detach(&mut self) {
        let buffers = Box::new(self.parts.take().map(|(buffers, _)| buffers));
        self.hub.give_up(&mut self.key, |tasks| tasks.detach(self.id, buffers));
    }
}

impl<B: Send, F> Drop for Started<'_, B, F> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.id != OpId::NONE {
            self.detach();
        }
    }
}
