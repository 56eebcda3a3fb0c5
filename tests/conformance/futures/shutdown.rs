//! The close that can be awaited.

use nearwire::AsyncEndpoint;
use tokio::runtime::Builder;

use super::{begun, meet};
use crate::prelude::*;

/// Runs `first` as rank 0 and `second` as rank 1, each on one thread of tokio.
fn two(
    job: Job,
    first: impl AsyncFnOnce(AsyncEndpoint) -> Result<()>,
    second: impl AsyncFnOnce(AsyncEndpoint) -> Result<()>,
) {
    job.run(2, &[], |ep| {
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let ep = ep.into_tokio()?;
            meet(&ep).await?;
            if ep.rank() == Rank(0) { first(ep).await } else { second(ep).await }
        })
    });
}

/// The receiver does not poll until a task beside the shutdown has had many turns.
#[apply(everywhere!)]
fn a_shutdown_delivers_every_send_and_lets_other_tasks_run_meanwhile(job: Job) {
    two(
        job,
        async |ep| {
            cue::take("the receiver has stopped");
            for (seed, len) in [LARGE, 8].into_iter().enumerate() {
                drop(ep.send(Rank(1), DATA, payload(seed, len)));
            }
            tokio::spawn(async {
                for _ in 0..10 {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                cue::give("another task has run");
            });
            ep.shutdown().await
        },
        async |ep| {
            cue::give("the receiver has stopped");
            cue::take("another task has run");
            for (seed, len) in [LARGE, 8].into_iter().enumerate() {
                assert_payload(&ep.recv_vec(Rank(0), DATA).await?.0, seed, len);
            }
            assert_fails!(ep.probe(Rank(0), DATA).await, Error::PeerClosed { .. });
            ep.shutdown().await
        },
    );
}

#[apply(on_each_transport!)]
fn a_shutdown_reports_the_sends_that_it_could_not_deliver(job: Job) {
    two(
        job,
        async |ep| {
            assert_fails!(ep.probe(Rank(1), DATA).await, Error::PeerClosed { .. });
            drop(ep.send(Rank(1), DATA, payload(0, LARGE)));
            assert_fails!(ep.shutdown().await, Error::Undelivered { count: 1, .. });
            Ok(())
        },
        async |ep| ep.shutdown().await,
    );
}

#[apply(on_each_transport!)]
fn the_shutdown_of_a_clone_leaves_the_others_open(job: Job) {
    let both = async |ep: AsyncEndpoint| {
        ep.clone().shutdown().await?;
        meet(&ep).await?;
        ep.shutdown().await
    };
    two(job, both, both);
}

#[apply(on_each_transport!)]
fn a_shutdown_that_is_dropped_still_delivers_and_closes(job: Job) {
    two(
        job,
        async |ep| {
            cue::take("the receiver has stopped");
            drop(ep.send(Rank(1), DATA, payload(0, LARGE)));
            let shutdown = begun(ep.shutdown()).await;
            cue::give("the shutdown has begun");
            drop(shutdown);
            Ok(())
        },
        async |ep| {
            cue::give("the receiver has stopped");
            cue::take("the shutdown has begun");
            assert_payload(&ep.recv_vec(Rank(0), DATA).await?.0, 0, LARGE);
            assert_fails!(ep.probe(Rank(0), DATA).await, Error::PeerClosed { .. });
            Ok(())
        },
    );
}
