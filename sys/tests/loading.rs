//! Loading the real library. One test, because a process loads it once.

use nearwire_libfabric_sys::Library;

fn caught_signals() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find(|line| line.starts_with("SigCgt")).unwrap().to_owned()
}

#[test]
fn loading_leaves_signal_handlers_as_they_were() {
    let before = caught_signals();
    let library = Library::get().unwrap();
    assert!((library.fi_version)() >= (1 << 16 | 17), "libfabric is older than 1.17");
    assert_eq!(caught_signals(), before);
}
