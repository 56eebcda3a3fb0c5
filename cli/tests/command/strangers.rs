//! Whoever is not of the job is turned away, and the job goes on.
//!
//! Each job runs in a new network namespace, so every socket there is the test's own.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use nearwire::bootstrap::{self, Bootstrap};
use nearwire::{Endpoint, Rank, Result, Settings, Source, Tag, Tags};
use nix::sched::{CloneFlags, setns};

use crate::hosts::Namespace;
use crate::process::{NEARWIRE, is_rank, nearwire, output, this_test};

/// Runs `test` in a process of its own, which has a deadline, and in a new network namespace.
fn isolated(test: impl FnOnce()) {
    if !is_rank() {
        return assert!(output(nearwire("run -n 1 --").args(this_test())).contains("1 passed"));
    }
    let namespace = Namespace::new();
    let network = File::open(format!("/proc/{}/ns/net", namespace.id())).unwrap();
    setns(network, CloneFlags::CLONE_NEWNET).unwrap();
    test();
}

/// Sees each value that a rank publishes, and may change it.
type Hook = Arc<dyn Fn(Rank, &str, &mut Vec<u8>) + Send + Sync>;

struct Hooked<B> {
    inner: B,
    on_put: Hook,
    on_barrier: Arc<dyn Fn() + Send + Sync>,
}

impl<B: Bootstrap> Bootstrap for Hooked<B> {
    fn rank(&self) -> Rank {
        self.inner.rank()
    }

    fn size(&self) -> u32 {
        self.inner.size()
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let mut value = value.to_vec();
        (self.on_put)(self.rank(), key, &mut value);
        self.inner.put(key, &value)
    }

    fn barrier(&mut self) -> Result<()> {
        (self.on_barrier)();
        self.inner.barrier()
    }

    fn get(&mut self, rank: Rank, key: &str) -> Result<Vec<u8>> {
        self.inner.get(rank, key)
    }
}

/// Starts a job of threads, with ranks 0 and 1 on one node and rank 2 on another.
fn start(
    provider: &str,
    on_put: impl Fn(Rank, &str, &mut Vec<u8>) + Send + Sync + 'static,
    on_barrier: impl Fn() + Send + Sync + 'static,
) -> Vec<Result<Endpoint>> {
    let (on_put, on_barrier) = (Arc::new(on_put), Arc::new(on_barrier));
    let join = |inner| {
        let hooked = Hooked { inner, on_put: on_put.clone(), on_barrier: on_barrier.clone() };
        let settings =
            Settings::default().provider(provider).node((hooked.rank().0 / 2).to_string());
        thread::spawn(|| Endpoint::with_bootstrap(settings, Box::new(hooked)))
    };
    let ranks: Vec<_> = bootstrap::threads(3).into_iter().map(join).collect();
    ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
}

/// Has every rank hear from every other, in short messages and long, and from nobody else.
fn assert_undisturbed(job: Vec<Result<Endpoint>>) {
    thread::scope(|scope| {
        for mut ep in job.into_iter().map(Result::unwrap) {
            scope.spawn(move || {
                for len in [1, 300_000] {
                    let all = ep.allgather(&ep.world(), &vec![ep.rank().0; len]).unwrap();
                    assert!(all == [vec![0; len], vec![1; len], vec![2; len]].concat());
                }
                assert_eq!(ep.try_probe(Source::Any, Tags::ANY).unwrap(), None);
                assert_eq!(ep.failures().unwrap(), []);
            });
        }
    });
}

