//! A job starts on the best provider that all ranks have, or every rank hears why not.

use super::{loopback, try_start};
use crate::Settings;

fn refusal(settings: &[Settings]) -> String {
    let refusals: Vec<_> =
        try_start(settings).into_iter().map(|rank| rank.err().unwrap()).collect();
    assert!(refusals.iter().all(|each| *each == refusals[0]));
    refusals[0].to_string()
}

#[test]
fn plain_tcp_is_the_default_with_no_adapter_and_a_named_provider_is_the_only_one() {
    let any = Settings::default().interface("127.0.0.0/8");
    for rank in try_start(&[any.clone(), loopback("none")]) {
        assert_eq!(rank.unwrap().provider, "none");
    }
    for rank in try_start(&[loopback("tcp"), loopback("tcp")]) {
        assert!(rank.unwrap().provider.starts_with("tcp"));
    }
    let refusal = refusal(&[any, loopback("sockets")]);
    assert!(refusal.contains("rank 1 has sockets, and those before it none"), "{refusal}");
}

#[test]
fn a_missing_provider_fails_every_rank_and_names_the_others() {
    let refusal = refusal(&[loopback("tcp"), loopback("myrinet")]);
    assert!(refusal.contains("rank 1: on host1, libfabric has no provider myrinet"), "{refusal}");
    assert!(refusal.contains("sockets"), "{refusal}");
}

#[test]
fn a_missing_interface_fails_every_rank_and_names_the_others() {
    let refusal = refusal(&[loopback("tcp").interface("ib7"), loopback("tcp")]);
    assert!(refusal.contains("NEARWIRE_INTERFACE=ib7"), "{refusal}");
    assert!(refusal.contains("lo (127.0.0.1)"), "{refusal}");
}

#[test]
fn udp_is_refused_by_name_and_never_listed() {
    for name in ["udp", "udp;ofi_rxd", "verbs;ofi_rxd"] {
        let refusal = refusal(&[loopback("tcp"), loopback(name)]);
        assert!(refusal.contains(&format!("the {name} provider is not supported")), "{refusal}");
    }
    assert!(crate::providers().unwrap().iter().all(|provider| !provider.name.contains("rxd")));
}
