//! A solver with nested groups, halos and plain receives loses a rank, and then another, at every step.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use ndarray::Array1;

use super::network::Accident;
use super::{Cluster, thread};
use crate::{Endpoint, Error, Grid, Group, Halo, Rank, Settings, Stencil, Tag, op};

const RANKS: u32 = 6;
/// The calls in one attempt of [`Solver::recover`].
const STEPS: usize = 14;

/// What becomes of a rank.
#[derive(Clone, Copy, Debug)]
enum Fate {
    /// Before this many calls have begun, or as soon as it has fewer left to make.
    Closes(usize),
    Dies(usize),
    /// In the middle of a call, once it has sent this many frames.
    Suffers(Accident, usize),
}

/// The payload of the unwinding that ends a rank.
struct Leaves;

struct Solver {
    ep: Endpoint,
    calls: usize,
    fate: Option<Fate>,
    /// A receive from any source reports a failure but not a close, so that is left to named receives.
    may_use_wildcards: bool,
}

impl Solver {
    /// The endpoint for the next call, unless the rank's time has come.
    fn next(&mut self) -> &mut Endpoint {
        if let Some(Fate::Closes(step) | Fate::Dies(step)) = self.fate
            && step == self.calls
        {
            resume_unwind(Box::new(Leaves));
        }
        self.calls += 1;
        &mut self.ep
    }

    /// Checks every result, so that calls or messages which are wrongly paired show.
    fn solve(&mut self, group: &Group, attempt: u32) -> crate::Result<()> {
        let (me, size) = (group.rank().0, group.size());
        let own = self.next().duplicate(group)?;
        let row = self.next().split(&own, (me / 2).into(), 0)?;
        let column = self.next().split(&own, (me % 2).into(), 0)?;
        let inner = self.next().duplicate(&row)?;

        let grid = Grid::new(&own, [3 * size as usize])?.periodic([true]);
        let mut halo = Halo::new(&grid, Stencil::Star(1))?;
        let mut cells = Array1::from_elem(halo.shape(), attempt);
        cells[0] = u32::MAX;
        self.next().exchange_halo(&mut halo, &mut cells)?;
        assert_eq!(cells[0], attempt);

        // The world outlives its revocation, so a message left in it would reach the next attempt.
        let members = group.members();
        let [next, previous] = [1, size - 1].map(|by| members[((me + by) % size) as usize]);
        if group.size() == RANKS {
            self.next().send(next, Tag(0), &attempt)?;
            assert_eq!(self.next().recv_vec::<u32>(previous, Tag(0))?.0, [attempt]);
        }
        if me == 0 {
            self.next();
            for sender in (1..size).map(Rank) {
                let from = if self.may_use_wildcards { own.any() } else { own.at(sender).into() };
                assert_eq!(self.ep.recv_vec::<u32>(from, Tag(1))?.0, [attempt; 20_000]);
            }
        } else {
            self.next().ssend(own.at(Rank(0)), Tag(1), &[attempt; 20_000][..])?;
        }

        for part in [&inner, &column] {
            let mut sums = vec![attempt; 300];
            self.next().allreduce(part, &mut sums, op::sum)?;
            assert_eq!(sums, [attempt * part.size(); 300]);
        }
        let (mut total, root) = ([0], Rank(size - 1));
        self.next().reduce(group, root, &[attempt], &mut total, op::sum)?;
        self.next().broadcast(group, root, &mut total)?;
        assert_eq!(total, [attempt * size]);
        Ok(())
    }

    /// The loop of the manual. Gives the members that have solved the problem together.
    fn recover(&mut self) -> Result<Vec<Rank>> {
        let mut group = self.ep.world();
        for attempt in 1.. {
            let solved = self.solve(&group, attempt);
            match &solved {
                Ok(()) => {}
                Err(Error::PeerFailed(_) | Error::PeerClosed { .. }) => {
                    self.next().revoke(&group)?
                }
                Err(other) => bail!("attempt {attempt} has ended with: {other}"),
            }
            let survivors = self.next().shrink(&group)?;
            if survivors.size() == group.size() {
                solved?;
                break;
            }
            group = survivors;
        }
        Ok(group.members().to_vec())
    }

    fn check_nothing_is_left(&mut self) -> Result<()> {
        for _ in 0..4 {
            thread::poll([], Duration::from_millis(100));
            (0..100).try_for_each(|_| self.ep.progress().map(drop))?;
        }
        let snapshot = self.ep.snapshot()?;
        ensure!(
            snapshot.unexpected_count == 0 && snapshot.pending.is_empty(),
            "left over: {snapshot}"
        );
        Ok(())
    }
}

