//! One thread's way to the engine: direct while there is one handle, and under a lock once shared.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use shm_ring::Origin;

use super::{Engine, Hooks, OpId, Shared, Signals, system};
use crate::bootstrap::{self, Bootstrap};
use crate::{Error, Rank, Result, Settings};

const SPARE_SIGNALS: usize = 256;

/// Runs before each step of a wait, which its error ends, and with `true` as a receive's wait is over.
type WaitHook = Arc<dyn Fn(&mut Handle, bool) -> Result<()> + Send + Sync>;

pub(crate) struct Handle {
    /// The engine, while there is no other handle to it.
    pub(super) sole: Option<Box<Engine>>,
    /// The engine otherwise. A handle with neither is closed.
    shared: Option<Arc<Shared>>,
    origin: Origin,
    rank: Rank,
    size: u32,
    number: u64,
    pub(super) signals: Arc<Signals>,
    /// Clones of that, which finished requests have given back. Counting a reference is an atomic
    /// instruction, and that waits until the last send's stores have taken their lines from the peer.
    spare_signals: Vec<Arc<Signals>>,
    /// Room for the operations of a wait for several, so that it allocates nothing.
    pub(super) scratch: Vec<OpId>,
    /// Whether threads use this handle at once, each through a [view](Self::view) of it.
    is_concurrent: bool,
    pub hooks: Option<&'static dyn Hooks>,
    pub wait_hook: Option<WaitHook>,
}

impl Handle {
    /// Joins the job that the launcher has started.
    pub fn open(settings: Settings) -> Result<Self> {
        settings.validate()?;
        let bootstrap = bootstrap::detect(&settings)?;
        Self::with_bootstrap(settings, bootstrap)
    }

    pub fn with_bootstrap(settings: Settings, bootstrap: Box<dyn Bootstrap>) -> Result<Self> {
        let engine = Box::new(Engine::start(settings, bootstrap)?);
        let mut handle = Self::to(&engine);
        handle.sole = Some(engine);
        Ok(handle)
    }

    /// Another handle to an engine that is under its lock.
    pub fn join(shared: &Arc<Shared>) -> Result<Self> {
        let add = |engine: &mut Engine| engine.threads.add_handle().map(|()| Self::to(engine));
        let mut handle = shared.with(add)??;
        handle.shared = Some(shared.clone());
        Ok(handle)
    }

    fn to(engine: &Engine) -> Self {
        Self {
            sole: None,
            shared: None,
            origin: Origin::here(),
            rank: engine.rank,
            size: engine.protocol.size(),
            number: engine.signals.number,
            signals: engine.signals.clone(),
            spare_signals: Vec::new(),
            scratch: Vec::new(),
            is_concurrent: false,
            hooks: None,
            wait_hook: None,
        }
    }

