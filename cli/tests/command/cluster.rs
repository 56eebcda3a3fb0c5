//! Jobs on several hosts, with networks that lose packets, lead nowhere or go away.

use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::FromRawFd;
use std::process::Command;
use std::time::{Duration, Instant};

use nearwire::{Endpoint, Error, Group, Rank, Source, Tag};

use crate::examples::{assert_heat_is_right, example};
use crate::hosts::{Cluster, address};
use crate::process::*;

fn impatient(mut job: Command) -> Command {
    job.env("NEARWIRE_CONNECT_TIMEOUT", "300ms").env("NEARWIRE_CONNECT_RETRIES", "2");
    job
}

fn three_hosts_work(cluster: &Cluster) {
    checks(&mut cluster.launcher(2), 6, 3, 12);
    assert_heat_is_right(cluster.launcher(2).arg(example("heat")), 60, 30);
    // Each host's two ranks have had the longest message from four others.
    assert!(cluster.hosts.iter().all(|host| host.received() > 8 * (4 << 20)));
}

#[test]
#[ignore = "needs root"]
fn three_hosts_of_two_ranks_pass() {
    three_hosts_work(&Cluster::new(3));
}

#[test]
#[ignore = "needs root"]
fn three_hosts_of_two_ranks_pass_while_packets_are_lost() {
    let cluster = Cluster::new(3);
    for host in &cluster.hosts {
        host.run(
            "nft add table inet loss
             nft add chain inet loss in '{ type filter hook input priority 0; }'
             nft add rule inet loss in numgen random mod 100 '<' 3 counter drop",
        );
    }
    three_hosts_work(&cluster);
    assert!(cluster.hosts.iter().all(|host| !host.run("nft list ruleset").contains("packets 0 ")));
}

#[test]
#[ignore = "needs root"]
fn bench_times_a_network_that_has_no_floor() {
    let cluster = Cluster::new(2);
    let bench = [NEARWIRE, "bench", "--json", "--only", "stream_65536"];
    let json: serde_json::Value = output(cluster.launcher(1).args(bench)).parse().unwrap();
    assert!(json["transport"] == "fabric" && json["rows"][0]["floor_ns"].is_null(), "{json}");
    assert!(cluster.hosts[1].received() > 7 * 4 * 16 * 65536);
}

#[test]
#[ignore = "needs root"]
fn a_host_that_is_unreachable_from_the_start_is_named_with_both_addresses() {
    let elsewhere = "198.51.100.7";
    for far_address in [&address(1), elsewhere] {
        let cluster = Cluster::new(2);
        if far_address == elsewhere {
            let readdress =
                format!("ip address flush cable; ip address add {elsewhere}/24 dev cable");
            cluster.hosts[1].run(&readdress);
        } else {
            cluster.cut_off(1);
        }
        let mut job = impatient(cluster.launcher(1));
        let ended = fails(job.args([NEARWIRE, "check"]), 1, "reach");
        let parts = ["rank 1 on host1", &address(0), far_address, "provider"];
        let names_all = |line: &str| parts.iter().all(|part| line.contains(part));
        assert!(ended.stderr.lines().any(names_all), "{ended:#?}");
    }
}

/// Rank 0 completes a send that the network drops, and ends at once with input unread.
fn send_into_an_outage(ending: &str) {
    let (mut ep, moment) = (Endpoint::from_env().unwrap(), Duration::from_millis(400));
    ep.barrier(&ep.world()).unwrap();
    if ep.rank() == Rank(0) {
        std::thread::sleep(2 * moment);
        ep.send(Rank(1), Tag(0), &7u8).unwrap();
        assert!(ending == "exit", "this rank panics, and drops its endpoint");
        std::process::exit(1);
    }
    std::thread::sleep(moment / 2);
    ep.send(Rank(0), Tag(0), b"unread").unwrap();
    let outage =
        "add table ip out; add chain ip out in { type filter hook input priority 0; policy drop; }";
    output(&mut program("nft", outage));
    std::thread::sleep(3 * moment);
    output(&mut program("nft", "delete table ip out"));
    assert_eq!(ep.recv_vec::<u8>(Rank(0), Tag(0)).unwrap().0, [7]);
}

