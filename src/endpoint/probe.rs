//! Looking at a message without receiving it.

use std::time::Duration;

use super::Endpoint;
use super::blocking::select;
use crate::engine::{Held, Target};
use crate::{Claim, Error, RecvBuffer, Result, Source, Status, Tags};

impl Endpoint {
    /// Waits for a message that a receive would match, and gives its source, tag and full length.
    pub fn probe<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Status> {
        let found = self.look(from.into(), tags.into(), Target::PROBE, None)?;
        Ok(found.ok_or(Error::Cancelled)?.1)
    }

    /// As [`probe`](Self::probe), but polls only once.
    #[inline]
    pub fn try_probe<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Status>> {
        let (from, tags) = (from.into(), tags.into());
        if self.handle.has_nothing_for(&select(&self.handle, from, tags)?)? {
            return Ok(None);
        }
        Ok(self.look(from, tags, Target::PROBE, Some(Duration::ZERO))?.map(|(_, status)| status))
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
        claim_in(self.look(from.into(), tags.into(), Target::CLAIM, None)?).ok_or(Error::Cancelled)
    }

    /// As [`claim`](Self::claim), but polls only once.
    pub fn try_claim<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Claim>> {
        let (from, tags) = (from.into(), tags.into());
        if self.handle.has_nothing_for(&select(&self.handle, from, tags)?)? {
            return Ok(None);
        }
        self.look(from, tags, Target::CLAIM, Some(Duration::ZERO)).map(claim_in)
    }

    /// As [`probe`](Self::probe), and copies as much of the message's start as fits in `buffer`.
    /// The message stays queued.
    pub fn peek<'a, B: RecvBuffer + ?Sized>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        buffer: &mut B,
    ) -> Result<Status> {
        // SAFETY: `buffer` is borrowed until this call returns, and the operation ends before that.
        let target = Target::peek(unsafe { buffer.writable() });
        Ok(self.handle.recv_held(&select(&self.handle, from, tags)?, target)?.1)
    }

    #[inline(always)]
    fn look(
        &mut self,
        from: Source<'_>,
        tags: Tags,
        target: Target,
        timeout: Option<Duration>,
    ) -> Result<Found> {
        self.handle.recv_within(&select(&self.handle, from, tags)?, target, timeout)
    }
}

type Found = Option<(Held, Status)>;

pub(super) fn claim_in(found: Found) -> Option<Claim> {
    let (Held::Claim(envelope), status) = found? else { return None };
    Some(Claim { envelope, status })
}
