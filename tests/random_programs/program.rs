//! What a seed says that a job will do.

use fastrand::Rng;

use super::api::Settings;
use super::payload::KIB;
use super::subject::{BASIC_STEPS, STEPS, Step};

#[derive(Clone)]
pub struct Program {
    /// Each has a seed of its own for its details, so it does much the same if others are removed.
    pub steps: Vec<(Step, u64)>,
    pub ending: Ending,
    /// No message is longer than this.
    pub longest: usize,
    budget: usize,
    eager_limit: usize,
}

/// What happens after the last step, to whatever is still under way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// The subject gives up every receive, and then receives every message that is left.
    Drain,
    /// The same, but a peer panics first.
    PeerPanics,
    Close,
    Panic,
}

impl Program {
    /// A program uses only some kinds of step, so that it repeats and combines those often.
    pub fn new(seed: u64, most_steps: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let count = [3, 6, 12, STEPS.len()][rng.usize(..4)];
        let mut kinds = rng.choose_multiple(STEPS, count);
        kinds.extend(BASIC_STEPS);
        let steps = (0..rng.usize(most_steps / 4..=most_steps))
            .map(|_| (*kinds[rng.usize(..kinds.len())], rng.u64(..)))
            .collect();
        let endings = [Ending::PeerPanics, Ending::Close, Ending::Panic];
        Self {
            steps,
            ending: endings.get(rng.usize(..6)).copied().unwrap_or(Ending::Drain),
            longest: [200, 8 * KIB, 100 * KIB, 400 * KIB][rng.usize(..4)],
            budget: [0, 4 * KIB, 256 * KIB, 64 * KIB * KIB][rng.usize(..4)],
            eager_limit: [0, KIB, 64 * KIB, 64 * KIB][rng.usize(..4)],
        }
    }

    pub fn configure(&self, settings: Settings) -> Settings {
        settings.unexpected_budget(self.budget).eager_limit(self.eager_limit)
    }

    pub(super) fn describe_settings(&self) -> String {
        format!("the budget is {} bytes, and the eager limit {}", self.budget, self.eager_limit)
    }
}
