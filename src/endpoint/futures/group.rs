//! Making groups, as futures.

use std::sync::{Arc, OnceLock};

use super::AsyncEndpoint;
use crate::collective::{Founding, Recipe};
use crate::engine::Engine;
use crate::{Group, Result};

impl AsyncEndpoint {
    /// As [`Endpoint::node`](crate::Endpoint::node).
    pub fn node(&self) -> Result<Group> {
        self.0.shared.with(|engine| engine.node())
    }

    /// As [`Endpoint::duplicate`](crate::Endpoint::duplicate).
    pub fn duplicate(&self, group: &Group) -> impl Future<Output = Result<Group>> + Send + use<'_> {
        self.found(group, Recipe::Duplicate)
    }

    /// As [`Endpoint::split`](crate::Endpoint::split).
    pub fn split(
        &self,
        group: &Group,
        colour: u64,
        key: u64,
    ) -> impl Future<Output = Result<Group>> + Send + use<'_> {
        self.found(group, Recipe::Split { colour, key })
    }

    /// As [`Endpoint::shrink`](crate::Endpoint::shrink).
    pub fn shrink(&self, group: &Group) -> impl Future<Output = Result<Group>> + Send + use<'_> {
        let post = |engine: &mut Engine, survivors: &mut _| engine.start_shrink(group, survivors);
        let finish =
            |survivors: Arc<OnceLock<Group>>, _| survivors.get().expect("it has succeeded").clone();
        self.start(0, Arc::default(), post, finish)
    }

    /// As [`Endpoint::revoke`](crate::Endpoint::revoke).
    pub fn revoke(&self, group: &Group) -> Result<()> {
        self.0.shared.with(|engine| {
            engine.summon_driver();
            engine.revoke(group)
        })?
    }

    fn found(
        &self,
        parent: &Group,
        recipe: Recipe,
    ) -> impl Future<Output = Result<Group>> + Send + use<'_> {
        let post = |engine: &mut Engine, founding: &mut Option<Founding>| {
            let founding = founding.insert(Founding::new(engine, parent, recipe)?);
            // SAFETY: a started operation keeps its buffers alive and hidden until it ends.
            unsafe { founding.start(engine) }
        };
        let agreed = self.start(0, None, post, |founding, _| founding.expect("it was started"));
        async {
            let founding = agreed.await?;
            self.0.shared.with(|engine| founding.finish(engine))?
        }
    }
}
