//! iceoryx2's publish-subscribe between processes, with its default settings.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use iceoryx2::port::{publisher::Publisher, subscriber::Subscriber};
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::publish_subscribe::PortFactory;

use crate::queues::{Make, Queue, Receiver, Sender};

pub struct Iceoryx2;

impl Queue<1> for Iceoryx2 {
    fn open() -> (impl Make<End: Sender<1>>, impl Make<End: Receiver<1>>) {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        set_log_level(LogLevel::Error);
        let id = (std::process::id(), OPENED.fetch_add(1, Relaxed));
        (
            move || service(id).publisher_builder().create().unwrap(),
            move || service(id).subscriber_builder().create().unwrap(),
        )
    }
}

fn service((process, number): (u32, u32)) -> PortFactory<ipc::Service, [u64; 1], ()> {
    let name = format!("ring-benches-{process}-{number}").as_str().try_into().unwrap();
    let node = NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled).create();
    node.unwrap().service_builder(&name).publish_subscribe::<[u64; 1]>().open_or_create().unwrap()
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