/// What stray clients say: nothing, another protocol, zeros and noise.
fn chatter() -> [Vec<u8>; 4] {
    let mut noise = vec![0; 4096];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    [Vec::new(), b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".into(), vec![0; 4096], noise]
}

/// This namespace's listening sockets: the rows of a kernel table with `mark` in the fourth column.
fn listeners(table: &str, mark: &str) -> Vec<Vec<String>> {
    let bytes = fs::read(format!("/proc/thread-self/net/{table}")).unwrap();
    let text = String::from_utf8_lossy(&bytes);
    let rows =
        text.lines().map(str::split_whitespace).filter(|row| row.clone().nth(3) == Some(mark));
    rows.map(|row| row.map(String::from).collect()).collect()
}

#[test]
#[ignore = "needs root"]
fn stray_clients_of_the_nodes_socket_are_ignored() {
    isolated(|| {
        let callers = Arc::new(Mutex::new(Vec::new()));
        let held = callers.clone();
        let call = move || {
            for row in listeners("unix", "00010000") {
                let Some(name) = row.last().unwrap().strip_prefix('@') else { continue };
                let address = SocketAddr::from_abstract_name(name).unwrap();
                for words in chatter() {
                    let Ok(mut caller) = UnixStream::connect_addr(&address) else { continue };
                    let _ = caller.write_all(&words);
                    held.lock().unwrap().push(caller);
                }
            }
        };
        assert_undisturbed(start("none", |_, _, _| {}, call));
        assert!(callers.lock().unwrap().len() >= 8);
    });
}

#[test]
#[ignore = "needs root"]
fn stray_clients_of_the_ranks_ports_are_ignored() {
    isolated(|| {
        // A rank has a port of its own, and one for each of a provider's endpoints.
        for (provider, ports) in [("none", 3), ("net", 9)] {
            let job = start(provider, |_, _, _| {}, || {});
            let mut callers = Vec::new();
            for listening in listeners("tcp", "0A") {
                let port =
                    u16::from_str_radix(listening[1].split_once(':').unwrap().1, 16).unwrap();
                for words in chatter() {
                    callers.push(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap());
                    let _ = callers.last().unwrap().write_all(&words);
                }
            }
            assert_eq!(callers.len(), ports * chatter().len());
            assert_undisturbed(job);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn messages_of_another_job_that_has_our_address_are_refused() {
    isolated(|| {
        let published = Arc::new(Mutex::new(HashMap::new()));
        let record = published.clone();
        let remember = move |rank, key: &str, value: &mut Vec<u8>| {
            record.lock().unwrap().insert((rank, key.to_owned()), value.clone());
        };
        let mut ours = start("none", remember, || {});
        // As if its rank 2 had gone, and ours had been given the same ports.
        let card = published.lock().unwrap()[&(Rank(2), "card0".into())].clone();
        let misdirect = move |rank, key: &str, value: &mut Vec<u8>| {
            if (rank, key) == (Rank(2), "card0") {
                value.clone_from(&card);
            }
        };
        let mut theirs = start("none", misdirect, || {});

        let (sender, victim) = (theirs[0].as_mut().unwrap(), ours[2].as_mut().unwrap());
        let mut request = sender.start_ssend(Rank(2), Tag(0), vec![1u8]);
        let began = Instant::now();
        let outcome = loop {
            victim.progress().unwrap();
            assert_eq!(victim.try_probe(Source::Any, Tags::ANY).unwrap(), None);
            match sender.test(&mut request) {
                Ok(None) if began.elapsed() < Duration::from_secs(60) => {}
                outcome => break outcome,
            }
        };
        assert!(matches!(outcome, Err(nearwire::Error::PeerFailed(_))), "{outcome:?}");
        assert_undisturbed(ours);
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_of_another_version_is_named_at_the_start() {
    isolated(|| {
        let age = |rank, key: &str, proposal: &mut Vec<u8>| {
            if (rank, key) == (Rank(1), "job") {
                proposal[1] = 99;
            }
        };
        for rank in start("none", age, || {}) {
            let refusal = rank.unwrap_err().to_string();
            assert!(refusal.contains("rank 1: it speaks version 99"), "{refusal}");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_of_another_user_shares_no_memory() {
    let place = tempfile::tempdir().unwrap();
    fs::set_permissions(&place, fs::Permissions::from_mode(0o755)).unwrap();
    let copy = place.path().join("nearwire");
    output(crate::process::program("cp", "").arg(NEARWIRE).arg(&copy));
    let script = r#"exec setpriv --reuid=$((PMI_RANK / 2 * 65534)) "$0" check"#;
    let stdout = output(nearwire("run -n 3 --nodes 1 -- sh -c").arg(script).arg(copy));
    assert!(stdout.ends_with("ok: 3 ranks, 1 shm pairs, 2 fabric pairs\n"), "{stdout}");
}
