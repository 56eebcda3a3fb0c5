//! Sleeping on the endpoint's descriptor, as an event loop does.

use std::os::fd::OwnedFd;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};

use crate::prelude::*;

fn is_readable(descriptor: &OwnedFd, within: Duration) -> bool {
    let watched = &mut [PollFd::new(descriptor, PollFlags::IN)];
    poll(watched, Some(&within.try_into().unwrap())).unwrap() == 1
}

fn arm(ep: &mut Endpoint) -> Result<Duration> {
    loop {
        if let Some(limit) = ep.arm()? {
            return Ok(limit);
        }
    }
}

/// Runs an event loop for `time`, and counts its sleeps.
fn idle(ep: &mut Endpoint, time: Duration) -> Result<u32> {
    let (descriptor, started, mut sleeps) = (ep.descriptor()?, std::time::Instant::now(), 0);
    while started.elapsed() < time {
        is_readable(&descriptor, arm(ep)?);
        ep.disarm()?;
        ep.progress()?;
        sleeps += 1;
    }
    Ok(sleeps)
}

#[apply(on_each_transport!)]
fn a_message_makes_the_descriptor_readable(job: Job) {
    job.pair(
        |ep, to| {
            (0..3).try_for_each(|nth| {
                cue::poll_until(ep, "armed")?;
                ep.send(to, DATA, &payload(nth, 8))
            })?;
            hear(ep, to)
        },
        |ep, from| {
            let descriptor = ep.descriptor()?;
            for nth in 0..3 {
                let mut receive = ep.start_recv_vec::<u8>(from, DATA);
                assert!(arm(ep)? <= Duration::from_millis(100));
                cue::give("armed");
                while !ep.is_ready(&receive)? {
                    assert!(is_readable(&descriptor, Duration::from_secs(20)));
                    ep.disarm()?;
                    arm(ep)?;
                }
                ep.wait(&mut receive)?;
                assert_payload(receive.buffer().unwrap(), nth, 8);
            }
            signal(ep, from)
        },
    );
}

#[test]
fn a_call_makes_an_armed_descriptor_readable() {
    Job::new(Layout::Shm).all(1, |ep| {
        let descriptor = ep.descriptor()?;
        let receive = ep.start_recv_vec::<u8>(Rank(0), SIGNAL);
        arm(ep)?;
        assert!(!ep.is_ready(&receive)? && !is_readable(&descriptor, MOMENT));
        signal(ep, Rank(0))?;
        assert!(ep.is_ready(&receive)? && is_readable(&descriptor, Duration::ZERO));
        ep.disarm()?;
        assert!(!is_readable(&descriptor, Duration::ZERO));
        Ok(())
    });
}

#[apply(on_each_transport!)]
fn an_idle_loop_sleeps_even_beside_a_thread_that_waits(job: Job) {
    job.pair(
        |ep, to| hear(ep, to).and_then(|()| signal(ep, to)),
        |ep, from| {
            let mut other = ep.share()?;
            let waiter = thread::spawn(move || hear(&mut other, from));
            idle(ep, 10 * MOMENT)?;
            let sleeps = idle(ep, 20 * MOMENT)?;
            assert!(sleeps < 200, "{sleeps} sleeps");
            signal(ep, from)?;
            waiter.join().unwrap()
        },
    );
}

#[test]
fn a_dropped_request_wakes_the_loop_that_waits_for_its_message() {
    Job::new(Layout::Shm).all(1, |ep| {
        let (me, descriptor) = (ep.rank(), ep.descriptor()?);
        let [unwanted, mut later] = [(); 2].map(|()| ep.start_recv_vec::<u8>(me, DATA));
        ep.send(me, DATA, &1u8)?;
        arm(ep)?;
        assert!(!is_readable(&descriptor, Duration::ZERO));
        drop(unwanted);
        assert!(is_readable(&descriptor, Duration::ZERO));
        ep.disarm()?;
        ep.wait(&mut later).map(drop)
    });
}
