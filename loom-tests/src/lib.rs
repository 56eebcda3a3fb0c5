//! shm-ring's `Memory` on loom's atomics, so that the models in `tests/` run the shipped protocols.
//!
//! It adds two faults. A view can die before a chosen write. And with `WEAKEN=file.rs:LINE` in the
//! environment, the access on that line is relaxed, or the fence there is left out.
#![forbid(unsafe_code)]

#[cfg(not(loom))]
compile_error!("the models need RUSTFLAGS=\"--cfg loom\"");

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe, Location};
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::sync::atomic::{AtomicU64, fence};
use shm_ring::protocol::{Memory, Word};

/// The file and line to weaken.
static SITE: LazyLock<Option<(String, u32)>> = LazyLock::new(|| {
    let site = std::env::var("WEAKEN").ok()?;
    let (file, line) = site.split_once(':').expect("WEAKEN is FILE:LINE");
    Some((format!("protocol/{file}"), line.parse().expect("WEAKEN is FILE:LINE")))
});

/// Checks `model` under every schedule with at most this many preemptions.
pub fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    if SITE.is_some() {
        // One failure is the whole answer. A panic with no message is how loom ends a thread.
        panic::set_hook(Box::new(|failure| {
            if failure.payload().is::<String>() || failure.payload().is::<&str>() {
                eprintln!("{failure}");
                std::process::exit(1);
            }
        }));
    }
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(model);
}

/// The sleeper's half of the asymmetric fence.
pub fn heavy_fence() {
    fence(SeqCst);
}

/// One process's view of some shared words. Clones are the same process.
#[derive(Clone)]
pub struct View {
    head: Rc<[SharedWord]>,
    body: Rc<[SharedWord]>,
}

impl View {
    /// Zeroed memory, with sizes in bytes.
    pub fn new(head: usize, body: usize) -> Self {
        let writes_left = Rc::new(Cell::new(usize::MAX));
        let word = |_| SharedWord {
            atomic: Rc::default(),
            loads: Rc::default(),
            writes_left: writes_left.clone(),
        };
        Self { head: (0..head / 8).map(word).collect(), body: (0..body / 8).map(word).collect() }
    }

    /// Runs `work` as a process that dies after `writes` writes. `None` if it did die.
    ///
    /// Nobody can tell whether it made the loads after its last write, so this covers every step.
    pub fn run_mortal<R>(&self, writes: usize, work: impl FnOnce(View) -> R) -> Option<R> {
        let writes_left = Rc::new(Cell::new(writes));
        let word = |word: &SharedWord| SharedWord {
            atomic: word.atomic.clone(),
            loads: word.loads.clone(),
            writes_left: writes_left.clone(),
        };
        let [head, body] = [&self.head, &self.body].map(|words| words.iter().map(word).collect());
        match panic::catch_unwind(AssertUnwindSafe(|| work(Self { head, body }))) {
            Ok(result) => Some(result),
            Err(cause) if cause.is::<Death>() => None,
            Err(cause) => panic::resume_unwind(cause),
        }
    }
}

impl Memory for View {
    type Word = SharedWord;

    fn head(&self, offset: usize) -> &SharedWord {
        &self.head[offset / 8]
    }

    fn body(&self, position: u64) -> &SharedWord {
        &self.body[position as usize / 8 % self.body.len()]
    }

    fn size(&self) -> usize {
        self.body.len() * 8
    }

    #[track_caller]
    fn light_fence(&self) {
        if !is_weakened() {
            fence(SeqCst);
        }
    }
}

/// A word, as one process sees it.
pub struct SharedWord {
    atomic: Rc<AtomicU64>,
    /// Makes loads conflict. loom remembers only a word's last access, so a thread that loads and
    /// then writes would hide another's earlier load, and that load would never be tried later.
    loads: Rc<AtomicU64>,
    writes_left: Rc<Cell<usize>>,
}

struct Death;

impl SharedWord {
    fn for_write(&self) -> &AtomicU64 {
        let Some(left) = self.writes_left.get().checked_sub(1) else {
            panic::resume_unwind(Box::new(Death));
        };
        self.writes_left.set(left);
        &self.atomic
    }
}

impl Word for SharedWord {
    #[track_caller]
    fn load(&self, order: Ordering) -> u64 {
        self.loads.fetch_add(1, Relaxed);
        self.atomic.load(weaken(order))
    }

    #[track_caller]
    fn store(&self, value: u64, order: Ordering) {
        self.for_write().store(value, weaken(order));
    }

    #[track_caller]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.for_write().swap(value, weaken(order))
    }

    #[track_caller]
    fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        self.for_write().fetch_add(value, weaken(order))
    }

    #[track_caller]
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        self.for_write().fetch_or(bits, weaken(order))
    }

    #[track_caller]
    fn fetch_and(&self, bits: u64, order: Ordering) -> u64 {
        self.for_write().fetch_and(bits, weaken(order))
    }

    #[track_caller]
    fn replace(&self, old: u64, new: u64, order: Ordering) -> Result<u64, u64> {
        self.for_write().compare_exchange(old, new, weaken(order), Relaxed)
    }
}

#[track_caller]
fn weaken(order: Ordering) -> Ordering {
    if is_weakened() { Relaxed } else { order }
}

#[track_caller]
fn is_weakened() -> bool {
    let caller = Location::caller();
    SITE.as_ref()
        .is_some_and(|(file, line)| caller.line() == *line && caller.file().ends_with(file))
}
