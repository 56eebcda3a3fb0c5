//! Tasks, their driver and other threads wake each other. A lost wake is a deadlock, which loom finds.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use loom::sync::MutexGuard;
use loom::thread;
use loom_tests::check;

#[path = "../../src/engine/waking.rs"]
mod waking;

use waking::{Hub, NoDriver, Operations};

/// loom's lock, with the calls of the one that the hub has outside a model.
struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

#[derive(Default)]
struct Engine {
    /// The operations that the next poll finishes.
    posted: Vec<usize>,
    finished: Vec<usize>,
    ready: Vec<usize>,
    closed: bool,
}

impl Engine {
    fn poll(&mut self) {
        self.ready.extend(&self.posted);
        self.finished.append(&mut self.posted);
    }
}

impl Operations for Engine {
    fn take_ready(&mut self, each: impl FnMut(usize)) {
        self.ready.drain(..).for_each(each);
    }
}

/// It takes the hub's lock, as a waker that calls back into the endpoint does.
struct Unpark(thread::Thread, Option<Arc<Hub<Engine>>>);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.1.iter().for_each(|hub| hub.with(|_| ()));
        self.0.unpark();
    }
}

fn block_on<R>(
    reenter: Option<Arc<Hub<Engine>>>,
    mut poll: impl FnMut(&Context<'_>) -> Poll<R>,
) -> R {
    let waker = Waker::from(Arc::new(Unpark(thread::current(), reenter)));
    loop {
        match poll(&Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => thread::park(),
        }
    }
}

/// Posts the operation `own` at its first attempt, and waits for it.
fn task(hub: &Arc<Hub<Engine>>, own: usize, reenters: bool) -> Result<(), NoDriver> {
    let (mut key, mut unposted) = (None, Some(own));
    block_on(reenters.then(|| hub.clone()), |cx| {
        hub.poll(&mut key, cx, |engine| {
            engine.posted.extend(unposted.take());
            if engine.finished.contains(&own) { Ok(()) } else { Err(own) }
        })
    })
}

/// A driver with no descriptor and no timer, which only a summons can wake.
fn driver(hub: &Hub<Engine>) {
    loop {
        let turn = |engine: &mut Engine, _| {
            engine.poll();
            engine.closed
        };
        match hub.drive(turn) {
            Some(true) => return,
            Some(false) => block_on(None, |cx| hub.rest(cx)),
            None => thread::yield_now(),
        }
    }
}

fn spawn<R: 'static>(
    hub: &Arc<Hub<Engine>>,
    body: impl FnOnce(&Arc<Hub<Engine>>) -> R + 'static,
) -> thread::JoinHandle<R> {
    let hub = hub.clone();
    thread::spawn(move || body(&hub))
}

#[test]
fn a_task_wakes_a_resting_driver_which_wakes_the_task() {
    check(3, || {
        let hub = Arc::new(Hub::new(Engine::default()));
        let driver = spawn(&hub, |hub| driver(hub));
        assert_eq!((task(&hub, 0, true), task(&hub, 1, false)), (Ok(()), Ok(())));
        hub.with(|engine| engine.closed = true);
        hub.summon();
        driver.join().unwrap();
    });
}

#[test]
fn a_task_is_woken_by_whoever_finishes_its_operation() {
    check(4, || {
        let hub = Arc::new(Hub::new(Engine::default()));
        let tasks = [0, 1].map(|own| spawn(&hub, move |hub| task(hub, own, false)));
        hub.with(|engine| {
            engine.posted = vec![0, 1];
            engine.poll();
        });
        tasks.into_iter().for_each(|task| assert_eq!(task.join().unwrap(), Ok(())));
    });
}

#[test]
fn a_future_that_moves_to_another_task_wakes_that_one() {
    check(4, || {
        let hub = Arc::new(Hub::new(Engine::default()));
        let attempt =
            |engine: &mut Engine| if engine.finished.is_empty() { Err(0) } else { Ok(()) };
        let mut key = None;
        assert!(hub.poll(&mut key, &Context::from_waker(Waker::noop()), attempt).is_pending());
        let task = spawn(&hub, move |hub| block_on(None, |cx| hub.poll(&mut key, cx, attempt)));
        hub.with(|engine| {
            engine.posted.push(0);
            engine.poll();
        });
        assert_eq!(task.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_task_that_gives_up_is_no_longer_waited_for() {
    check(4, || {
        let hub = Arc::new(Hub::new(Engine::default()));
        let mut key = None;
        let cx = Context::from_waker(Waker::noop());
        assert!(hub.wait(&mut key, &cx, |_| Err::<(), _>(0)).is_pending());
        let task = spawn(&hub, move |hub| hub.give_up(&mut key, |_| ()));
        hub.with(|engine| engine.ready.push(0));
        task.join().unwrap();
        // The first turn answers the summons.
        assert_eq!(
            [(); 2].map(|()| hub.drive(|_, is_needed| is_needed)),
            [Some(true), Some(false)]
        );
    });
}

#[test]
fn a_task_hears_that_the_driver_has_gone() {
    check(4, || {
        let hub = Arc::new(Hub::new(Engine::default()));
        let task = spawn(&hub, |hub| task(hub, 0, true));
        hub.lose_driver();
        assert_eq!(task.join().unwrap(), Err(NoDriver));
    });
}
