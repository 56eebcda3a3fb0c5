//! Decides which callbacks are due, and in what order. The endpoint runs them, with the engine
//! released, so that they may use it.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use crate::protocol::{Held, Notice, OpId, Protocol};
use crate::{Error, Poster, Rank, Result, Status};

pub(crate) type Callback = Box<dyn FnOnce(&mut Poster<'_>) + Send>;
pub(crate) type Delivery = Result<(Held, Status)>;
pub(crate) type Handler = Box<dyn FnMut(&mut Poster<'_>, Delivery) + Send>;

pub(crate) enum Work {
    Callback(Callback),
    /// The handler must come back through [`Callbacks::give_back`].
    Deliver(OpId, Handler, Delivery),
}

/// Requests that were dropped unfinished, with the buffers that their operations still use.
#[derive(Default)]
pub(crate) struct Orphans {
    /// Only a hint to take the lock, which orders the rest.
    any: AtomicBool,
    list: Mutex<Vec<(OpId, Box<dyn Send>)>>,
}

impl Orphans {
    pub fn leave(&self, id: OpId, buffer: Box<dyn Send>) {
        let mut list = self.list.lock().unwrap_or_else(PoisonError::into_inner);
        list.push((id, buffer));
        self.any.store(true, Relaxed);
    }

    #[inline]
    pub fn any(&self) -> bool {
        self.any.load(Relaxed)
    }
}

/// A persistent receive. Its messages reach the handler one at a time, in order for each source.
#[derive(Default)]
struct Subscription {
    /// Absent while it runs.
    handler: Option<Handler>,
    unfinished: HashMap<Rank, VecDeque<OpId>>,
    due: VecDeque<Delivery>,
    /// How many turns it has missed because its handler was running.
    skipped: usize,
    /// Why it matches nothing more.
    ended: Option<Error>,
}

enum Due {
    Callback(Callback),
    Subscription(OpId),
}

#[derive(Default)]
pub(crate) struct Callbacks {
    waiting: HashMap<OpId, Callback>,
    orphaned: HashMap<OpId, Box<dyn Send>>,
    subscriptions: HashMap<OpId, Subscription>,
    /// For each receive that a subscription has started, the subscription and the source.
    children: HashMap<OpId, (OpId, Rank)>,
    due: VecDeque<Due>,
}

impl Callbacks {
    /// Whether nothing will ever run.
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.subscriptions.is_empty() && self.due.is_empty()
    }

    #[inline]
    pub fn any_due(&self, protocol: &Protocol) -> bool {
        protocol.has_notices() || !self.due.is_empty()
    }

    pub fn when_finished(&mut self, id: OpId, callback: Callback, protocol: &mut Protocol) {
        if protocol.is_finished(id) {
            self.due.push_back(Due::Callback(callback));
        } else {
            self.waiting.insert(id, callback);
            protocol.notify(id);
            protocol.end_on_failure(id);
        }
    }

    pub fn subscribe(&mut self, id: OpId, handler: Handler, protocol: &mut Protocol) {
        let subscription = Subscription { handler: Some(handler), ..Subscription::default() };
        self.subscriptions.insert(id, subscription);
        protocol.notify(id);
        Self::tell_of_failures(id, &mut self.subscriptions, &mut self.due, protocol);
    }

    /// Cancels dropped receives. Dropped sends go on, and each buffer is freed when it is done.
    #[cold]
    pub fn adopt(&mut self, orphans: &Orphans, protocol: &mut Protocol) {
        let mut list = orphans.list.lock().unwrap_or_else(PoisonError::into_inner);
        orphans.any.store(false, Relaxed);
        for (id, buffer) in list.drain(..) {
            protocol.cancel_receive(id);
            if protocol.collect(id).is_none() {
                self.orphaned.insert(id, buffer);
                protocol.notify(id);
            }
        }
    }

    /// Reads the protocol's notices, and returns how much work is due.
    pub fn gather(&mut self, protocol: &mut Protocol) -> usize {
        while let Some(notice) = protocol.next_notice() {
            match notice {
                Notice::Finished(id) => self.on_finished(id, protocol),
                Notice::Spawned { parent, child, source } => {
                    if let Some(subscription) = self.subscriptions.get_mut(&parent) {
                        subscription.unfinished.entry(source).or_default().push_back(child);
                        self.children.insert(child, (parent, source));
                    }
                }
                Notice::PeerFailed => {
                    self.waiting.keys().for_each(|&id| protocol.end_on_failure(id));
                    for id in self.subscriptions.keys().copied().collect::<Vec<_>>() {
                        Self::tell_of_failures(
                            id,
                            &mut self.subscriptions,
                            &mut self.due,
                            protocol,
                        );
                    }
                }
            }
        }
        self.due.len()
    }

    pub fn next(&mut self) -> Option<Work> {
        match self.due.pop_front()? {
            Due::Callback(callback) => Some(Work::Callback(callback)),
            Due::Subscription(id) => {
                // If another thread is running the handler, `give_back` makes this due again.
                let subscription = self.subscriptions.get_mut(&id)?;
                if subscription.handler.is_none() {
                    subscription.skipped += 1;
                    return None;
                }
                let delivery = subscription.due.pop_front()?;
                Some(Work::Deliver(id, subscription.handler.take()?, delivery))
            }
        }
    }

    /// Returns the handler if its subscription is over, for the caller to drop.
    pub fn give_back(&mut self, id: OpId, handler: Handler) -> Option<Handler> {
        let subscription = self.subscriptions.get_mut(&id)?;
        subscription.handler = Some(handler);
        let skipped = std::mem::take(&mut subscription.skipped);
        self.due.extend((0..skipped).map(|_| Due::Subscription(id)));
        self.retire_if_over(id)
    }

    fn on_finished(&mut self, id: OpId, protocol: &mut Protocol) {
        if let Some(callback) = self.waiting.remove(&id) {
            self.due.push_back(Due::Callback(callback));
        } else if self.orphaned.remove(&id).is_some() {
            protocol.collect(id);
        } else if let Some((parent, source)) = self.children.remove(&id) {
            self.release_in_order(parent, source, protocol);
        } else if let Some(subscription) = self.subscriptions.get_mut(&id) {
            subscription.ended = protocol.collect(id).and_then(Result::err);
            self.conclude(id);
        }
    }

    fn release_in_order(&mut self, parent: OpId, source: Rank, protocol: &mut Protocol) {
        let Some(subscription) = self.subscriptions.get_mut(&parent) else { return };
        let Some(children) = subscription.unfinished.get_mut(&source) else { return };
        while let Some(delivery) = children.front().and_then(|&child| protocol.collect_held(child))
        {
            children.pop_front();
            subscription.due.push_back(delivery);
            self.due.push_back(Due::Subscription(parent));
        }
        self.conclude(parent);
    }

    /// After a subscription's last message, its handler hears why it ended, unless by a cancel.
    fn conclude(&mut self, id: OpId) {
        let Some(subscription) = self.subscriptions.get_mut(&id) else { return };
        if subscription.ended.as_ref().is_some_and(|error| *error != Error::Cancelled)
            && subscription.unfinished.values().all(VecDeque::is_empty)
            && let Some(error) = subscription.ended.replace(Error::Cancelled)
        {
            subscription.due.push_back(Err(error));
            self.due.push_back(Due::Subscription(id));
        }
        if let Some(handler) = self.retire_if_over(id) {
            self.due.push_back(Due::Callback(Box::new(move |_| drop(handler))));
        }
    }

    fn retire_if_over(&mut self, id: OpId) -> Option<Handler> {
        let it = self.subscriptions.get(&id)?;
        let over = it.ended.is_some() && it.handler.is_some() && it.due.is_empty();
        if over && it.unfinished.values().all(VecDeque::is_empty) {
            return self.subscriptions.remove(&id)?.handler;
        }
        None
    }

    fn tell_of_failures(
        id: OpId,
        subscriptions: &mut HashMap<OpId, Subscription>,
        due: &mut VecDeque<Due>,
        protocol: &mut Protocol,
    ) {
        let Some(subscription) = subscriptions.get_mut(&id) else { return };
        while let Some(error) = protocol.take_failure_for(id) {
            subscription.due.push_back(Err(error));
            due.push_back(Due::Subscription(id));
        }
    }
}
