//! Lets one rank wait for another without a message, and so without polling. A cue is a file.

use std::fs;
use std::path::PathBuf;

use nearwire::{Endpoint, Result};

use super::process::eventually;

/// The variable that names a job's directory of cues.
pub(super) const DIRECTORY: &str = "NW_TEST_CUES";

pub(super) fn directory() -> PathBuf {
    std::env::var_os(DIRECTORY).unwrap().into()
}

fn path(cue: &str) -> PathBuf {
    directory().join(cue)
}

pub fn give(cue: &str) {
    fs::write(path(cue), "").unwrap();
}

/// Whether `cue` has been given. Any number of ranks may ask.
pub fn is_given(cue: &str) -> bool {
    path(cue).exists()
}

/// Waits for `cue`, which may then be given again.
pub fn take(cue: &str) {
    eventually(cue, || fs::remove_file(path(cue)).ok());
}

/// As [`take`], and polls meanwhile.
pub fn poll_until(ep: &mut Endpoint, cue: &str) -> Result<()> {
    eventually(cue, || {
        loop {
            match ep.progress() {
                Err(error) => return Some(Err(error)),
                Ok(_) if fs::remove_file(path(cue)).is_ok() => return Some(Ok(())),
                Ok(true) => {}
                Ok(false) => return None,
            }
        }
    })
}
