//! The doorbell, with two writers on one leaf and on two.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;
use loom_tests::{View, check};
use shm_ring::protocol::doorbell::{Doorbell, HEAD, body_size};

const WRITERS: usize = 65;

#[test]
fn each_ring_is_heard_once_or_wakes_the_owner() {
    for writers in [[0, 1], [0, 64]] {
        check(3, move || {
            let bell = Doorbell::new(View::new(HEAD, body_size(WRITERS)), WRITERS);
            let news = Rc::new([Cell::new(false), Cell::new(false)]);
            let ringers = [0, 1].map(|i| {
                let (bell, news) = (bell.clone(), news.clone());
                thread::spawn(move || {
                    news[i].set(true);
                    bell.ring(writers[i])
                })
            });
            let answer = |heard: &mut Vec<usize>| {
                bell.answer(|writer| {
                    assert!(news[usize::from(writer != 0)].get());
                    heard.push(writer);
                });
            };
            let mut heard = Vec::new();
            answer(&mut heard);
            let asleep = bell.try_sleep();
            let wakers = ringers.into_iter().map(|ringer| usize::from(ringer.join().unwrap()));
            let wakers: usize = wakers.sum();
            assert!(wakers <= usize::from(asleep));
            assert!(!asleep || wakers == 1 || heard.len() == 2, "a wake-up was lost");
            bell.wake();
            answer(&mut heard);
            heard.sort_unstable();
            assert_eq!(heard, writers);
        });
    }
}
