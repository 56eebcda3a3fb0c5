//! Has the kernel refuse this thread a system call, as a container's profile or a full machine would.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter, sock_fprog};
use rustix::process::{Resource, Rlimit, setrlimit};

pub fn refuse(call: c_long, error: i32) {
    answer(call, libc::SECCOMP_RET_ERRNO | error as u32);
}

/// The process dies of SIGSYS at its next `call`, and leaves no core.
pub fn kill_at(call: c_long) {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    answer(call, libc::SECCOMP_RET_KILL_PROCESS);
}

fn answer(call: c_long, verdict: u32) {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, call as u32, 1),
        step(BPF_RET, verdict, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program outlives the call, which copies it.
    let outcome =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) };
    assert_eq!(outcome, 0);
}
