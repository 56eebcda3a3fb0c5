//! The turns of the *driver*, the task that polls the engine for all others. It spins briefly, by
//! giving its executor the thread back between polls, and then sleeps on the endpoint's descriptor.
#![forbid(unsafe_code)]

use std::mem::take;
use std::time::Duration;

use super::Tasks;
use crate::Result;
use crate::engine::backoff::{Backoff, Competition, Pause};
use crate::engine::{Engine, system};

/// The most polls in one turn.
const POLLS_PER_TURN: u32 = 64;
/// How long an idle driver stays awake.
const AWAKE: Duration = Duration::from_micros(200);
/// How long the driver rests, unarmed, while tasks do their own polling.
const STANDBY: Duration = Duration::from_millis(1);
/// Tasks that each move a few messages and then wait need not yield as well. So the budget has
/// this many messages for each task that a turn wakes.
const MESSAGES_PER_WAKE: usize = 4;

/// What the driver does until its next turn.
pub(crate) enum Turn {
    Spin,
    /// Let other processes have the CPU.
    Yield,
    Sleep(Duration),
    End,
}

/// What the driver keeps between its turns.
#[derive(Default)]
pub(crate) struct Pacing {
    backoff: Backoff,
    /// Times how long tasks have waited with no progress.
    stall: Backoff,
    /// The engine's own, between a [`Turn::Yield`] and the next.
    competition: Option<Competition>,
    armed: bool,
}

impl Pacing {
    pub fn give_way(&mut self) {
        self.competition = self.competition.map(Competition::give_way);
    }
}

impl Tasks {
    /// One turn of the driver. `is_needed` if any task has waited since the last.
    pub fn drive(&mut self, pacing: &mut Pacing, is_needed: bool) -> Result<Turn> {
        let Some(handle) = &mut self.handle else { return Ok(Turn::End) };
        if take(&mut pacing.armed) {
            handle.disarm()?;
        }
        let active = take(&mut self.active);
        if take(&mut self.has_posted) || active || !is_needed {
            pacing.stall = Backoff::default();
        }
        let mut turn = handle.with(|engine| engine.take_turn(pacing, active, is_needed))?;
        if turn.is_none() {
            turn = handle.arm_for(false)?.map(Turn::Sleep);
            pacing.armed = turn.is_some();
        }
        // This follows the arming, so a send that another thread completes later wakes the driver.
        handle.lock(false, |Engine { protocol, .. }| {
            self.flushes.retain_mut(|(flush, sends)| {
                while sends.pop_if(|send| protocol.is_finished(*send)).is_some() {}
                if sends.is_empty() {
                    protocol.finish_schedule(*flush, Ok(()));
                }
                !sends.is_empty()
            });
            self.budget = self.budget.max(MESSAGES_PER_WAKE * protocol.ready());
        })?;
        Ok(turn.unwrap_or(Turn::Spin))
    }
}

impl Engine {
    /// Polls, and says what the driver does next. `None` if it should arm the descriptor.
    fn take_turn(&mut self, pacing: &mut Pacing, active: bool, is_needed: bool) -> Option<Turn> {
        if let Some(competition) = pacing.competition.take() {
            self.competition = competition;
            self.wire.hurry();
        }
        let tokens = self.protocol.tokens_seen();
        let moved = self.poll_for_tasks() && self.protocol.tokens_seen() == tokens;
        let now = system::now();
        let busy = moved | active | self.do_what_is_due(now);
        if let Pause::Report =
            pacing.stall.after(busy, now, self.competition, self.settings.stall_report)
        {
            self.report_stall("in a task", None);
        }
        match pacing.backoff.after(busy, now, self.competition, Duration::ZERO) {
            _ if active && !(is_needed || moved || self.protocol.has_output()) => {
                Some(Turn::Sleep(STANDBY))
            }
            Pause::Spin => Some(Turn::Spin),
            Pause::Yield if pacing.backoff.idle(now) < AWAKE => {
                pacing.competition = Some(self.competition);
                Some(Turn::Yield)
            }
            _ => None,
        }
    }

    /// Spins until there is input, and then polls for as long as operations finish.
    fn poll_for_tasks(&mut self) -> bool {
        let mut moved = false;
        for _ in 0..POLLS_PER_TURN {
            if self.is_idle() {
                if moved || self.is_interrupted() {
                    break;
                }
                continue;
            }
            let finished = self.protocol.finished();
            moved |= self.poll();
            if self.protocol.finished() == finished {
                break;
            }
        }
        moved
    }
}
