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
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};
use std::sync::{Arc, LazyLock};

use loom::sync::atomic::{AtomicU64, fence};
use shm_ring::protocol::{LINE, Memory, Word};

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
    /// The bytes from one word of the head to the next.
    spacing: usize,
}

impl View {
    /// Zeroed memory, with sizes in bytes.
    pub fn new(head: usize, body: usize) -> Self {
        Self::with_spacing(head, body, 8)
    }

    /// The same for a head that uses only the first word of each line. Every word costs loom time.
    pub fn sparse(head: usize, body: usize) -> Self {
        Self::with_spacing(head, body, LINE)
    }

    fn with_spacing(head: usize, body: usize, spacing: usize) -> Self {
        let writes_left = Rc::new(Cell::new(usize::MAX));
        let word = |_| SharedWord {
            atomic: Rc::default(),
            loads: Rc::default(),
            writes_left: writes_left.clone(),
        };
        let [head, body] = [head / spacing, body / 8].map(|words| (0..words).map(word).collect());
        Self { head, body, spacing }
    }
}

/// Runs `work` as a process that dies after `writes` writes to these views. `None` if it did die.
///
/// Nobody can tell whether it made the loads after its last write, so this covers every step.
pub fn run_mortal<const N: usize, R>(
    views: &[View; N],
    writes: usize,
    work: impl FnOnce([View; N]) -> R,
) -> Option<R> {
    let writes_left = Rc::new(Cell::new(writes));
    let word = |word: &SharedWord| SharedWord {
        atomic: word.atomic.clone(),
        loads: word.loads.clone(),
        writes_left: writes_left.clone(),
    };
    let views = views.each_ref().map(|view| {
        let [head, body] = [&view.head, &view.body].map(|words| words.iter().map(word).collect());
        View { head, body, spacing: view.spacing }
    });
    match panic::catch_unwind(AssertUnwindSafe(|| work(views))) {
        Ok(result) => Some(result),
        Err(cause) if cause.is::<Death>() => None,
        Err(cause) => panic::resume_unwind(cause),
    }
}

/// Checks `model` with a death before the first write, then the second, and so on. The model says
/// whether its mortal process died, and the last check is the one in which it never does.
pub fn check_each_death(preemptions: usize, model: fn(usize) -> bool) {
    for writes in 0.. {
        let died = Arc::new(AtomicBool::new(false));
        let record = died.clone();
        check(preemptions, move || _ = record.fetch_or(model(writes), Relaxed));
        if !died.load(Relaxed) {
            return assert!(writes > 0, "the mortal process writes nothing");
        }
    }
}

impl Memory for View {
    type Word = SharedWord;

    fn head(&self, offset: usize) -> &SharedWord {
        assert!(offset.is_multiple_of(self.spacing));
        &self.head[offset / self.spacing]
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

    #[track_caller]
    fn full_fence(&self) {
        self.light_fence();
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
