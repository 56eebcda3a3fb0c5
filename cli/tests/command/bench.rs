//! `nearwire bench`: which rows it gives and between whom, never how fast.

use serde_json::{Value, json};

use crate::process::{NEARWIRE, Running, fails, nearwire, output};

/// The names of a table's rows that have a figure and a floor.
fn rows_of(table: &str) -> String {
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let rows: Vec<_> = rows.filter(|words| words.get(4) == Some(&"ns")).collect();
    assert!(rows.iter().all(|words| words[1].parse::<f64>().is_ok()), "{table}");
    rows.iter().map(|words| words[0]).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_table_has_every_standard_row_with_its_floor() {
    assert_eq!(
        rows_of(&output(&mut nearwire("bench --rounds 1"))),
        "latency_8 latency_256 latency_4096 latency_65536 latency_1048576 rate_8 stream_65536 \
         stream_1048576 posted_4096 early_4096"
    );
}

#[test]
fn the_table_of_patterns_has_every_row_and_the_help_describes_each() {
    let rows = rows_of(&output(&mut nearwire("bench --patterns --rounds 1")));
    assert_eq!(
        rows,
        "posted_ping_8 any_ping_8 sync_ping_8 probe_ping_200 reply_1000 exchange_8 exchange_1000 \
         exchange_20000 exchange_400000 halo_512 halo_32768 persistent_512 column_8000 \
         face_262144 oneway_8 \
         oneway_600 mixed_16384 wildcard_1000 idle_test_1 idle_probe_0 self_64 barrier_0 \
         allreduce_8 allreduce_8000 allreduce_2000000 bcast_100000 allgather_4000 alltoall_250000"
    );
    let help = output(&mut nearwire("bench --help"));
    for row in rows.split(' ') {
        assert!(help.contains(&format!("\n  {}_N ", row.rsplit_once('_').unwrap().0)), "{row}");
    }
}

#[test]
fn patterns_are_scaled_to_whole_words_and_run_on_shared_handles_over_the_fabric() {
    let words = "bench --patterns --rounds 1 --scale 0.7 --shared --transport fabric";
    let table = output(&mut nearwire(words));
    assert!(table.lines().next().unwrap().ends_with("plain TCP, on shared handles"), "{table}");
    assert_eq!(
        rows_of(&table),
        "posted_ping_8 any_ping_8 sync_ping_8 probe_ping_144 reply_704 exchange_8 exchange_704 \
         exchange_14000 exchange_280000 halo_360 halo_22944 persistent_360 column_5600 \
         face_183504 oneway_8 \
         oneway_424 mixed_11472 wildcard_704 idle_test_1 idle_probe_0 self_48 barrier_0 \
         allreduce_8 allreduce_5600 allreduce_1400000 bcast_70000 allgather_2800 alltoall_175000"
    );
}

#[test]
fn irregular_rows_are_whole_words_and_run_at_any_scale_on_either_transport() {
    assert_eq!(
        rows_of(&output(&mut nearwire("bench --irregular --rounds 1"))),
        "jitter_600 jitter_50000 farm_3000 waitany_400 testsome_400 sweep_2400 cold_240 cold_12000 \
         overlap_150000 indexed_30000 buffered_320 bulk_6000000 alltoallv_2000 alltoallv_900000 \
         allgatherv_704 iallreduce_24 neighbor_1600 maxloc_16 inplace_480000 reduce_56000 split_0"
    );
    let rows = rows_of(&output(&mut nearwire(
        "bench --irregular --rounds 1 --scale 0.1 --transport fabric",
    )));
    assert!(
        rows.starts_with("jitter_64 jitter_5000 ") && rows.ends_with(" reduce_5600 split_0"),
        "{rows}"
    );
}

#[test]
fn patterns_of_any_size_can_be_chosen_and_leave_other_ranks_out() {
    let rows = "halo_700,latency_1,any_ping_0,reply_3,exchange_9,column_13,face_513,mixed_8,\
                wildcard_1,idle_test_3,self_1,allreduce_13,bcast_1,allgather_7,loan_9,jitter_9,\
                cold_13,indexed_9,inplace_13,waitany_9,iallreduce_9";
    for flag in [None, Some("--patterns")] {
        let mut job = nearwire("run -n 3 --");
        job.args([NEARWIRE, "bench", "--json", "--rounds", "1", "--only", rows]).args(flag);
        let json: Value = serde_json::from_str(&output(&mut job)).unwrap();
        let timed = json["rows"].as_array().unwrap();
        assert!(timed.iter().all(|row| row["median"].as_f64() > Some(0.0)), "{json}");
        let names: Vec<_> = timed.iter().map(|row| row["row"].as_str().unwrap()).collect();
        assert_eq!(names.join(","), rows);
        assert_eq!((&timed[2]["kind"], &json["shared"]), (&json!("any_ping"), &json!(false)));
    }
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
    fails(&mut nearwire("bench --only mixed_7"), 2, "mixed_N needs N from 8 to");
    fails(&mut nearwire("bench --scale 2"), 2, "--patterns");
    fails(&mut nearwire("bench --patterns --scale nan"), 2, "a number above 0");
    fails(&mut nearwire("bench --patterns --scale 1e30"), 1, "is out of range");
    fails(&mut nearwire("bench --peer 2"), 1, "the job has 2 ranks");
    fails(nearwire("run -n 1 --").args([NEARWIRE, "bench"]), 1, "the job has one rank");
}

#[test]
fn bare_libfabric_is_timed_beside_nearwire() {
    let bench = "bench --bare --rounds 1 --only latency_8,stream_100000";
    let result: serde_json::Value = serde_json::from_str(&output(
        nearwire(bench).env("NEARWIRE_PROVIDER", "tcp").arg("--json"),
    ))
    .unwrap();
    let figures =
        |nth: usize| ["median", "bare", "cost"].map(|it| result["rows"][nth][it].as_f64().unwrap());
    let ([time, bare_time, time_cost], [speed, bare_speed, speed_cost]) = (figures(0), figures(1));
    assert!((time / bare_time - 1.0 - time_cost).abs() < 1e-6, "{result}");
    assert!((bare_speed / speed - 1.0 - speed_cost).abs() < 1e-6, "{result}");
    fails(nearwire(bench).env("NEARWIRE_PROVIDER", "none"), 1, "name one in NEARWIRE_PROVIDER");
    fails(&mut nearwire("bench --bare --only halo_512"), 1, "--bare times only");
}
