//! Long frames that are taken while they arrive, so that a stream can be read straight into a
//! receive's buffer. Such a frame becomes two: one for its start, and one for the rest.

use super::Protocol;
use super::frame::Header;
use super::inbound::Violation;
use super::operation::{OpId, State};
use super::peer::Sink;
use crate::Rank;
use crate::envelope::Label;

impl Protocol {
    /// Takes the `start` of a frame that lacks `missing` bytes, and gives the header for those.
    /// `None` if it has to wait for them.
    pub(super) fn on_frame_start(
        &mut self,
        from: Rank,
        start: &[u8],
        missing: usize,
    ) -> Option<Result<Header, Violation>> {
        let (header, payload) = Header::read_start(start, missing)?;
        let more = |()| Header::More;
        Some(match header {
            _ if self.peers[from.index()].is_ignored() => Ok(Header::More),
            Header::Eager(label) => {
                let label = Label { len: payload.len() + missing, ..label };
                self.on_first(from, label, payload).map(more)
            }
            Header::First(label) => self.on_first(from, label, payload).map(more),
            Header::More => self.on_more(from, payload).map(more),
            Header::Data { receive } => self.on_data(from, receive, payload).map(|()| header),
            // A head that no receive waits for is kept in the budget, once it is whole.
            Header::Rts { label, send, offer } => self
                .match_head(from, (label, send, offer), payload, payload.len() + missing)?
                .map(|receive| Header::Data { receive }),
            _ => return None,
        })
    }

    /// If the `len` bytes that follow `header` belong in a receive's contiguous buffer, has `fill`
    /// store the first of them there and say how many.
    pub(super) fn fill_in_place(
        &mut self,
        from: Rank,
        header: &[u8],
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<()> {
        let peer = Some(&self.peers[from.index()]).filter(|peer| !peer.is_ignored())?;
        let mut fill = |protocol: &Self, id: OpId, state, at: usize| {
            let op =
                (protocol.ops.state_with(id, from) == Some(state)).then(|| &protocol.ops[id])?;
            (len <= op.wanted().saturating_sub(at)).then(|| op.region.fill(at, len, &mut *fill))?
        };
        match (Header::read_start(header, len)?.0, peer.assembly.as_deref()) {
            (Header::More, Some(assembly)) => {
                let Sink::Receive(id) = assembly.into else { return None };
                let filled = fill(self, id, State::Filling, assembly.arrived)?;
                self.advance_assembly(from, filled);
            }
            (Header::Data { receive }, _) => {
                let at = self.ops.extra(receive)?.missing.start;
                let filled = fill(self, receive, State::Fetching, at)?;
                self.advance_fetch(receive, filled);
            }
            _ => return None,
        }
        Some(())
    }
}
