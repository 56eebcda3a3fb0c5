//! Looking at a message without receiving it.

use std::time::Duration;

use super::Endpoint;
use super::wait::Wait;
use crate::protocol::{Protocol, Selector};
use crate::{Claim, Error, RecvBuffer, Result, Source, Status, Tags};

impl Endpoint {
    /// Waits for a message that a receive would match, and gives its source, tag and full length.
    pub fn probe<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Status> {
        self.look(from.into(), tags.into(), None, Protocol::probe)?.ok_or(Error::Cancelled)
    }

    /// As [`probe`](Self::probe), but polls only once.
    pub fn try_probe<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Status>> {
        self.look(from.into(), tags.into(), Some(Duration::ZERO), Protocol::probe)
    }

    /// As [`probe`](Self::probe), and sets the message aside for a receive of any kind that gives
    /// the claim as its source. No other receive or probe sees it, on any thread.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Source, Tag, Tags};
    /// # let mut ep = Endpoint::from_env()?;
    /// ep.send(Rank(0), Tag(9), &[1u32, 2, 3])?;
    /// let claim = ep.claim(Source::Any, Tags::ANY)?;
    /// assert_eq!(ep.try_probe(Source::Any, Tags::ANY)?, None);
    ///
    /// let mut numbers = vec![0u32; claim.status().count::<u32>()];
    /// ep.recv(&claim, Tags::ANY, &mut numbers)?;
    /// assert_eq!(numbers, [1, 2, 3]);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn claim<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Claim> {
        self.look(from.into(), tags.into(), None, Protocol::claim)?.ok_or(Error::Cancelled)
    }

    /// As [`claim`](Self::claim), but polls only once.
    pub fn try_claim<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Claim>> {
        self.look(from.into(), tags.into(), Some(Duration::ZERO), Protocol::claim)
    }

    /// As [`probe`](Self::probe), and copies as much of the message's start as fits in `buffer`.
    /// The message stays queued.
    pub fn peek<'a, B: RecvBuffer + ?Sized>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        buffer: &mut B,
    ) -> Result<Status> {
        // SAFETY: `buffer` is borrowed until this call returns. `look` returns the operation as
        // soon as it starts, and `finish` ends it.
        let buffer = unsafe { buffer.writable() };
        let start =
            |protocol: &mut Protocol, selector: &Selector<'_>| protocol.peek(selector, buffer);
        let id = self.look(from.into(), tags.into(), None, start)?.ok_or(Error::Cancelled)?;
        self.finish(id, "in a peek", Protocol::collect)
    }

    fn look<R>(
        &mut self,
        from: Source<'_>,
        tags: Tags,
        timeout: Option<Duration>,
        find: impl Fn(&mut Protocol, &Selector<'_>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        let selector = from.select(tags, self.size)?;
        self.look_for(&selector, timeout, find)
    }

    pub(crate) fn look_for<R>(
        &mut self,
        selector: &Selector<'_>,
        timeout: Option<Duration>,
        find: impl Fn(&mut Protocol, &Selector<'_>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        let found = self.wait_until(
            Wait::probing(selector.pattern, timeout),
            |engine| {
                engine.ask_about(selector.pattern.source);
                find(&mut engine.protocol, selector).transpose()
            },
            |engine| engine.protocol.is_alone(selector.pattern.source, selector.group),
        );
        found?.transpose()
    }
}