    /// A number that is not zero, and that this process has not had before.
    pub fn fresh_number() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        // Relaxed: the counter guards no memory.
        NEXT.fetch_add(1, Relaxed)
    }

    #[inline(always)]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    #[inline(always)]
    pub fn size(&self) -> u32 {
        self.size
    }

    /// The same for all handles to one engine, and for no other. Never zero.
    #[inline(always)]
    pub fn number(&self) -> u64 {
        self.number
    }

    #[inline(always)]
    pub fn signals(&self) -> &Arc<Signals> {
        &self.signals
    }

    /// The signals for a request, which should [give them back](Self::take_back_signals) as it finishes.
    #[inline(always)]
    pub fn lend_signals(&mut self) -> Arc<Signals> {
        self.spare_signals.pop().unwrap_or_else(|| self.signals.clone())
    }

    /// `signals` are those of this handle's engine.
    #[inline(always)]
    pub fn take_back_signals(&mut self, signals: Arc<Signals>) {
        if self.spare_signals.len() < SPARE_SIGNALS {
            self.spare_signals.push(signals);
        }
    }

    /// Runs `work` on the engine, once that has dealt with the receives which were given up.
    #[inline(always)]
    pub fn with<R>(&mut self, work: impl FnOnce(&mut Engine) -> R) -> Result<R> {
        self.lock(true, work)
    }

    /// As [`with`](Self::with). A thread that sleeps on the transports wakes only with `rouse`.
    #[inline(always)]
    pub(super) fn lock<R>(
        &mut self,
        rouse: bool,
        work: impl FnOnce(&mut Engine) -> R,
    ) -> Result<R> {
        self.enter(
            rouse,
            #[inline(always)]
            |engine| work(engine.settled()),
        )
    }

    /// As [`lock`](Self::lock), for `work` that settles the engine itself if it needs to.
    #[inline(always)]
    pub(super) fn enter<R>(
        &mut self,
        rouse: bool,
        work: impl FnOnce(&mut Engine) -> R,
    ) -> Result<R> {
        match (&mut self.sole, &self.shared) {
            (Some(engine), _) if self.origin.is_here() => Ok(work(engine)),
            (_, Some(shared)) => shared.lock(rouse, work),
            _ => Err(Error::Forked),
        }
    }

    /// Ends a receive so that it takes no message, even one that it has matched, if that is possible.
    pub fn put_back(&mut self, id: OpId) -> Result<bool> {
        self.enter(true, |engine| engine.put_back(id))
    }

    /// Cancels an operation as if it had never been started, if that is still possible.
    pub fn cancel(&mut self, id: OpId) -> Result<bool> {
        // A receive that has finished still has an outcome after any rematch. Putting that off lets
        // a loop cancel and drop a whole list, without handing each message down the rest of it.
        self.enter(true, |it| !it.protocol.is_finished(id) && it.settled().protocol.cancel(id))
    }

    /// Polls once, and runs the callbacks that are due. Returns whether anything happened.
    #[inline(always)]
    pub fn progress(&mut self) -> Result<bool> {
        if self.is_quiet(|_| true)? {
            return Ok(false);
        }
        self.poll_with(Engine::progress).map(|(moved, called)| moved || called)
    }

    /// Whether a caller that is `unserved` would find nothing by polling, which it then need not do.
    #[inline(always)]
    pub fn is_quiet(&mut self, unserved: impl FnOnce(&mut Engine) -> bool) -> Result<bool> {
        self.with(
            #[inline(always)]
            |engine| unserved(engine) && engine.is_quiet(),
        )
    }

    /// Runs `work`, which polls without waiting, and then the callbacks that are due. If polls keep
    /// finding nothing, it gives way to other ranks. Returns `work`'s answer, and whether any
    /// callback ran.
    #[inline(never)]
    pub fn poll_with(&mut self, work: impl FnOnce(&mut Engine) -> bool) -> Result<(bool, bool)> {
        let (found, should_yield, is_due) = self.with(|engine| {
            (
                work(engine),
                std::mem::take(&mut engine.clock.should_yield),
                engine.has_callbacks_due(),
            )
        })?;
        if should_yield {
            self.yield_between_polls()?;
        }
        Ok((found, is_due && self.run_callbacks()?))
    }

    #[cold]
    fn yield_between_polls(&mut self) -> Result<()> {
        let before = system::now();
        system::yield_now();
        self.with(|engine| engine.clock.yielded += system::now() - before)
    }

    /// Another handle to the same engine.
    pub fn share(&mut self) -> Result<Self> {
        Self::join(self.put_under_lock()?)
    }

    /// Lets any number of threads use this handle at once, each through a [view](Self::view).
    #[cfg(feature = "capi")]
    pub fn make_concurrent(&mut self) -> Result<()> {
        if !self.is_concurrent {
            self.put_under_lock()?.with(|engine| engine.threads.expect_any_number())??;
            (self.scratch, self.spare_signals, self.is_concurrent) = (Vec::new(), Vec::new(), true);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn is_concurrent(&self) -> bool {
        self.is_concurrent
    }

    /// A copy of a concurrent handle for one call, which costs no count of references.
    ///
    /// # Safety
    /// The handle is concurrent, and outlives the copy, which is not closed.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub unsafe fn view(&self) -> std::mem::ManuallyDrop<Self> {
        // SAFETY: such a handle owns nothing but shared references, and the copy never drops them.
        std::mem::ManuallyDrop::new(unsafe { std::ptr::read(self) })
    }

    pub fn put_under_lock(&mut self) -> Result<&Arc<Shared>> {
        if let Some(engine) = self.sole.take() {
            self.shared = Some(Shared::new(engine, self.origin));
        }
        self.shared.as_ref().ok_or(Error::Forked)
    }

    /// Undoes [`put_under_lock`](Self::put_under_lock), unless another thread or a waker needs the lock.
    pub(super) fn take_from_under_lock(&mut self) {
        let is_free = |it: &mut Engine| !it.threads.has_company() && it.wakers.waiting() == 0;
        if let Some(engine) = self.shared.as_ref().and_then(|shared| shared.take_if(is_free)) {
            (self.sole, self.shared) = (Some(engine), None);
        }
    }

    /// Gives up this handle's share. If there is no other, it keeps the engine to itself.
    pub(super) fn unshare(&mut self) -> Result<()> {
        if !self.origin.is_here() {
            // The rings and sockets that a child inherits are still the parent's.
            std::mem::forget((self.sole.take(), self.shared.take()));
            return Err(Error::Forked);
        }
        if let Some(shared) = self.shared.take() {
            self.sole = shared.take_if(|engine| !engine.threads.remove_handle());
        }
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.leave(!self.signals.is_dropped_by_panic());
    }
}