#[test]
#[ignore = "needs root"]
fn a_dropped_segment_is_sent_again_though_its_sender_exits_or_panics() {
    if is_rank() {
        return send_into_an_outage(&std::env::var("ENDING").unwrap());
    }
    let cluster = Cluster::new(2);
    for ending in ["exit", "panic"] {
        let mut job = cluster.launcher(1);
        let ended = Running::start(job.env("ENDING", ending).args(this_test())).finish();
        assert_eq!(ended.stdout.matches("1 passed").count(), 1, "{ending}: {ended:#?}");
    }
}

/// Rank 2 loses its cable while it swaps a long message with rank 0, as rank 1 does a shorter one.
fn swap_until_cut_off() {
    const LONG: usize = 512 << 20;
    let mut ep = Endpoint::from_env().unwrap();
    let (me, lost) = (ep.rank(), Rank(2));
    let (long_out, mut long_in) = (vec![0u8; LONG], vec![0u8; LONG]);
    let (out, mut arrived) = (vec![7u8; 24 << 20], vec![0u8; 24 << 20]);
    let far = [Some(lost), None, Some(Rank(0))][me.index()];
    let near = [Some(Rank(1)), Some(Rank(0)), None][me.index()];
    let outcome = ep.scope(|s| {
        for (peer, out, inbox) in [(far, &long_out, &mut long_in), (near, &out, &mut arrived)] {
            if let Some(peer) = peer {
                s.recv(peer, Tag(0), inbox)?;
                s.send(peer, Tag(0), out)?;
            }
        }
        Ok(())
    });

    match (far, outcome) {
        (None, Ok(())) => {}
        (Some(far), Err(Error::PeerFailed(failure))) => {
            assert_eq!((failure.rank, &*failure.host), (far, &*format!("host{far}")));
            assert!([0, 2].iter().all(|&n| failure.cause.contains(&address(n))), "{failure}");
        }
        (_, outcome) => panic!("rank {me}'s scope gave {outcome:?}"),
    }
    // The borrows are over, so nothing may touch these again.
    drop((long_out, long_in));
    if let Some(near) = near {
        assert!(arrived == out);
        arrived.fill(0);
        ep.send_recv(near, Tag(1), &out[..1 << 20], near, Tag(1), &mut arrived).unwrap();
        assert!(arrived[..1 << 20] == out[..1 << 20]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_host_cut_off_during_a_large_transfer_fails_the_scope_and_spares_the_rest() {
    if is_rank() {
        return swap_until_cut_off();
    }
    for provider in ["", "tcp;ofi_rxm"] {
        let cluster = Cluster::new(3);
        // Slow enough that ranks 0 and 1 are still busy when they give rank 2 up.
        for host in &cluster.hosts {
            host.run("tc qdisc add dev cable root tbf rate 40mbit burst 128k latency 50ms");
        }
        let mut job = cluster.launcher(1);
        job.env("NEARWIRE_HOST_TIMEOUT", "3s").env("NEARWIRE_PROVIDER", provider);
        let running = Running::start(job.args(this_test()));
        eventually("the transfer", || (cluster.hosts[2].received() > 1 << 20).then_some(()));
        cluster.cut_off(2);
        let cut = Instant::now();
        let ended = running.finish();
        assert_eq!(
            (ended.code, ended.stdout.matches("1 passed").count()),
            (Some(0), 3),
            "{ended:#?}"
        );
        assert!(cut.elapsed() < Duration::from_secs(25), "the default timeout was used");
    }
}

/// Resets each connection that this process has with `host`, as a firewall might.
fn reset_connections_to(host: usize) {
    for descriptor in 3..256 {
        // SAFETY: it is never closed, and a descriptor that is no connection only gives an error.
        let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(descriptor) });
        if socket.peer_addr().is_ok_and(|peer| peer.ip().to_string() == address(host)) {
            let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
            // SAFETY: the address outlives the call.
            let outcome =
                unsafe { libc::connect(descriptor, &nowhere, size_of_val(&nowhere) as _) };
            assert_eq!(outcome, 0);
        }
    }
}

/// The link between two ranks is reset. The loop goes on without the higher one, and tells it so.
fn reduce_through_a_reset([lower, higher]: [u32; 2]) {
    let mut ep = Endpoint::from_env().unwrap();
    let (mut group, me) = (ep.world(), ep.rank().0);
    let solve = |ep: &mut Endpoint, group: &Group| {
        ep.alltoall(group, &[0u8; 12 << 10], &mut [0; 12 << 10])?;
        if group.size() == 4 && me == lower {
            reset_connections_to(higher as usize);
        }
        (0..10).try_for_each(|_| ep.alltoall(group, &[0u8; 12 << 10], &mut [0; 12 << 10]))
    };
    while let Err(error) = solve(&mut ep, &group) {
        assert!(matches!(error, Error::PeerFailed(_)) && group.size() == 4, "{error}");
        match ep.shrink(&group) {
            Err(error) if me == higher => {
                assert!(error.to_string().contains("the others go on without it"), "{error}");
                // The others must not need this rank to leave.
                while let Err(Error::PeerFailed(_)) = ep.probe(Source::Any, Tag(0)) {}
                return;
            }
            survivors => group = survivors.unwrap(),
        }
    }
    assert!(group.members().iter().map(|rank| rank.0).eq((0..4).filter(|&rank| rank != higher)));
}

#[test]
#[ignore = "needs root"]
fn after_a_reset_between_two_live_ranks_a_shrink_leaves_one_out() {
    const PAIRS: [[u32; 2]; 3] = [[0, 1], [0, 3], [1, 2]];
    if is_rank() {
        return reduce_through_a_reset(
            PAIRS[std::env::var("PAIR").unwrap().parse::<usize>().unwrap()],
        );
    }
    let cluster = Cluster::new(4);
    for (nth, provider) in ["", "tcp;ofi_rxm", ""].into_iter().enumerate() {
        let mut job = cluster.launcher(1);
        job.env("PAIR", nth.to_string()).env("NEARWIRE_PROVIDER", provider);
        let ended = Running::start(job.args(this_test())).finish();
        assert_eq!(
            (ended.code, ended.stdout.matches("1 passed").count()),
            (Some(0), 4),
            "{ended:#?}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn ranks_in_separate_pid_namespaces_with_different_host_names_share_memory() {
    let mut job = nearwire("run -n 3 -- unshare --pid --uts --ipc --fork --mount-proc sh -c");
    checks(job.args([r#"hostname "box$PMI_RANK" && exec "$@""#, "sh"]), 3, 3, 0);
}

#[test]
#[ignore = "needs root"]
fn hosts_with_equal_names_use_the_fabric() {
    let cluster = Cluster::new(2);
    cluster.hosts[1].run("hostname host0");
    checks(&mut cluster.launcher(2), 4, 2, 4);
}

/// Gives each host a first interface that leads nowhere, with the address that `dead_end` says.
fn with_container_bridges(dead_end: impl Fn(usize) -> String) -> Cluster {
    let cluster = Cluster::new(2);
    for (n, host) in cluster.hosts.iter().enumerate() {
        host.run(&format!(
            "ip link add name docker0 index 900 up type bridge; ip address add {}/16 dev docker0
             ip link add name inner up master docker0 type veth peer name guest; ip link set guest up
             until ip link show docker0 | grep -q 'state UP'; do sleep 0.05; done",
            dead_end(n)
        ));
    }
    cluster
}

#[test]
#[ignore = "needs root"]
fn a_container_bridge_that_leads_nowhere_is_passed_over() {
    checks(&mut with_container_bridges(|_| "172.17.0.1".into()).launcher(1), 2, 0, 1);
    checks(&mut with_container_bridges(|n| format!("172.17.{n}.1")).launcher(1), 2, 0, 1);
}

#[test]
#[ignore = "needs root"]
fn with_no_working_interface_the_error_names_the_addresses_and_the_setting() {
    let cluster = with_container_bridges(|n| format!("172.17.{n}.1"));
    checks(cluster.launcher(1).env("NEARWIRE_INTERFACE", "192.0.2.0/24"), 2, 0, 1);
    cluster.cut_off(1);
    let mut job = impatient(cluster.launcher(1));
    let ended = fails(job.args([NEARWIRE, "check"]), 1, "NEARWIRE_INTERFACE");
    for tried in ["172.17.0.1", "172.17.1.1", &address(0), &address(1)] {
        assert!(ended.stderr.contains(tried), "{ended:#?}");
    }
}
