//! Once warm, short messages in shared memory allocate nothing.

use crate::prelude::*;

/// Blocking, scoped and unexpected messages.
fn round(ep: &mut Endpoint, peer: Rank, len: usize) -> Result<()> {
    let (data, mut buffers) = (&[7u8; 1024][..len], [[0u8; 1024]; 8]);
    ep.send(peer, DATA, data)?;
    ep.recv(peer, DATA, &mut buffers[0])?;
    ep.scope(|s| {
        for buffer in &mut buffers {
            s.recv(Source::Any, DATA, buffer)?;
            s.send(peer, DATA, data)?;
        }
        Ok(())
    })?;
    (0..8).try_for_each(|_| ep.send(peer, OTHER, data))?;
    signal(ep, peer)?;
    hear(ep, peer)?;
    buffers.iter_mut().try_for_each(|buffer| ep.recv(peer, OTHER, buffer).map(drop))
}

#[test]
fn blocking_scoped_and_unexpected_messages_allocate_nothing() {
    let both = |ep: &mut Endpoint, peer| {
        let rounds = |ep: &mut Endpoint, count| {
            [8, 1024].into_iter().cycle().take(count).try_for_each(|len| round(ep, peer, len))
        };
        // Makes every queue longer than any round will.
        for len in [8, 1024] {
            (0..5000).for_each(|_| post(ep, peer, DATA, vec![0; len]));
            signal(ep, peer)?;
            hear(ep, peer)?;
            let mut receives: Vec<_> =
                (0..5000).map(|_| ep.start_recv_vec::<u8>(peer, DATA)).collect();
            ep.wait_all(&mut receives, None)?;
        }
        rounds(ep, 4000)?;

        let before = usage::allocations();
        rounds(ep, 4000)?;
        assert_eq!(usage::allocations(), before);
        Ok(())
    };
    Job::new(Layout::Shm).pair(both, both);
}

#[test]
fn short_collectives_allocate_nothing() {
    Job::new(Layout::Shm).all(3, |ep| {
        let (world, own, mut all) = (ep.world(), [1u64], [0u64; 3]);
        let mut rounds = |count| {
            (0..count).try_for_each(|_| {
                ep.barrier(&world)?;
                ep.allreduce(&world, &mut all, nearwire::op::max)?;
                ep.allreduce_mean(&world, &mut [1.0f32])?;
                ep.broadcast(&world, Rank(1), &mut all)?;
                ep.allgatherv(&world, &own, &mut all, &[1; 3])?;
                ep.scope(|s| s.allreduce(&world, &mut all, nearwire::op::max).map(drop))
            })
        };
        // A queue grows the first time that ranks come in some order, so not every try is clean.
        let mut is_clean = || {
            let before = usage::allocations();
            rounds(20).map(|()| usage::allocations() == before)
        };
        let tries = (0..10).map(|_| is_clean()).collect::<Result<Vec<_>>>()?;
        assert!(tries.contains(&true));
        Ok(())
    });
}
