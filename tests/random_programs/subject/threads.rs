//! Steps with shared handles.

use std::panic::resume_unwind;

use anyhow::Result;

use super::super::system;
use super::{Subject, log};

impl Subject {
    /// Other threads each wait for a request, while this one receives too.
    pub(super) fn wait_on_threads(&mut self) -> Result<()> {
        let mut threads = Vec::new();
        for _ in 0..self.rng.usize(1..4) {
            self.start_request()?;
            let Some((receive, mut request)) = self.any_request() else { break };
            if !self.provide_for(receive)? {
                self.requests.push((receive, request));
                continue;
            }
            log!(self, "a thread waits for {receive:?}");
            let mut ep = self.ep.share()?;
            threads.push((receive, system::spawn(move || (ep.wait(&mut request), request))));
        }
        if let Some(receive) = self.post_and_provide()? {
            log!(self, "recv_vec {receive:?}");
            let received = self.ep.recv_vec(receive.from(), receive.tags);
            self.collect_vector(receive, received)?;
        }
        for (receive, thread) in threads {
            let (outcome, request) = thread.join().unwrap_or_else(|panic| resume_unwind(panic));
            self.collect_or_keep(receive, request, Some(outcome))?;
        }
        Ok(())
    }

    /// What the old handle has started goes on, and the new one has no hook.
    pub(super) fn change_handle(&mut self) -> Result<()> {
        log!(self, "share the endpoint, and drop the old handle");
        self.ep = self.ep.share()?;
        Ok(())
    }
}
