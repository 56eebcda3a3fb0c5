//! The first stage of the pipeline in `pipeline/mod.rs`: a camera that numbers its frames.

mod pipeline;

use std::error::Error;
use std::time::Duration;

/// Runs until it is killed.
pub fn main() -> Result<(), Box<dyn Error>> {
    let [raw, _filtered] = pipeline::open()?;
    let mut output = raw.producer()?;
    output.set_outlasts_peers(true);

    // The ring knows how far an earlier source got.
    for number in output.sent().. {
        let mut frame = output.reserve(None)?;
        frame.number = number;
        for row in &mut frame.rows {
            row.fill(number as u8);
        }
        std::thread::sleep(Duration::from_millis(2)); // the exposure
        frame.commit();
    }
    Ok(())
}
