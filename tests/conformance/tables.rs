//! The tables that a flood has grown give their memory back.

use crate::prelude::*;

#[test]
fn the_tables_that_a_flood_has_grown_shrink_again() {
    const COUNT: u64 = 100_000;
    let both = |ep: &mut Endpoint, peer| {
        let before = usage::heap();
        let mut receives: Vec<_> =
            (0..COUNT).map(|tag| ep.start_recv(peer, Tag(COUNT + tag), vec![0u8])).collect();
        (0..2 * COUNT).rev().for_each(|tag| post(ep, peer, Tag(tag), vec![0]));
        ep.wait_all(&mut receives, None)?;
        drop(receives);
        (0..COUNT).try_for_each(|tag| ep.recv(peer, Tag(tag), &mut 0u8).map(drop))?;
        while usage::heap() > before + MIB {
            ep.progress()?;
        }
        Ok(())
    };
    Job::new(Layout::Shm).pair(both, both);
}

/// Whenever the rank looks at its tables, a receive is under way.
#[test]
fn the_table_of_operations_shrinks_while_the_rank_goes_on_working() {
    Job::new(Layout::Shm).all(1, |ep| {
        let (me, before) = (ep.rank(), usage::heap());
        let mut receives: Vec<_> =
            (0..100_000).map(|_| ep.start_recv(me, DATA, vec![0u8])).collect();
        receives.iter().try_for_each(|_| ep.send(me, DATA, &0u8))?;
        ep.wait_all(&mut receives, None)?;
        drop(receives);
        while usage::heap() > before + 2 * MIB {
            let mut request = ep.start_recv(me, DATA, vec![0u8]);
            ep.wait_timeout(&mut request, MOMENT)?;
            ep.send(me, DATA, &0u8)?;
            ep.wait(&mut request)?;
        }
        Ok(())
    });
}

#[test]
fn the_send_queues_of_many_peers_shrink_though_none_was_long() {
    const COUNT: usize = 12_000;
    Job::new(Layout::Shm).all(9, |ep| {
        if ep.rank() != Rank(0) {
            cue::take(&format!("rank {} may receive", ep.rank()));
            return (0..COUNT).try_for_each(|_| ep.recv(Rank(0), DATA, &mut [0u8; 100]).map(drop));
        }
        let before = usage::heap();
        for to in others(ep) {
            (0..COUNT).for_each(|_| post(ep, to, DATA, vec![0; 100]));
        }
        others(ep).for_each(|rank| cue::give(&format!("rank {rank} may receive")));
        ep.flush()?;
        while usage::heap() > before + MIB {
            ep.progress()?;
        }
        Ok(())
    });
}