/// Gives the group with which the rank has ended, unless it has left or been left out.
fn live(ep: Endpoint, fate: Option<Fate>, may_use_wildcards: bool) -> Result<Option<Vec<Rank>>> {
    if let Some(Fate::Suffers(accident, frames)) = fate {
        thread::arrange(accident, frames);
    }
    let mut solver = Solver { ep, calls: 0, fate, may_use_wildcards };
    match catch_unwind(AssertUnwindSafe(|| solver.recover())) {
        Ok(Ok(members)) => solver.check_nothing_is_left().map(|()| Some(members)),
        Ok(Err(error)) if error.to_string().contains("go on without it") => Ok(None),
        Ok(Err(error)) => Err(error),
        Err(panic) if !panic.is::<Leaves>() => resume_unwind(panic),
        Err(panic) => {
            if let Some(Fate::Dies(_)) = fate {
                // An endpoint that is dropped by an unwinding fails, and does not close.
                let _ = catch_unwind(AssertUnwindSafe(|| {
                    let _solver = solver;
                    resume_unwind(panic)
                }));
            }
            Ok(None)
        }
    }
}

/// Two different ranks meet these fates. Each of the others must end, with one group.
fn check(seed: u64, nodes: u32, fates: impl FnOnce(&mut Rng, [Rank; 2]) -> [Fate; 2]) {
    let mut rng = Rng::with_seed(seed);
    let mut ranks: Vec<_> = (0..RANKS).map(Rank).collect();
    rng.shuffle(&mut ranks);
    let victims = [ranks[0], ranks[1]];
    let fates = fates(&mut rng, victims);
    let case = format!("seed {seed} on {nodes} nodes, where {victims:?} meet {fates:?}");

    let (settings, limit) = (Settings::default(), Duration::from_secs(30));
    let run = Cluster { seed, ranks: RANKS, nodes, settings, limit }.run(move |ep| {
        let nth = victims.iter().position(|&victim| victim == ep.rank());
        live(ep, nth.map(|nth| fates[nth]), !fates.iter().any(|it| matches!(it, Fate::Closes(_))))
    });
    let groups = run.unwrap_or_else(|error| panic!("{case}: {error:#}")).outcomes;
    let one = groups.iter().flatten().next().expect(&case);
    assert!(groups.iter().flatten().all(|group| group == one), "{case}: {groups:?}");
    let may_be_lost = |rank| {
        victims.iter().zip(fates).any(|(&victim, fate)| match fate {
            Fate::Suffers(Accident::Reset(peer), _) => rank == victim.max(peer),
            _ => rank == victim,
        })
    };
    for rank in (0..RANKS).map(Rank) {
        let has_ended = groups[rank.index()].is_some();
        assert!(
            has_ended && one.contains(&rank) || !has_ended && may_be_lost(rank),
            "{case}: {groups:?}"
        );
    }
}

/// Each gives other victims, layouts and timings. `NW_TEST_ROUNDS` asks for more.
fn rounds() -> std::ops::Range<u64> {
    0..std::env::var("NW_TEST_ROUNDS").map_or(1, |count| count.parse().unwrap())
}

#[test]
fn survivors_end_with_one_group_whenever_two_ranks_die_or_close() {
    for (round, first) in rounds().flat_map(|it| (0..STEPS).map(move |first| (it, first))) {
        for second in first..first + STEPS {
            let seed = round * 10_000 + (100 * first + second) as u64;
            check(seed, [1, 2, RANKS][seed as usize % 3], |rng, _| {
                [first, second]
                    .map(|step| if rng.bool() { Fate::Dies(step) } else { Fate::Closes(step) })
            });
        }
    }
}

#[test]
fn survivors_end_with_one_group_after_a_crash_or_a_reset_at_any_frame() {
    for (round, first) in rounds().flat_map(|it| (0..150).map(move |first| (it, first))) {
        check(round * 10_000 + first as u64, RANKS, |rng, victims| {
            let frames = [first, first + rng.usize(..60)];
            [0, 1].map(|nth| {
                let peer = Rank((victims[nth].0 + rng.u32(1..RANKS)) % RANKS);
                Fate::Suffers(
                    if rng.bool() { Accident::Crash } else { Accident::Reset(peer) },
                    frames[nth],
                )
            })
        });
    }
}
