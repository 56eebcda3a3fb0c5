//! A run whose one message has a length that only its first sender knows.
//!
//! The message is the data, or else an *announcement* of the data's length, which has another word in
//! its tag. A rank that relays passes on whichever it has got.
#![cfg_attr(not(feature = "capi"), expect(dead_code))]

use std::cell::Cell;
use std::ptr::NonNull;

use super::{Mode, Port, Region, Run, Span, Step, tag};
use crate::Status;

/// The message of such a run.
#[derive(Clone, Copy)]
pub(crate) struct Message {
    /// Its true length, which may be more than a rank has room for.
    pub len: usize,
    pub is_announcement: bool,
}

impl Run {
    /// Has a run that has just begun accept any length, and describe what comes in `message`. On the
    /// first sender, that describes what goes.
    ///
    /// # Safety
    /// `message` lasts until the run ends, and only this thread advances the run.
    #[inline(always)]
    pub unsafe fn allow_any_length(&mut self, message: &Cell<Message>) {
        self.any_length = Some(NonNull::from(message));
        if message.get().is_announcement && !self.has_failed() {
            self.tag = self.announcing_tag();
        }
    }

    fn announcing_tag(&self) -> u64 {
        tag::prefix(self.call) | u64::from(tag::healthy(!self.schedule.signature))
    }

    #[inline(always)]
    fn message(&self) -> Option<&Cell<Message>> {
        // SAFETY: the promise to `allow_any_length`. The run lets go of the pointer as it ends.
        self.any_length.map(|message| unsafe { message.as_ref() })
    }

    /// Returns whether this is such a run, and the message is the one that it waits for.
    #[inline(always)]
    pub(super) fn accept_any_length(&mut self, status: Status) -> bool {
        let Some(message) = self.message() else { return false };
        let is_announcement = status.tag.0 != self.tag;
        if self.has_failed() || is_announcement && status.tag.0 != self.announcing_tag() {
            return false;
        }
        message.set(Message { len: status.len, is_announcement });
        self.tag = status.tag.0;
        true
    }

    /// Takes a `Forward` or a `Keep`.
    #[inline(never)]
    pub(super) fn pass_on(&mut self, port: &mut impl Port, step: Step) {
        let len = self.message().filter(|_| !self.has_failed()).map_or(0, |it| it.get().len);
        let filled = |span: Span| Span { len: span.len.min(len), ..span };
        match step {
            Step::Forward(to, span) => {
                let payload = if len == 0 { Region::EMPTY } else { self.read(filled(span)) };
                let is_early = port.gains_by_sending_early(to, payload.len(), false);
                let mode = if is_early { Mode::Buffered } else { Mode::Standard };
                self.send(port, to, (self.tag, &payload), mode);
            }
            Step::Keep { from, into } if len > 0 => self.copy(from, filled(into)),
            _ => {}
        }
    }
}
