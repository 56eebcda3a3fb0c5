//! `nearwire bench`: which rows it gives and between whom, never how fast.

use serde_json::{Value, json};

use crate::process::{NEARWIRE, Running, fails, nearwire, output};

#[test]
fn the_table_has_every_standard_row_with_its_floor() {
    let table = output(&mut nearwire("bench --rounds 1"));
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let rows: Vec<_> = rows.filter(|words| words.get(4) == Some(&"ns")).collect();
    assert!(rows.iter().all(|words| words[1].parse::<f64>().is_ok()), "{table}");
    assert_eq!(
        rows.iter().map(|words| words[0]).collect::<Vec<_>>().join(" "),
        "latency_8 latency_256 latency_4096 latency_65536 latency_1048576 rate_8 stream_65536 \
         stream_1048576 posted_4096 early_4096"
    );
}

#[test]
fn tsv_gives_rounds_in_four_columns_and_the_chosen_transport_carries_them() {
    let mut bench = nearwire("bench --tsv --only latency_3 --rounds 30 --transport fabric");
    let ended = Running::start(bench.env("NEARWIRE_STATS", "1")).finish();
    assert!(ended.code == Some(0) && ended.stderr.contains("rank 0 sent shm=0 "), "{ended:?}");
    assert!((1..=30).contains(&ended.stdout.lines().count()), "{ended:?}");
    let positive = |text: &str| text.parse::<f64>().unwrap() > 0.0;
    for line in ended.stdout.lines() {
        let columns: Vec<_> = line.split('\t').collect();
        assert!(matches!(columns[..], ["latency_3", a, "ns", b] if positive(a) && positive(b)));
    }
}

#[test]
fn under_a_launcher_it_measures_the_ranks_it_was_given() {
    for (choice, peer, transport) in [("", 2, "fabric"), ("--peer 1", 1, "shm")] {
        let words = format!("bench --json --rounds 2 --only rate_0,stream_70001 {choice}");
        let mut job = nearwire("run -n 3 --nodes 2 --");
        let stdout = output(job.arg(NEARWIRE).args(words.split_whitespace()));
        let json: Value = serde_json::from_str(&stdout).unwrap();
        assert_eq!((&json["ranks"], &json["transport"]), (&json!([0, peer]), &json!(transport)));
        assert_eq!(json["rows"][1]["row"], "stream_70001");
        assert_eq!(json["rows"][1]["rounds"].as_array().unwrap().len(), 2);
    }
}

#[test]
fn impossible_requests_are_refused_with_the_reason() {
    fails(&mut nearwire("bench --only posted_0"), 2, "needs N from 1 to");
    fails(&mut nearwire("bench --only speed"), 2, "a row is latency_N");
    fails(&mut nearwire("bench --peer 2"), 1, "the job has 2 ranks");
    fails(nearwire("run -n 1 --").args([NEARWIRE, "bench"]), 1, "the job has one rank");
}
