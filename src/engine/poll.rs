//! Polling the transports, spinning for a moment, and reading the engine's end of the completion queue.

use super::{Completion, Engine, OpId, Target};
use crate::buffer::Region;
use crate::group::Selector;
use crate::protocol::Event;
use crate::transport::Transport;
use crate::{Rank, Status};

/// The most polls between two looks at a precise clock, while a wait spins.
pub(super) const SPINS: u32 = 256;
/// The most unwanted messages that one probe which does not wait goes past.
const PROBE_DEPTH: usize = 64;

/// What a blocking receive finds in its sender's ring.
enum NextFrame {
    Taken(Status),
    Absent,
    /// One that only a poll can deal with.
    Other,
}

impl Engine {
    /// Whether a poll is known to have nothing to do.
    #[inline(always)]
    pub(super) fn is_idle(&mut self) -> bool {
        !self.protocol.has_output() && self.protocol.peek_event().is_none() && self.wire.is_idle()
    }

    /// One bounded round of work on every transport. Returns whether anything moved.
    #[inline(never)]
    pub(super) fn poll(&mut self) -> bool {
        self.wire.poll(&mut self.protocol) | self.follow_up()
    }

    /// As [`poll`](Self::poll), for a caller that may have been away for any length of time.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        let moved = !self.is_idle() && self.poll();
        self.count_progress(moved)
    }

    /// Sends the answers to what has come, and tells the engine's own listeners.
    #[inline(always)]
    fn follow_up(&mut self) -> bool {
        self.protocol.has_work() && self.flush() | self.dispatch()
    }

    /// Takes the engine's entries off the completion queue. Returns whether there were any.
    #[inline(always)]
    pub(super) fn dispatch(&mut self) -> bool {
        self.protocol.peek_event().is_some() && self.dispatch_events()
    }

    #[inline(never)]
    fn dispatch_events(&mut self) -> bool {
        let ([may_resume, may_answer], mut any) = (self.may_resume_and_answer(), false);
        // A revocation explains the withdrawals that follow it, so it waits behind no other entry.
        if self.protocol.has_revocations() {
            self.recover();
        }
        while let Some(event) = self.protocol.take_event_if(|event| match event {
            Event::Wake(_) | Event::Release(_) | Event::Recover => true,
            Event::Resume(_) => may_resume,
            Event::Notice(_) => may_answer,
            Event::Report(_) => false,
        }) {
            match event {
                Event::Wake(slot) => self.wakers.make_due(slot),
                Event::Release(owner) => self.wakers.release(*owner),
                Event::Recover => self.recover(),
                Event::Resume(key) => self.resume(key),
                Event::Notice(notice) => self.on_notice(notice.0, notice.1),
                Event::Report(_) => unreachable!("those are the program's"),
            }
            self.flush();
            any = true;
        }
        any
    }

    /// The program's next completion. `ends` says whether a receive from any source, given its
    /// word, ends with a rank's failure.
    #[inline]
    pub fn next_completion(&mut self, ends: impl Fn(u64, Rank) -> bool) -> Option<Completion> {
        self.dispatch();
        let completion = self.protocol.next_completion(ends);
        self.flush();
        completion
    }

    /// Polls up to `polls` times, until something that a caller waits for has finished. It tries
    /// `peer`'s ring first, and goes no further if that is enough. Returns whether anything moved.
    #[inline(never)]
    pub(super) fn spin(&mut self, peer: Option<Rank>, mut polls: u32) -> bool {
        let peer = peer.unwrap_or_else(|| self.wire.likely_sender());
        let (served, mut moved) = (self.protocol.served(), false);
        loop {
            let has_taken = if self.clock.count_poll() {
                self.look_at_clock() | self.poll()
            } else {
                self.poll_peer(peer)
            };
            moved |= has_taken;
            if self.protocol.served() != served {
                return self.follow_up() | moved;
            }
            // What has only just come from `peer` is for the next round, which takes it faster.
            if !self.is_idle() && (has_taken || polls == 1 || !self.wire.has_input(peer)) {
                moved |= self.poll();
            }
            polls -= 1;
            if polls == 0
                || self.is_interrupted()
                || self.has_callbacks_due()
                || self.protocol.served() != served
            {
                return moved;
            }
        }
    }

    /// Takes frames from the ring of `peer`, if there is one. Returns whether anything moved.
    #[inline(always)]
    fn poll_peer(&mut self, peer: Rank) -> bool {
        self.fill_receives(peer).unwrap_or_else(|| self.wire.poll_peer(peer, &mut self.protocol))
    }

    /// The same, for as long as they are messages whose receives are posted. `None` if the first is not.
    #[inline(always)]
    fn fill_receives(&mut self, peer: Rank) -> Option<bool> {
        let mut filler = self.protocol.filler_if_between_messages(peer)?;
        let moved = self.wire.take_frames(
            peer,
            #[inline(always)]
            |frame| filler.take(frame),
        );
        if moved == Some(true) {
            self.protocol.return_credit(peer);
        }
        moved
    }

    /// Whether something else needs this CPU or the lock, so that a wait should not spin.
    #[inline(always)]
    pub(super) fn is_interrupted(&self) -> bool {
        self.competition.contended || self.signals.is_lock_wanted()
    }

    /// Spins for a moment, unless `id` has something to report.
    #[inline(always)]
    pub(super) fn watch_and_spin(&mut self, id: OpId) {
        if let Some(peer) = self.protocol.watch_peer(id) {
            self.spin(peer, SPINS);
        }
    }

    /// Spins for a moment, and collects `id` if that has led to its plain success.
    #[inline(always)]
    pub(super) fn spin_on(&mut self, id: OpId) -> Option<Status> {
        self.watch_and_spin(id);
        if self.has_callbacks_due() { None } else { self.protocol.collect_plain(id) }
    }

    /// Collects any outcome of `id`, or a failure that it reports. Callbacks that are due come first.
    #[inline]
    pub(super) fn collect_unless_callbacks(&mut self, id: OpId) -> Option<Completion> {
        if self.has_callbacks_due() { None } else { self.protocol.collect(id, true) }
    }

    /// Receives into `buffer` for a caller that waits, and gives the status if that takes only a
    /// moment. As a send that the ring has room for needs no operation, nor does a receive whose
    /// message is the ring's next frame.
    #[inline(never)]
    pub(super) fn recv(&mut self, from: &Selector<'_>, buffer: &Region) -> Result<Status, OpId> {
        let peer = from.pattern.source.unwrap_or_else(|| self.wire.likely_sender());
        let has_other_work =
            self.protocol.has_work() || self.clock.count_poll() && !self.may_put_off_slow_work();
        if has_other_work || from.group.is_some() || self.protocol.has_answer_for(from) {
            return self.post_and_spin(from, buffer);
        }
        for _ in 0..SPINS {
            match self.take_next_frame(peer, from, buffer) {
                NextFrame::Taken(status) => return Ok(status),
                NextFrame::Absent if self.may_stay_on(peer) => {}
                _ => break,
            }
        }
        self.post_and_spin(from, buffer)
    }

    #[inline(always)]
    fn take_next_frame(&mut self, peer: Rank, from: &Selector<'_>, buffer: &Region) -> NextFrame {
        let Some(mut filler) = self.protocol.filler_if_between_messages(peer) else {
            return NextFrame::Other;
        };
        let mut status = None;
        let polled = self.wire.take_frames(
            peer,
            #[inline(always)]
            |frame| {
                status = filler.take_for(&from.pattern, buffer, frame);
                status.map(|_| false)
            },
        );
        let Some(status) = status else {
            return if polled.is_some() { NextFrame::Absent } else { NextFrame::Other };
        };
        if self.protocol.return_credit(peer) {
            self.flush();
        }
        NextFrame::Taken(Status {
            source: from.pattern.source.map_or(peer, |_| from.shown),
            ..status
        })
    }

    /// Whether a call may go on polling only the ring of `peer`, since nothing else needs the engine.
    #[inline(always)]
    fn may_stay_on(&mut self, peer: Rank) -> bool {
        !self.is_interrupted() && (self.is_idle() || self.wire.has_input(peer))
    }

    #[inline(never)]
    fn post_and_spin(&mut self, from: &Selector<'_>, buffer: &Region) -> Result<Status, OpId> {
        let id = self.post_recv(from, Target::buffer(*buffer));
        self.spin_on(id).ok_or(id)
    }

    /// Polls until a probe would have an answer at once, or nothing moves. Returns whether it would.
    pub fn look_for(&mut self, selector: &Selector<'_>) -> bool {
        self.clock.note_probe(selector.pattern.source);
        for _ in 0..PROBE_DEPTH {
            if self.protocol.has_answer_for(selector) {
                return true;
            }
            self.protocol.want_one_message();
            if !self.progress() {
                return false;
            }
        }
        self.protocol.has_answer_for(selector)
    }
}
