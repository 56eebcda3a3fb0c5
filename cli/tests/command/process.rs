//! Starts the command under test, with a deadline, and kills it if the test ends first.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use tempfile::TempDir;

pub const NEARWIRE: &str = env!("CARGO_BIN_EXE_nearwire");

/// How long anything may take. On a slow machine, `NW_TEST_DEADLINE` gives another number of seconds.
pub fn deadline() -> Duration {
    Duration::from_secs(std::env::var("NW_TEST_DEADLINE").map_or(150, |text| text.parse().unwrap()))
}

/// `nearwire` with the words of `arguments`.
pub fn nearwire(arguments: &str) -> Command {
    program(NEARWIRE, arguments)
}

/// `path` with the words of `arguments`.
pub fn program(path: impl AsRef<std::ffi::OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(path);
    command.args(arguments.split_whitespace()).stdin(Stdio::null());
    command
}

/// Polls until `look` finds what it waits for.
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < deadline(), "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub struct Running {
    child: Child,
    logs: TempDir,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let logs = TempDir::new().unwrap();
        let log = |name| File::options().create(true).append(true).open(logs.path().join(name));
        let child = command.stdout(log("out").unwrap()).stderr(log("err").unwrap()).spawn();
        Self { child: child.unwrap(), logs }
    }

    pub fn id(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// Waits until there are `count` lines on stdout.
    pub fn lines(&self, count: usize) -> Vec<String> {
        let enough = |text: &String| text.matches('\n').count() >= count;
        let text = eventually("output", || Some(self.log("out")).filter(enough));
        text.lines().map(String::from).collect()
    }

    pub fn finish(mut self) -> Ended {
        let status = eventually("the command to end", || self.child.try_wait().unwrap());
        Ended { code: status.code(), stdout: self.log("out"), stderr: self.log("err") }
    }

    fn log(&self, name: &str) -> String {
        fs::read_to_string(self.logs.path().join(name)).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("stdout:\n{}\nstderr:\n{}", self.log("out"), self.log("err"));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command`, which must succeed, and returns its stdout.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let ended = Running::start(command).finish();
    assert_eq!(ended.code, Some(0), "{command:?}: {ended:#?}");
    ended.stdout
}

/// Runs `command`, which must exit with `code` and say `words` on stderr.
#[track_caller]
pub fn fails(command: &mut Command, code: i32, words: &str) -> Ended {
    let ended = Running::start(command).finish();
    assert!(ended.code == Some(code) && ended.stderr.contains(words), "{command:?}: {ended:#?}");
    ended
}

/// Runs `nearwire check` as `command` says, which must pass with these counts.
#[track_caller]
pub fn checks(command: &mut Command, ranks: u32, shm: u32, fabric: u32) -> String {
    let stdout = output(command.args([NEARWIRE, "check"]));
    let verdict = format!("ok: {ranks} ranks, {shm} shm pairs, {fabric} fabric pairs");
    assert_eq!(stdout.lines().last(), Some(&*verdict), "{command:?}");
    stdout
}

/// The command line that runs the calling test again, as a rank: see [`is_rank`].
pub fn this_test() -> [String; 5] {
    let program = std::env::current_exe().unwrap().display().to_string();
    let name = thread::current().name().unwrap().into();
    [program, name, "--exact".into(), "--include-ignored".into(), "--nocapture".into()]
}

/// Whether a launcher started this process.
pub fn is_rank() -> bool {
    std::env::var_os("PMI_FD").is_some()
}
