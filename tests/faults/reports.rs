//! What a rank says on stderr: the stall report, the counts at close, and otherwise nothing.

use nearwire::Activity;

use crate::prelude::*;

#[apply(on_each_transport)]
fn a_stalled_wait_says_once_what_it_wants_and_what_it_holds_and_goes_on(job: Job) {
    let job = job.set("NEARWIRE_STALL_REPORT", "300ms").set("NEARWIRE_UNEXPECTED_BUDGET", "100K");
    let ended = job.run(2, &[], |mut ep| {
        if ep.rank() == Rank(0) {
            cue::poll_until(&mut ep, "the wrong tag is sent")?;
            return expect(&mut ep, Rank(1), Tag(7), 0, 8);
        }
        post(&mut ep, Rank(0), Tag(8), payload(0, 60_000));
        std::thread::scope(|threads| {
            threads.spawn(|| {
                cue::give("the wrong tag is sent");
                std::thread::sleep(Duration::from_secs(2));
                cue::give("that is long enough");
            });
            cue::poll_until(&mut ep, "that is long enough")
        })?;
        ep.send(Rank(0), Tag(7), &payload(0, 8))
    });
    let reports: Vec<_> =
        ended.stderr.split("nearwire: ").filter(|it| it.starts_with("rank 0")).collect();
    let [report] = reports[..] else { panic!("{}", ended.stderr) };
    for words in [
        "rank 0 has waited 300ms in a receive with no progress",
        "receive from rank 1, tag 7: no message yet",
        "from rank 1, tag 8: 60000 bytes",
        "full for rank 1",
    ] {
        assert!(report.contains(words), "{report}");
    }
}

#[apply(on_each_transport)]
fn a_snapshot_shows_the_same_and_a_healthy_job_prints_nothing(job: Job) {
    let local = job.is_local();
    let ended = job.set("NEARWIRE_STALL_REPORT", "0").all(2, |ep| {
        let peer = Rank(1 - ep.rank().0);
        let _receive = ep.start_recv_vec::<u8>(Source::Any, Tag(7));
        let _send = ep.start_send(peer, Tag(8), payload(0, LARGE));
        ep.probe(peer, Tag(8))?;
        let snapshot = ep.snapshot()?;
        let pending = snapshot.pending.iter().map(|it| (it.activity, it.peer, it.tags));
        let receiving = (Activity::AwaitingMessage, None, Tag(7).into());
        assert!(pending.eq([receiving, (Activity::AwaitingReceive, Some(peer), Tag(8).into())]));
        let first = snapshot.unexpected[0];
        assert_eq!((first.source, first.tag, first.len), (peer, Tag(8), LARGE));
        assert_eq!([snapshot.shm.sent, snapshot.fabric.sent], [local.into(), u64::from(!local)]);
        ep.barrier(&ep.world())?;
        expect(ep, peer, Tag(8), 0, LARGE)
    });
    assert_eq!(ended.stderr, "");
}

#[test]
fn with_stats_each_rank_counts_its_messages_on_each_transport() {
    let ended = Job::new(Layout::Mixed).set("NEARWIRE_STATS", "ON").run(3, &[], |mut ep| {
        let lengths = |rank: Rank| LENGTHS[LENGTHS.len() - 3 * rank.index()..].iter().copied();
        let me = ep.rank();
        if me != Rank(0) {
            return lengths(me).try_for_each(|len| expect(&mut ep, Rank(0), DATA, 0, len));
        }
        for to in others(&ep) {
            lengths(to).try_for_each(|len| ep.send(to, DATA, &payload(0, len)))?;
        }
        Ok(())
    });
    let mut lines: Vec<_> = ended.stderr.lines().collect();
    lines.sort_unstable();
    let counts = ["0 sent shm=3 fabric=6", "1 sent shm=0 fabric=0", "2 sent shm=0 fabric=0"];
    assert_eq!(lines, counts.map(|counts| format!("nearwire: rank {counts}")));
}

#[test]
fn the_log_tells_of_start_up_back_pressure_and_failures_but_of_no_message() {
    let job =
        Job::new(Layout::Shm).set("NEARWIRE_LOG", "debug").set("NEARWIRE_UNEXPECTED_BUDGET", "10K");
    let ended = job.run(2, &[1], |mut ep| {
        if ep.rank() == Rank(1) {
            (0..1000).try_for_each(|_| ep.ssend(Rank(0), DATA, b""))?;
            post(&mut ep, Rank(0), OTHER, payload(0, 20_000));
            ep.ssend(Rank(0), SIGNAL, b"")?;
            crate::victim::die();
        }
        (0..1000).try_for_each(|_| expect(&mut ep, Rank(1), DATA, 0, 0))?;
        hear(&mut ep, Rank(1))?;
        assert_fails!(ep.probe(Rank(1), DATA), Error::PeerFailed(_));
        Ok(())
    });
    for words in
        ["joined the job", "chose the transports", "the budget is full", "ERROR", "left the job"]
    {
        assert!(ended.stderr.contains(words), "{}", ended.stderr);
    }
    assert!(ended.stderr.lines().count() < 20, "{}", ended.stderr);
}

#[test]
fn a_rank_that_exits_with_packets_in_a_provider_says_whom_it_waits_for() {
    let provider = std::env::var("FI_PROVIDER").unwrap_or("tcp".into());
    let job = Job::new(Layout::Fabric).set("NEARWIRE_PROVIDER", provider);
    let ended = job.set("NEARWIRE_STALL_REPORT", "100ms").run(2, &[1], |mut ep| {
        if ep.rank() == Rank(1) {
            ep.send(Rank(0), DATA, &payload(0, 8))?;
            cue::give("about to exit");
            std::process::exit(1);
        }
        cue::take("about to exit");
        std::thread::sleep(Duration::from_secs(2));
        expect(&mut ep, Rank(1), DATA, 0, 8)
    });
    let report = "rank 1 has waited 100ms to end, for rank 0 to poll";
    assert_eq!(ended.stderr.matches(report).count(), 1, "{}", ended.stderr);
}
