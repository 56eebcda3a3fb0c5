//! The future of an operation that starts at once, and goes on if the future is dropped.
//!
//! As a [`Request`](crate::Request) does, it hides its buffers until the operation has finished.
//! Dropped before that, it leaves them to the engine; forgotten, it leaks them.
#![forbid(unsafe_code)]

use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::AsyncEndpoint;
use super::driver::yield_in;
use crate::engine::{Engine, OpId, Orphaned, Shared};
use crate::{Error, Result, Status};

pub(in crate::endpoint) struct Started<'a, B: Send + 'static, F> {
    shared: &'a Shared,
    id: OpId,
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
        mut buffers: B,
        post: impl FnOnce(&mut Engine, &mut B) -> Result<OpId>,
        finish: F,
    ) -> Started<'_, B, F> {
        let (shared, mut id, mut must_yield) = (&*self.0.shared, OpId::NONE, false);
        let posted = shared.with(
            #[inline(always)]
            |engine| {
                engine.spend(len);
                must_yield = engine.must_yield();
                id = post(engine, &mut buffers).map_err(Box::new)?;
                if id != OpId::NONE {
                    engine.summon_driver();
                }
                Ok(())
            },
        );
        let refusal = posted.unwrap_or_else(|error| Err(Box::new(error))).err();
        Started { shared, id, refusal, must_yield, parts: Some((buffers, finish)) }
    }
}

/// Nothing in it is pinned.
impl<B: Send, F> Unpin for Started<'_, B, F> {}

impl<B: Send, R, F: FnOnce(B, Status) -> R> Future for Started<'_, B, F> {
    type Output = Result<R>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let Self { shared, id, refusal, must_yield, parts } = self.get_mut();
        if take(must_yield) {
            return yield_in(cx);
        }
        let mut status = Status::default();
        if let Some(refusal) = refusal.take() {
            return Poll::Ready(Err(*refusal));
        } else if *id != OpId::NONE {
            status = ready!(shared.poll(id, cx.waker()))?.1;
        }
        let (buffers, finish) = parts.take().expect("a future is not polled after its end");
        Poll::Ready(Ok(finish(buffers, status)))
    }
}

impl<B: Send, F> Started<'_, B, F> {
    #[inline(never)]
    fn detach(&mut self) {
        let buffers = Orphaned::Other(Box::new(self.parts.take().map(|(buffers, _)| buffers)));
        self.shared.give_up(self.id, |engine| engine.detach(self.id, buffers));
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
