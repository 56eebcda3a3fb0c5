//! The server's side of PMI-1, without I/O: a key-value store and a barrier.
//!
//! Once any rank has left, no barrier can complete, so every one fails at once.
#![forbid(unsafe_code)]

use std::collections::{BTreeSet, HashMap};
use std::mem;

/// The longest request. It leaves room for the longest key and value.
pub const MAX_LINE: usize = 2048;
const MAX_KEY: usize = 64;
const MAX_VALUE: usize = 1024;
const MAX_PUTS_A_RANK: usize = 4096;

/// Lines to send, each with its rank.
pub type Replies = Vec<(usize, String)>;

#[derive(Clone, Default)]
struct Client {
    greeted: bool,
    puts: usize,
}

pub struct Server {
    clients: Vec<Client>,
    store: HashMap<String, String>,
    waiting: BTreeSet<usize>,
    first_to_leave: Option<usize>,
}

impl Server {
    pub fn new(ranks: usize) -> Self {
        let clients = vec![Client::default(); ranks];
        Self { clients, store: HashMap::new(), waiting: BTreeSet::new(), first_to_leave: None }
    }

    pub fn request(&mut self, rank: usize, line: &str) -> Replies {
        let field = |name: &str| {
            let mut words = line.split_ascii_whitespace();
            words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
        };
        let (command, outcome) = match field("cmd") {
            Some("init") => ("response_to_init", self.greet(rank, field("pmi_version"))),
            Some("get_maxes") => (
                "maxes",
                Ok(format!("kvsname_max=256 keylen_max={MAX_KEY} vallen_max={MAX_VALUE}")),
            ),
            Some("get_my_kvsname") => ("my_kvsname", Ok("kvsname=nearwire".into())),
            Some("put") => ("put_result", self.put(rank, field("key"), field("value"))),
            Some("get") => ("get_result", self.get(field("key"))),
            Some("barrier_in") => {
                self.waiting.insert(rank);
                return self.release();
            }
            Some("finalize") => {
                let mut replies = self.leave(rank);
                replies.push((rank, reply("finalize_ack", Ok(String::new()))));
                return replies;
            }
            _ => ("error", Err("unknown command")),
        };
        vec![(rank, reply(command, outcome))]
    }

    /// Notes that `rank` has ended or finalized.
    pub fn leave(&mut self, rank: usize) -> Replies {
        self.first_to_leave.get_or_insert(rank);
        self.release()
    }

    fn greet(&mut self, rank: usize, version: Option<&str>) -> Outcome<'static> {
        if version != Some("1") {
            return Err("only version 1 of PMI is served");
        }
        if mem::replace(&mut self.clients[rank].greeted, true) {
            return Err("another program has already used this rank's PMI connection");
        }
        Ok("pmi_version=1 pmi_subversion=1".into())
    }

    fn put(&mut self, rank: usize, key: Option<&str>, value: Option<&str>) -> Outcome<'static> {
        let key = key.filter(|key| key.len() <= MAX_KEY).ok_or("missing or overlong key")?;
        let value = value.filter(|v| v.len() <= MAX_VALUE).ok_or("missing or overlong value")?;
        self.clients[rank].puts += 1;
        if self.clients[rank].puts > MAX_PUTS_A_RANK {
            return Err("too many keys");
        }
        self.store.insert(key.into(), value.into());
        Ok(String::new())
    }

    fn get(&self, key: Option<&str>) -> Outcome<'static> {
        let value = key.and_then(|key| self.store.get(key)).ok_or("no such key")?;
        Ok(format!("value={value}"))
    }

    fn release(&mut self) -> Replies {
        let line = match self.first_to_leave {
            Some(rank) => reply("barrier_out", Err(&format!("rank {rank} has left the job"))),
            None if self.waiting.len() < self.clients.len() => return Vec::new(),
            None => reply("barrier_out", Ok(String::new())),
        };
        mem::take(&mut self.waiting).into_iter().map(|rank| (rank, line.clone())).collect()
    }
}

/// A reply's fields, or the reason for a refusal.
type Outcome<'a> = Result<String, &'a str>;

fn reply(command: &str, outcome: Outcome) -> String {
    match outcome {
        Ok(fields) => format!("cmd={command} rc=0 {fields}").trim_end().to_owned() + "\n",
        Err(reason) => format!("cmd={command} rc=-1 msg={}\n", reason.replace(' ', "_")),
    }
}
