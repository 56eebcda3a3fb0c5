//! The matching rules, as plainly as they can be written. Messages and receives are numbers.

use std::collections::HashMap;

use crate::envelope::{Envelope, Pattern};

#[derive(Default)]
pub struct Reference {
    posted: Vec<(usize, Pattern)>,
    unexpected: Vec<(usize, Envelope)>,
    /// Which message each receive got.
    pub matches: HashMap<usize, usize>,
}

impl Reference {
    pub fn arrive(&mut self, message: usize, envelope: Envelope) {
        match self.posted.iter().position(|(_, pattern)| pattern.matches(&envelope)) {
            Some(nth) => drop(self.matches.insert(self.posted.remove(nth).0, message)),
            None => self.unexpected.push((message, envelope)),
        }
    }

    pub fn post(&mut self, receive: usize, pattern: Pattern) {
        match self.claim(&pattern) {
            Some(message) => drop(self.matches.insert(receive, message)),
            None => self.posted.push((receive, pattern)),
        }
    }

    pub fn probe(&self, pattern: &Pattern) -> Option<usize> {
        self.unexpected.iter().find(|(_, envelope)| pattern.matches(envelope)).map(|found| found.0)
    }

    pub fn claim(&mut self, pattern: &Pattern) -> Option<usize> {
        self.probe(pattern).inspect(|&message| self.recall(message))
    }

    pub fn recall(&mut self, message: usize) {
        self.unexpected.retain(|&(other, _)| other != message);
    }

    pub fn cancel(&mut self, receive: usize) -> bool {
        let before = self.posted.len();
        self.posted.retain(|&(other, _)| other != receive);
        self.posted.len() < before
    }
}
