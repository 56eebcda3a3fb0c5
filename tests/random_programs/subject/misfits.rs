//! Steps whose buffers do not suit their messages.

use anyhow::{Result, ensure};

use super::super::api::Error;
use super::{Subject, log};

impl Subject {
    /// A truncated message is gone, so its receive cannot be put back.
    pub(super) fn receive_too_little(&mut self) -> Result<()> {
        let Some(receive) = self.post_and_provide()? else { return Ok(()) };
        let len = self.reference.match_of(receive).map_or(0, |message| message.len);
        let mut buffer = vec![0; self.rng.usize(..=len)];
        if self.rng.bool() {
            log!(self, "recv {receive:?} into {} bytes", buffer.len());
            let outcome = self.ep.recv(receive.from(), receive.tags, &mut buffer);
            return self.collect(receive, outcome, &buffer);
        }
        log!(self, "start_recv {receive:?} into {} bytes, and put_back", buffer.len());
        let is_short = buffer.len() < len;
        let mut request = self.ep.start_recv(receive.from(), receive.tags, buffer);
        if self.ep.put_back(&mut request)? {
            return self.give_up(receive);
        }
        ensure!(is_short, "{receive:?} cannot be put back, and is not truncated");
        let outcome = self.ep.wait(&mut request);
        self.collect(receive, outcome, request.buffer().unwrap_or_default())
    }

    /// A receive has just enough room for its match, and then an older one is given up.
    pub(super) fn displace_a_tight_receive(&mut self) -> Result<()> {
        let Some(receive) = self.post_and_provide()? else { return Ok(()) };
        let len = self.reference.match_of(receive).map_or(0, |message| message.len);
        log!(self, "start_recv {receive:?} into {len} bytes");
        let mut request = self.ep.start_recv(receive.from(), receive.tags, vec![0; len]);
        self.poll()?;
        self.drop_request()?;
        log!(self, "wait {receive:?}");
        let outcome = self.ep.wait(&mut request);
        self.collect(receive, outcome, request.buffer().unwrap_or_default())
    }

    /// A message that is no whole number of items stays queued.
    pub(super) fn receive_words(&mut self) -> Result<()> {
        let Some(receive) = self.post_and_provide()? else { return Ok(()) };
        log!(self, "recv_vec {receive:?} as words");
        match self.ep.recv_vec::<u32>(receive.from(), receive.tags) {
            Ok((words, status)) => self.collect(receive, Ok(status), bytemuck::cast_slice(&words)),
            Err(Error::ItemSize { status, .. }) if !status.len.is_multiple_of(4) => {
                self.observe(receive, Ok(status)).map(drop)
            }
            Err(error) => self.collect(receive, Err(error), &[]),
        }
    }
}
