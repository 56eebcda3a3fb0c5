//! `nearwire info`.

use serde_json::Value;

use crate::process::{fails, nearwire, output};

#[test]
fn info_shows_providers_and_settings_but_not_the_job_key() {
    let variables = [("NEARWIRE_LOAN_POOL", "1024M"), ("NEARWIRE_JOB_KEY", "sesame")];
    let [text, json] = ["info", "info --json"].map(|words| output(nearwire(words).envs(variables)));
    assert!(!text.contains("sesame") && !json.contains("sesame"));
    let squeezed = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for words in ["shm available", "lo sockets 127.0.0.1", "NEARWIRE_LOAN_POOL 1GiB environment"] {
        assert!(squeezed.contains(words), "no {words} in {text}");
    }

    let json: Value = serde_json::from_str(&json).unwrap();
    let find = |list: &str, key: &str, value: &str| {
        json[list].as_array().unwrap().iter().find(|item| item[key] == value).unwrap()
    };
    assert_eq!(find("settings", "name", "NEARWIRE_LOAN_POOL")["source"], "environment");
    assert_eq!(find("providers", "address", "127.0.0.1")["device"], "lo");
}

#[test]
fn info_says_why_libfabric_is_unavailable_and_what_to_install() {
    let text = output(nearwire("info").env("FI_PROVIDER", "absent"));
    let line = text.lines().find(|line| line.contains("by plain TCP only")).expect(&text);
    assert!(line.contains("FI_PROVIDER") && line.contains("install"), "{line}");
}

#[test]
fn a_misspelt_setting_is_named_with_the_right_ones() {
    let ended = fails(nearwire("info").env("NEARWIRE_STAT", "1"), 1, "NEARWIRE_STAT is not");
    assert!(ended.stderr.contains("NEARWIRE_STATS"));
}
