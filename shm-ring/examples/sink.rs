//! The last stage of the pipeline in `pipeline/mod.rs`: checks each frame, and prints its number.

mod pipeline;

use std::error::Error;
use std::io::{Write, stdout};

/// Runs until it is killed.
pub fn main() -> Result<(), Box<dyn Error>> {
    let [_raw, filtered] = pipeline::open()?;
    let mut input = filtered.consumer()?;
    input.set_outlasts_peers(true);

    loop {
        let frame = input.recv(None)?;
        let number = frame.number;
        if frame.rows != [[!number as u8; 64]; 48] {
            return Err(format!("frame {number} is damaged").into());
        }
        // An earlier sink died while it had this frame, and may or may not have printed it.
        let mark = if frame.is_redelivered() { " again" } else { "" };
        stdout().write_all(format!("frame {number}{mark}\n").as_bytes())?;
    }
}
