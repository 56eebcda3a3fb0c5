//! iceoryx2's publish-subscribe between processes.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use iceoryx2::port::{publisher::Publisher, subscriber::Subscriber};
use iceoryx2::prelude::*;
use iceoryx2::service::builder::Builder;

use crate::queues::{Make, Queue, Receiver, Sender};

/// With its default settings.
pub struct Iceoryx2;

impl Queue<1> for Iceoryx2 {
    fn open() -> (impl Make<End: Sender<1>>, impl Make<End: Receiver<1>>) {
        let id = new_id();
        let open = move || service(id).publish_subscribe::<[u64; 1]>().open_or_create().unwrap();
        (
            move || open().publisher_builder().create().unwrap(),
            move || open().subscriber_builder().create().unwrap(),
        )
    }
}

/// As [`crate::frames::Frames`]: a subscriber has room for `DEPTH` frames, and misses none.
pub struct Frames<const WORDS: usize, const DEPTH: usize>;

impl<const WORDS: usize, const DEPTH: usize> Queue<1> for Frames<WORDS, DEPTH> {
    fn open() -> (impl Make<End: Sender<1>>, impl Make<End: Receiver<1>>) {
        let id = new_id();
        let open = move || {
            let builder = service(id).publish_subscribe::<[u64]>().max_subscribers(1);
            let builder = builder.subscriber_max_buffer_size(DEPTH).enable_safe_overflow(false);
            builder.open_or_create().unwrap()
        };
        (
            move || {
                let service = open();
                FramePublisher::<WORDS>(
                    service.publisher_builder().initial_max_slice_len(WORDS).create().unwrap(),
                )
            },
            move || open().subscriber_builder().create().unwrap(),
        )
    }
}

fn new_id() -> (u32, u32) {
    static OPENED: AtomicU32 = AtomicU32::new(0);
    set_log_level(LogLevel::Error);
    (std::process::id(), OPENED.fetch_add(1, Relaxed))
}

fn service((process, number): (u32, u32)) -> Builder<ipc::Service> {
    let name = format!("ring-benches-{process}-{number}").as_str().try_into().unwrap();
    let node = NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled).create();
    node.unwrap().service_builder(&name)
}

impl Sender<1> for Publisher<ipc::Service, [u64; 1], ()> {
    #[inline]
    fn send(&mut self, item: [u64; 1]) -> bool {
        self.loan_uninit().unwrap().write_payload(item).send().unwrap() == 1
    }
}

impl Receiver<1> for Subscriber<ipc::Service, [u64; 1], ()> {
    #[inline]
    fn recv(&mut self, read: impl FnOnce(&[u64; 1])) -> bool {
        self.receive().unwrap().map(|sample| read(&sample)).is_some()
    }
}

struct FramePublisher<const WORDS: usize>(Publisher<ipc::Service, [u64], ()>);

impl<const WORDS: usize> Sender<1> for FramePublisher<WORDS> {
    #[inline]
    fn send(&mut self, [first]: [u64; 1]) -> bool {
        let mut frame = self.0.loan_slice_uninit(WORDS).unwrap();
        frame.payload_mut()[0].write(first);
        // SAFETY: the frame lies in shared memory, which starts as zeroes, and any bits are a `u64`.
        #[allow(unsafe_code)]
        let frame = unsafe { frame.assume_init() };
        frame.send().unwrap() == 1
    }
}

impl Receiver<1> for Subscriber<ipc::Service, [u64], ()> {
    #[inline]
    fn recv(&mut self, read: impl FnOnce(&[u64; 1])) -> bool {
        self.receive().unwrap().map(|frame| read(&[frame[0]])).is_some()
    }
}
