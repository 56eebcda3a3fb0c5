//! The second stage of the pipeline in `pipeline/mod.rs`: turns each frame into its negative.

mod pipeline;

use std::error::Error;

/// Runs until it is killed.
pub fn main() -> Result<(), Box<dyn Error>> {
    let [raw, filtered] = pipeline::open()?;
    let (mut input, mut output) = (raw.consumer()?, filtered.producer()?);
    input.set_outlasts_peers(true);
    output.set_outlasts_peers(true);

    loop {
        // It is consumed only when it is dropped, after its negative has been sent.
        let frame = input.recv(None)?;
        if frame.is_redelivered() && frame.number < output.sent() {
            continue; // An earlier filter died just after sending it.
        }
        let mut negative = output.reserve(None)?;
        negative.number = frame.number;
        negative.rows = frame.rows.map(|row| row.map(|pixel| !pixel));
        negative.commit();
    }
}
