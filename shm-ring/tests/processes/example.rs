//! The three programs in `examples/`, started in every order, and killed and restarted.
#![allow(clippy::duplicate_mod, reason = "each program includes what they share")]

#[path = "../../examples/filter.rs"]
mod filter;
#[path = "../../examples/sink.rs"]
mod sink;
#[path = "../../examples/source.rs"]
mod source;

use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{process, thread};

use crate::chaos::random;
use crate::child::{self, Child, PATIENCE};

/// More than both rings hold, so every stage has had a hand in the last of them.
const FRAMES_PER_ROUND: u64 = 12;

#[test]
fn the_pipeline_accounts_for_every_frame() {
    if let Some(stage) = child::role() {
        rustix::stdio::dup2_stdout(child::inherit()).unwrap();
        return [source::main, filter::main, sink::main][stage as usize]().unwrap();
    }
    let mut random = random(2);
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let (log, output) = UnixStream::pair().unwrap();
        log.set_read_timeout(PATIENCE).unwrap();
        let name = format!("PIPELINE=test-{}-{order:?}", process::id());
        let start = |stage| {
            let child = Child::start_under(&["env", &name], stage, &[output.as_fd()]);
            thread::sleep(Duration::from_millis(20));
            child
        };
        let (mut lines, mut next) = (BufReader::new(&log).lines().map(Result::unwrap), 0);
        let mut expect_frames = || {
            // A mark that the sink's lines must follow, so that old ones prove no progress.
            std::io::Write::write_all(&mut &output, b"now\n").unwrap();
            let mut goal = u64::MAX;
            while next < goal {
                match lines.next().unwrap() {
                    line if line == "now" => goal = next + FRAMES_PER_ROUND,
                    line if line == format!("frame {} again", next.wrapping_sub(1)) => {}
                    line => {
                        assert_eq!(line.trim_end_matches(" again"), format!("frame {next}"));
                        next += 1;
                    }
                }
            }
        };
        let mut stages = order.map(start);
        for _ in 0..6 {
            expect_frames();
            let survivor = random() as usize % 3;
            let victims = &[(survivor + 1) % 3, (survivor + 2) % 3][..1 + random() as usize % 2];
            victims.iter().for_each(|&i| stages[i].kill());
            victims.iter().for_each(|&i| stages[i] = start(order[i]));
        }
        expect_frames();
    }
}
