//! Blocks that their lender still refers to after sending them. Such a span is freed only once it
//! has both come back and lost its pin, in either order.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::space::SpanId;
use super::window::Window;

/// Keeps a loan's memory mapped, and out of its pool. See [`pin`](crate::Endpoint::pin).
pub struct Pin {
    _window: Arc<Window>,
    span: SpanId,
    dropped: Sender<SpanId>,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _ = self.dropped.send(self.span);
    }
}

pub(super) struct Pins {
    /// Whether each pinned span has come back.
    spans: HashMap<SpanId, bool>,
    dropped: (Sender<SpanId>, Receiver<SpanId>),
}

impl Pins {
    pub fn new() -> Self {
        Self { spans: HashMap::new(), dropped: channel() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// `None` if `span` has a pin already.
    pub fn add(&mut self, span: SpanId, window: &Arc<Window>) -> Option<Pin> {
        let pin = || Pin { _window: window.clone(), span, dropped: self.dropped.0.clone() };
        self.spans.insert(span, false).is_none().then(pin)
    }

    /// Notes that `span` has come back, and says whether a pin holds it.
    #[inline(never)]
    pub fn hold(&mut self, span: SpanId) -> bool {
        self.spans.get_mut(&span).map(|is_back| *is_back = true).is_some()
    }

    /// A span that has come back, and has since lost its pin.
    pub fn next_released(&mut self) -> Option<SpanId> {
        self.dropped.1.try_iter().find(|span| self.spans.remove(span) == Some(true))
    }
}
