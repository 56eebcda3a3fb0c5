//! Starts a copy of the running test as a child, hands it descriptors, and ends it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use shm_ring::descriptor;

const ROLE: &str = "SHM_RING_TEST_ROLE";
const DEADLINE: Duration = Duration::from_secs(60);
pub const PATIENCE: Option<Duration> = Some(DEADLINE);

/// In a child, the number that its parent gave it.
pub fn role() -> Option<u64> {
    let role = env::var(ROLE).ok()?.parse().unwrap();
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    Some(role)
}

/// In a child, the next descriptor from its parent.
pub fn inherit() -> OwnedFd {
    descriptor::receive(&io::stdin().as_fd().try_clone_to_owned().unwrap().into()).unwrap()
}

/// Stays alive, holding whatever the caller holds, until killed.
pub fn linger() -> ! {
    thread::sleep(DEADLINE);
    process::exit(1)
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        thread::sleep(Duration::from_micros(100));
    }
}

/// Killed when dropped.
pub struct Child(process::Child);

impl Child {
    pub fn start(role: u64, descriptors: &[BorrowedFd<'_>]) -> Self {
        Self::start_under(&[], role, descriptors)
    }

    /// Starts the child through a wrapper command, such as `unshare`.
    pub fn start_under(wrapper: &[&str], role: u64, descriptors: &[BorrowedFd<'_>]) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        descriptors.iter().for_each(|&fd| descriptor::send(&ours, fd).unwrap());
        let program = env::current_exe().unwrap();
        let mut words = wrapper.iter().copied().chain(program.to_str());
        let child = Command::new(words.next().unwrap())
            .args(words)
            .args([
                "--exact",
                thread::current().name().unwrap(),
                "--include-ignored",
                "--nocapture",
            ])
            .env(ROLE, role.to_string())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn();
        Self(child.unwrap())
    }

    /// Returns once the child has stopped.
    pub fn stop(&self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        let (_, status) = waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap().unwrap();
        assert!(status.stopped(), "the child had already ended: {status:?}");
    }

    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    pub fn kill(&mut self) {
        self.0.kill().unwrap();
        assert_eq!(self.0.wait().unwrap().signal(), Some(9), "the child had already ended");
    }

    pub fn expect_success(mut self) {
        wait_until("the child ends", || self.0.try_wait().unwrap().is_some());
        assert!(self.0.wait().unwrap().success());
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
