//! The node's work queue, between ranks that are threads.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nearwire::{Endpoint, Error, Rank, Settings, Tag, bootstrap};

/// What each rank returns, in rank order.
fn job<R: Send + 'static>(size: u32, program: fn(&mut Endpoint) -> R) -> Vec<R> {
    let start = |bootstrap| {
        let (done, outcome) = mpsc::channel();
        thread::spawn(move || {
            let mut ep =
                Endpoint::with_bootstrap(Settings::default(), Box::new(bootstrap)).unwrap();
            done.send(program(&mut ep))
        });
        outcome
    };
    let ranks: Vec<_> = bootstrap::threads(size).into_iter().map(start).collect();
    ranks.iter().map(|outcome| outcome.recv_timeout(Duration::from_secs(120)).unwrap()).collect()
}

#[test]
fn each_task_is_popped_once_and_in_its_pushers_order() {
    let popped = job(5, |ep| {
        let mut queue = ep.work_queue::<[u32; 2]>(4).unwrap();
        let rank = ep.rank().0;
        if rank < 2 {
            (0..500).for_each(|serial| queue.push(ep, &[rank, serial]).unwrap());
        }
        queue.finish_pushing();
        assert!(matches!(queue.try_push(&[0, 0]), Err(Error::Invalid(_))));
        std::iter::from_fn(|| queue.pop(ep).unwrap()).collect::<Vec<_>>()
    });
    for (tasks, pusher) in popped.iter().flat_map(|tasks| [(tasks, 0), (tasks, 1)]) {
        assert!(tasks.iter().filter(|task| task[0] == pusher).is_sorted());
    }
    let mut all = popped.concat();
    all.sort_unstable();
    assert!(all.into_iter().eq((0..1000).map(|i| [i / 500, i % 500])));
}

#[test]
fn waiting_for_a_task_or_for_room_keeps_messages_moving() {
    const LARGE: usize = 8 << 20;
    job(2, |ep| {
        let mut queue = ep.work_queue::<u8>(1).unwrap();
        let mut inbox = vec![0u8; LARGE];
        if ep.rank() == Rank(0) {
            // Each message gets through only while rank 1 waits on the queue.
            ep.recv(Rank(1), Tag(0), &mut inbox).unwrap();
            queue.push(ep, &1).unwrap();
            ep.recv(Rank(1), Tag(1), &mut inbox).unwrap();
            assert_eq!(queue.pop(ep), Ok(Some(2)));
        } else {
            let first = ep.start_send(Rank(0), Tag(0), inbox.clone());
            assert_eq!(queue.pop(ep), Ok(Some(1)));
            queue.push(ep, &2).unwrap();
            let second = ep.start_send(Rank(0), Tag(1), inbox);
            queue.push(ep, &3).unwrap();
            [first, second].into_iter().for_each(|mut send| _ = ep.wait(&mut send).unwrap());
        }
        ep.barrier(&ep.world()).unwrap();
    });
}

#[test]
fn a_wait_that_no_other_rank_can_end_is_an_error() {
    job(2, |ep| {
        let mut queue = ep.work_queue::<u8>(1).unwrap();
        if ep.rank() == Rank(0) {
            assert!(matches!(queue.pop(ep), Err(Error::Deadlock(_))));
            queue.push(ep, &1).unwrap();
            assert!(matches!(queue.push(ep, &2), Err(Error::Deadlock(_))));
        }
    });
}

#[test]
fn a_refusal_on_one_rank_fails_the_opening_on_all() {
    let refusals = job(3, |ep| {
        let odd = ep.rank() == Rank(1);
        let refusals = [
            ep.work_queue::<u8>(if odd { 8 } else { 4 }).err(),
            if odd { ep.work_queue::<u16>(4).err() } else { ep.work_queue::<u8>(4).err() },
            ep.work_queue::<u8>(0).err(),
        ];
        ep.work_queue::<u8>(4).unwrap();
        refusals.map(|refusal| refusal.unwrap().to_string())
    });
    let expected = [
        ["on rank 1", "on rank 1", "the capacity must be"],
        ["of 8 tasks", "wrong item size", "on rank 0"],
        ["on rank 1", "on rank 1", "on rank 0"],
    ];
    for (refusal, words) in refusals.iter().flatten().zip(expected.as_flattened()) {
        assert!(refusal.contains(words), "{refusal}");
    }
}
