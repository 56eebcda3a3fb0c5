//! Random programs that use every Rust API, and a reference matcher that judges what they receive.
//!
//! A job has three ranks. Rank 0, the [`subject`], takes the [`Program`]'s steps. Each other rank is a
//! [`peer`], which sends what the subject orders. So the [`reference`] knows every message before it
//! arrives, and can name the one that each receive must get, whatever the timing.
//!
//! The library's simulation includes this folder, and so does the conformance suite. Each provides
//! `api`, which is the library, `payload`, and `system`, with which threads start and sleep.

mod peer;
mod program;
mod reference;
mod subject;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use anyhow::Result;

pub use self::program::Program;
use super::api::{Endpoint, Rank};
use super::{api, payload, system};

pub const RANKS: u32 = 3;
const SUBJECT: Rank = Rank(0);
const PEERS: [Rank; 2] = [Rank(1), Rank(2)];

/// The variable that chooses other seeds: one, such as `17`, or a range, such as `0..10000`.
pub const SEEDS: &str = "NW_TEST_SEEDS";

pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var(SEEDS) else { return usual };
    let parse = |number: &str| number.parse().expect("a seed is a number");
    match text.split_once("..") {
        Some((start, end)) => parse(start)..parse(end),
        None => parse(&text)..parse(&text) + 1,
    }
}

/// Plays one rank's part in `program`. The subject tells `log` of each call before it makes it.
pub fn run(program: &Program, mut ep: Endpoint, log: impl Fn(String) + 'static) -> Result<()> {
    let control = ep.duplicate(&ep.world())?;
    if ep.rank() == SUBJECT {
        subject::run(program, ep, control, Box::new(log))
    } else {
        peer::run(program.ending, ep, control)
    }
}

/// What a panic that a program asks for carries.
struct PlannedPanic;

/// Unwinds as a panic does, but prints nothing.
fn panic_as_planned() -> ! {
    resume_unwind(Box::new(PlannedPanic))
}

/// Gives `None` if `body` panics as planned. Any other panic goes on.
fn catch_planned_panic<R>(body: impl FnOnce() -> R) -> Option<R> {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(outcome) => Some(outcome),
        Err(panic) if panic.is::<PlannedPanic>() => None,
        Err(panic) => resume_unwind(panic),
    }
}

fn drop_in_a_panic<T>(value: T) {
    catch_planned_panic(|| {
        let _dropped_by_unwinding = value;
        panic_as_planned()
    });
}
