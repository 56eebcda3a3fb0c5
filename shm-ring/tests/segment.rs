//! Segments, seats and the passing of descriptors.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use shm_ring::{Error, Segment, descriptor};

#[test]
fn a_passed_segment_is_the_same_memory() {
    let (left, right) = UnixStream::pair().unwrap();
    let ours = Segment::create("test", 1 << 40).unwrap();
    descriptor::send(&left, ours.as_fd()).unwrap();
    assert!(descriptor::same_user(&right).unwrap());
    let theirs = Segment::from_fd(descriptor::receive(&right).unwrap()).unwrap();
    assert_eq!(theirs.len(), 1 << 40);

    let [here, there] = [ours, theirs].map(|segment| segment.map((1 << 39) + 128, 8192).unwrap());
    // SAFETY: the first byte of a live mapping, used by this thread alone.
    unsafe { here.as_ptr().write_volatile(7) };
    there.commit(0..8192).unwrap();
    // SAFETY: as above.
    assert_eq!(unsafe { there.as_ptr().read_volatile() }, 7);

    drop(left);
    assert_eq!(descriptor::receive(&right).unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
}

#[test]
fn a_file_that_could_shrink_is_refused() {
    let unsealed = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    for fd in [unsealed, File::open("/dev/null").unwrap().into()] {
        assert!(matches!(Segment::from_fd(fd), Err(Error::NotSealed)));
    }
}

#[test]
fn ranges_past_the_end_are_refused() {
    let segment = Segment::create("test", 4096).unwrap();
    assert!(matches!(segment.map(1, 4096), Err(Error::OutOfRange { .. })));
    assert!(matches!(segment.map(u64::MAX, 2), Err(Error::OutOfRange { .. })));
    assert!(matches!(segment.map(0, 128).unwrap().commit(0..129), Err(Error::OutOfRange { .. })));
}

#[test]
fn a_seat_has_one_holder_whatever_other_handles_do() {
    let segment = Segment::create("test", 4096).unwrap();
    let another = || Segment::from_fd(segment.as_fd().try_clone_to_owned().unwrap()).unwrap();
    let seat = another().hold(5).unwrap();
    assert!(matches!(another().hold(5), Err(Error::SeatTaken(5))));
    assert_eq!([4, 5, 6].map(|seat| segment.is_held(seat)), [false, true, false]);
    drop(seat);
    assert!(!segment.is_held(5));
}
