//! The steps of a run whose buffers are lists of pieces. They are apart, so that other runs pay nothing.

use super::{Mode, Port, Region, Run, Space, Span};
use crate::engine::schedule::Transfer;

impl Run {
    #[inline(never)]
    pub(super) fn transfer(&mut self, port: &mut impl Port, transfer: Transfer) {
        match transfer {
            Transfer::Send(to, span) => {
                let is_early =
                    port.gains_by_sending_early(to, span.len, self.schedule.is_one_round);
                let mode = if is_early { Mode::Buffered } else { Mode::Standard };
                self.send(port, to, (self.tag, &self.window(span)), mode);
            }
            Transfer::Recv(from, span) => {
                assert!(span.space != Space::Input);
                self.recv(port, from, &self.window(span), self.ends_round());
            }
            Transfer::Copy { from, into } => {
                assert!(into.space != Space::Input);
                let from = self.window(Span { len: into.len, ..from });
                self.window(into).write_part(from.part(0, from.len()));
            }
        }
    }

    fn window(&self, Span { space, at, len }: Span) -> Region {
        if self.has_failed() { Region::EMPTY } else { self.spaces[space as usize].window(at, len) }
    }
}
