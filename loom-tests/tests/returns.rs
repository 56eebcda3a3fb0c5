//! A loan pool's stack of returns, with two receivers and a lender that lends a block again.

use std::convert::Infallible;
use std::rc::Rc;

use loom::cell::Cell;
use loom::sync::atomic::AtomicU64;
use loom::thread;
use loom_tests::check;

#[path = "../../src/transport/shm/loans/returns.rs"]
mod returns;

/// Links are plain cells, as payloads are, so loom reports any access that the stack fails to order.
#[derive(Default)]
struct Pool {
    top: AtomicU64,
    links: [Cell<u64>; 4],
}

impl Pool {
    fn give_back(&self, block: u64) {
        let Ok(()) = returns::push(&self.top, block, |below| {
            self.links[block as usize].set(below);
            Ok::<_, Infallible>(())
        });
    }

    fn collect(&self) -> Vec<u64> {
        let (mut blocks, mut block) = (Vec::new(), returns::take(&self.top));
        while block != returns::END {
            blocks.push(block);
            block = self.links[block as usize].replace(u64::MAX);
        }
        blocks
    }
}

#[test]
fn each_block_comes_back_once() {
    check(3, || {
        let pool = Rc::new(Pool::default());
        pool.give_back(1);
        let receivers = [2, 3].map(|block| {
            let pool = pool.clone();
            thread::spawn(move || pool.give_back(block))
        });
        let mut blocks = pool.collect();
        pool.give_back(blocks.pop().expect("block 1 has come back"));
        blocks.extend(pool.collect());
        receivers.into_iter().for_each(|receiver| receiver.join().unwrap());
        blocks.extend(pool.collect());
        blocks.sort_unstable();
        assert_eq!(blocks, [1, 2, 3]);
    });
}
