//! Many flushes at once.

use super::{begun, meet, on_tokio};
use crate::prelude::*;

#[apply(on_each_transport!)]
fn flushes_that_wait_take_no_memory_for_the_sends_before_them(job: Job) {
    const COUNT: usize = 3000;
    on_tokio(job, 2, async |ep| {
        if ep.rank() == Rank(1) {
            meet(ep).await?;
            for nth in 0..COUNT {
                assert_eq!(ep.recv_vec::<usize>(Rank(0), DATA).await?.0, [nth]);
            }
            return Ok(());
        }
        let (before, mut flushes) = (usage::heap(), Vec::new());
        for nth in 0..COUNT {
            drop(ep.ssend(Rank(1), DATA, vec![nth]));
            flushes.push(begun(ep.flush()).await);
        }
        let taken = usage::heap() - before;
        assert!(taken < MIB + 2 * COUNT * KIB, "{COUNT} sends and flushes take {taken} bytes");
        meet(ep).await?;
        for flush in flushes {
            flush.await?;
        }
        Ok(())
    });
}
