//! What only a virtual clock can test quickly, and that the simulation itself works.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::Result;

use super::{Cluster, thread};
use crate::{Endpoint, Error, Rank, Settings, Source, Tag, Tags, View};

const SECOND: Duration = Duration::from_secs(1);

/// The same job on one node and on one node for each rank, with a few seeds each.
fn clusters(ranks: u32, settings: Settings) -> impl Iterator<Item = Cluster> {
    (0..6).map(move |seed| {
        let nodes = if seed % 2 == 0 { 1 } else { ranks };
        Cluster { seed, ranks, nodes, settings: settings.clone(), limit: 50 * SECOND }
    })
}

/// Two threads of each other rank race to send to rank 0, which gives the order of arrival.
fn race(mut ep: Endpoint) -> Result<Vec<(Rank, Tag)>> {
    if ep.rank() == Rank(0) {
        let count = 2 * 5 * (ep.size() - 1);
        let receive = |_| ep.recv_vec::<u8>(Source::Any, Tags::ANY);
        return (0..count)
            .map(receive)
            .map(|it| Ok(it.map(|(_, it)| (it.source, it.tag))?))
            .collect();
    }
    let send = |mut ep: Endpoint, tag| {
        (0..5).try_for_each(|nth| ep.ssend(Rank(0), tag, &vec![0u8; nth * 20_000]))
    };
    let other = ep.share()?;
    let other = thread::spawn(move || send(other, Tag(1)));
    send(ep, Tag(0))?;
    other.join().unwrap()?;
    Ok(Vec::new())
}

#[test]
fn a_seed_replays_a_run_and_another_seed_gives_another() {
    let run = |seed| {
        let (settings, limit) = (Settings::default(), 50 * SECOND);
        Cluster { seed, ranks: 4, nodes: 2, settings, limit }.run(race).unwrap()
    };
    for seed in 0..6 {
        assert_eq!(run(seed), run(seed), "seed {seed}");
    }
    assert_ne!(run(0).outcomes, run(1).outcomes);
}

#[test]
fn ranks_that_wait_for_each_other_are_reported_as_hanging() {
    let settings = Settings::default();
    let cluster = Cluster { seed: 0, ranks: 2, nodes: 2, settings, limit: 5 * SECOND };
    let run = cluster.run(|mut ep| Ok(ep.recv_vec::<u8>(Rank(1 - ep.rank().0), Tag(0))?));
    assert!(run.unwrap_err().to_string().contains("threads of ranks [0, 1] still run after 5s"));
}

#[test]
fn a_wait_times_out_on_time_and_leaves_its_receive_posted() {
    for cluster in clusters(2, Settings::default()) {
        let run = cluster.run(|mut ep| {
            if ep.rank() == Rank(1) {
                thread::poll([], 11 * SECOND);
                return Ok(ep.send(Rank(0), Tag(0), b"late")?);
            }
            let (mut receive, start) = (ep.start_recv_vec::<u8>(Rank(1), Tag(0)), thread::now());
            assert_eq!(ep.wait_timeout(&mut receive, 10 * SECOND)?, None);
            let waited = thread::now() - start;
            assert!(waited >= 10 * SECOND && waited < 10 * SECOND + SECOND / 50, "{waited:?}");
            assert_eq!(ep.wait(&mut receive)?.len, 4);
            Ok(())
        });
        run.unwrap();
    }
}

#[test]
fn a_parked_thread_wakes_as_soon_as_its_message_comes() {
    for cluster in clusters(2, Settings::default()) {
        let run = cluster.run(|mut ep| {
            if ep.rank() == Rank(1) {
                thread::poll([], SECOND / 4);
                return Ok((0..3).try_for_each(|tag| ep.send(Rank(0), Tag(tag), b""))?);
            }
            let receive = |tag| {
                let mut ep = ep.share().unwrap();
                thread::spawn(move || ep.recv_vec::<u8>(Rank(1), Tag(tag)))
            };
            let threads: Vec<_> = (0..3).map(receive).collect();
            Ok(threads.into_iter().try_for_each(|thread| thread.join().unwrap().map(drop))?)
        });
        let elapsed = run.unwrap().elapsed;
        assert!(elapsed < SECOND / 3, "seed {}: {elapsed:?}", cluster.seed);
    }
}

#[test]
fn a_wait_that_outlasts_every_other_rank_is_a_deadlock() {
    for cluster in clusters(3, Settings::default()) {
        let run = cluster.run(|mut ep| {
            Ok((ep.rank() == Rank(0)).then(|| ep.recv_vec::<u8>(Source::Any, Tag(0))))
        });
        let outcome = run.unwrap().outcomes.remove(0);
        assert!(matches!(outcome, Some(Err(Error::Deadlock(_)))), "{outcome:?}");
    }
}

#[test]
fn a_subscription_whose_peer_has_closed_gets_a_message_that_is_put_back_in_its_turn() {
    for cluster in clusters(2, Settings::default()) {
        let run = cluster.run(|mut ep| {
            if ep.rank() == Rank(1) {
                (0..3).try_for_each(|tag| ep.send(Rank(0), Tag(tag), b""))?;
                return Ok(Vec::new());
            }
            let second = ep.start_recv_vec::<u8>(Rank(1), Tag(1));
            assert!(matches!(ep.probe(Rank(1), Tag(9)), Err(Error::PeerClosed { .. })));
            let (log, tags) = channel();
            ep.subscribe(Rank(1), Tags::ANY, move |_, next: crate::Result<View<u8>>| {
                log.send(next.ok().map(|view| view.status().tag.0)).unwrap();
            })?;
            drop(second);
            while ep.progress()? {}
            Ok(tags.try_iter().collect())
        });
        assert_eq!(run.unwrap().outcomes[0], [Some(0), Some(1), Some(2), None]);
    }
}

/// The budget that [`flood_then_receive`] overfills.
fn small_budget() -> Settings {
    Settings::default().unexpected_budget(64 << 10)
}

/// Each of two ranks sends more than the other's budget holds before it receives anything.
fn flood_then_receive(ep: &mut Endpoint) -> Result<()> {
    let peer = Rank(1 - ep.rank().0);
    (0..40u64).try_for_each(|nth| ep.send(peer, Tag(0), &[nth; 250]))?;
    for nth in 0..40u64 {
        assert_eq!(ep.recv_vec::<u64>(peer, Tag(0))?.0, [nth; 250]);
    }
    Ok(())
}

#[test]
fn the_budget_gives_way_to_a_cycle() {
    for cluster in clusters(2, small_budget()) {
        let elapsed = cluster.run(|mut ep| flood_then_receive(&mut ep)).unwrap().elapsed;
        assert!(elapsed < 5 * SECOND, "seed {}: {elapsed:?}", cluster.seed);
    }
}

#[test]
fn the_budget_gives_way_to_a_cycle_while_a_thread_sends_its_own_rank_a_message_each_second() {
    for cluster in clusters(2, small_budget()) {
        let run = cluster.run(|mut ep| {
            let (mut other, is_over) = (ep.share()?, Arc::new(AtomicBool::new(false)));
            let must_stop = is_over.clone();
            let heartbeat = thread::spawn(move || {
                while !must_stop.load(Relaxed) {
                    other.send(other.rank(), Tag(9), &0u8)?;
                    other.recv(other.rank(), Tag(9), &mut 0u8)?;
                    thread::poll([], SECOND);
                }
                Ok(())
            });
            flood_then_receive(&mut ep)?;
            is_over.store(true, Relaxed);
            heartbeat.join().unwrap()
        });
        run.unwrap_or_else(|error| panic!("seed {}: {error}", cluster.seed));
    }
}
