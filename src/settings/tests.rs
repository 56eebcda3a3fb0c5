use proptest::prelude::*;

use super::*;

fn with(name: &str, text: &str) -> Result<Settings> {
    Settings::from_variables([(name.into(), text.into())])
}

fn refused(name: &str, text: &str) -> String {
    match with(name, text) {
        Err(Error::Setting(message)) => message.to_string(),
        other => panic!("{name}={text} gave {other:?}"),
    }
}

#[test]
fn spellings_of_one_value_agree() {
    for (on, off) in [("1", "0"), ("true", "False"), ("ON", "off"), ("yes", "NO")] {
        assert!(with("NEARWIRE_STATS", on).unwrap().stats);
        assert!(!with("NEARWIRE_STATS", off).unwrap().stats);
    }
    for text in ["64M", "64MiB", "64 mb", "65536K", "67108864"] {
        assert_eq!(with("NEARWIRE_LOAN_POOL", text).unwrap().loan_pool, 64 << 20);
    }
    for text in ["90", "90s", "1.5m", "90000ms", "0.025h"] {
        assert_eq!(with("NEARWIRE_HOST_TIMEOUT", text).unwrap().host_timeout.as_millis(), 90_000);
    }
    let kinds = with("NEARWIRE_TRANSPORTS", "Fabric, shm").unwrap().transports;
    assert_eq!(kinds, [TransportKind::Fabric, TransportKind::Shm]);
}

#[test]
fn a_misspelt_name_is_refused_with_the_valid_ones() {
    let message = refused("NEARWIRE_TRANSPORT", "shm");
    assert!(message.starts_with("NEARWIRE_TRANSPORT is not"), "{message}");
    assert!(message.contains("NEARWIRE_TRANSPORTS"), "{message}");
    with("NEARWIRED", "another program's").unwrap();
}

#[test]
fn a_bad_value_is_refused_with_the_valid_choices() {
    for (name, text, choices) in [
        ("NEARWIRE_TRANSPORTS", "tcp", "shm, fabric"),
        ("NEARWIRE_TRANSPORTS", "shm,shm", "shm, fabric"),
        ("NEARWIRE_STATS", "2", "true"),
        ("NEARWIRE_EAGER_LIMIT", "2G", "0 to 1GiB"),
        ("NEARWIRE_EAGER_LIMIT", "-1", "0 to 1GiB"),
        ("NEARWIRE_LOAN_POOL", "16777216T", "0 to 1TiB"),
        ("NEARWIRE_CONNECT_TIMEOUT", "0", "from 1ms"),
        ("NEARWIRE_STALL_REPORT", "nan", "from 0s"),
        ("NEARWIRE_SIZE", "0", "from 1 to"),
    ] {
        let message = refused(name, text);
        assert!([name, text, choices].iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn builder_values_have_the_same_limits() {
    Settings::default().unexpected_budget(0).eager_limit(0).validate().unwrap();
    let error = Settings::default().transports([]).validate().unwrap_err();
    assert!(error.to_string().starts_with("Settings::transports cannot be"), "{error}");
    assert!(Settings::default().host_timeout(Duration::MAX).validate().is_err());
}

#[test]
fn the_listing_tells_who_chose_each_value() {
    let list = with("NEARWIRE_NODE", "a").unwrap().stats(true).list();
    let row = |name| list.iter().find(|row| row.name == name).map(|row| (&*row.value, row.source));
    assert_eq!(row("NEARWIRE_NODE"), Some(("a", Origin::Environment)));
    assert_eq!(row("NEARWIRE_STATS"), Some(("on", Origin::Program)));
    assert_eq!(row("NEARWIRE_EAGER_LIMIT"), Some(("64KiB", Origin::Default)));
}

#[test]
fn an_empty_variable_counts_as_unset() {
    assert_eq!(with("NEARWIRE_TRANSPORTS", "").unwrap().list(), Settings::default().list());
}

#[test]
fn the_job_key_is_never_shown() {
    let settings = Settings::default().job_key("sesame\n");
    let refusals = (settings.validate().unwrap_err(), refused("NEARWIRE_JOB_KEY", "sesame\n"));
    assert!(!format!("{settings:?} {:?} {refusals:?}", settings.list()).contains("sesame"));
}

#[test]
fn the_manual_lists_exactly_these_settings() {
    let manual = include_str!("../../docs/settings.md");
    let listed: Vec<_> = manual.lines().filter(|line| line.starts_with("| `NEARWIRE_")).collect();
    let row = |Setting { name, value, choices, meaning, .. }| {
        format!("| `{name}` | {value} | {meaning} | {choices} |")
    };
    let rows: Vec<_> = Settings::default().list().into_iter().map(row).collect();
    assert!(listed == rows, "the table in docs/settings.md should be:\n{}", rows.join("\n"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_listed_value_reads_back(count in 0..1024_usize, shift in 0..30, millis in 0..1_u64 << 29) {
        let (bytes, time) = (count << shift, Duration::from_millis(millis));
        let list = Settings::default().loan_pool(bytes).stall_report(time).list();
        let set = list.into_iter().filter(|row| row.value != "unset");
        let back = Settings::from_variables(set.map(|row| (row.name.into(), row.value.into())))?;
        prop_assert_eq!((back.loan_pool, back.stall_report), (bytes, time));
    }

    #[test]
    fn any_text_is_refused_or_valid(text in "[0-9.eE -]{0,22}[a-zA-Zé]{0,3}") {
        for name in Settings::VARIABLES {
            prop_assert!(with(name, &text).ok().is_none_or(|settings| settings.validate().is_ok()));
        }
    }
}
