//! A cluster on one machine: each host is a network namespace, with a cable to a bridge in another.
//!
//! Nothing touches the machine's own network, and the namespaces end with the test.

use std::fs;
use std::io::Read;
use std::process::{Child, Command, Stdio};

use crate::process::{nearwire, output, program};

/// Lives for as long as its one process has input to wait for.
pub struct Namespace(Child);

impl Namespace {
    pub fn new() -> Self {
        let mut holder = program("unshare", "--net --uts sh -c");
        holder.arg("ip link set lo up && echo && exec cat");
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        holder.stdout.take().unwrap().read_exact(&mut [0]).expect("namespaces need root");
        Self(holder)
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Runs a shell script inside, and returns its output.
    pub fn run(&self, script: &str) -> String {
        output(program("nsenter", &format!("--net --uts -t {} sh -ec", self.id())).arg(script))
    }

    /// How many bytes its cable has brought in.
    pub fn received(&self) -> u64 {
        let table = fs::read_to_string(format!("/proc/{}/net/dev", self.id())).unwrap();
        let counters = table.split_once("cable:").unwrap().1;
        counters.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

pub struct Cluster {
    switch: Namespace,
    /// The one at index `n` is named `hostn`, and has [`address(n)`](address).
    pub hosts: Vec<Namespace>,
}

pub fn address(host: usize) -> String {
    format!("192.0.2.{}", 10 + host)
}

impl Cluster {
    pub fn new(hosts: usize) -> Self {
        let switch = Namespace::new();
        switch.run("ip link add name switch up type bridge");
        let plug_in = |n| {
            let host = Namespace::new();
            let cable = format!("type veth peer name cable netns {}", host.id());
            switch.run(&format!("ip link add name port{n} up master switch {cable}"));
            host.run(&format!(
                "hostname host{n}; ip address add {}/24 dev cable; ip link set cable up
                 until ip link show cable | grep -q 'state UP'; do sleep 0.05; done",
                address(n)
            ));
            host
        };
        Self { hosts: (0..hosts).map(plug_in).collect(), switch }
    }

    /// A launcher that puts this many ranks on each host. The program is still to be added.
    pub fn launcher(&self, ranks_a_host: usize) -> Command {
        let ids: Vec<_> = self.hosts.iter().map(|host| host.id().to_string()).collect();
        let enter = format!(
            r#"ids=({}); exec nsenter --net --uts -t "${{ids[PMI_RANK / {ranks_a_host}]}}" "$@""#,
            ids.join(" ")
        );
        let ranks = ranks_a_host * ids.len();
        let mut job = nearwire(&format!("run -n {ranks} --keep-going -- bash -c"));
        job.args([&enter, "bash"]);
        job
    }

    /// From now on the host's packets vanish both ways, and its link stays up.
    pub fn cut_off(&self, host: usize) {
        self.switch.run(&format!("ip link set port{host} nomaster"));
    }
}
