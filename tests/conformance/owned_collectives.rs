//! Collectives that own their vectors, and give a request.

use nearwire::op;

use crate::prelude::*;

#[apply(everywhere)]
fn requests_for_collectives_overlap_and_give_their_vectors_back(job: Job) {
    job.all(3, |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        for len in [1, 40_000] {
            let (own, zeros) = (|| vec![me; len], |blocks| vec![0; blocks * len]);
            let mut barrier = ep.start_barrier(&world);
            let mut requests = [
                ep.start_allreduce(&world, own(), op::sum),
                ep.start_broadcast(&world, Rank(2), own()),
                ep.start_scan(&world, own(), zeros(1), |a, b| a + b + 10),
                ep.start_allgather(&world, own()),
                ep.start_alltoallv(
                    &world,
                    own(),
                    &[len, 0, 0],
                    zeros(3),
                    &[[len, 0, 0][me as usize]; 3],
                ),
            ];
            assert!(requests[0].buffer().is_none() && !ep.cancel(&requests[0])?);
            ep.wait_all(&mut requests, None)?;
            ep.wait(&mut barrier)?;
            let [sum, copy, scan, all, sent] = requests.map(|it| it.into_buffers().unwrap());
            let everyone = [0, 1, 2].map(|rank| vec![rank; len]).concat();
            assert!(sum == (vec![], vec![3; len]) && copy.1 == vec![2; len]);
            assert!(scan == (own(), vec![[0, 11, 23][me as usize]; len]));
            assert!(sent == (own(), if me == 0 { everyone.clone() } else { zeros(3) }));
            assert!(all == (own(), everyone));
        }
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_collective_whose_request_is_dropped_goes_on_with_its_vectors(job: Job) {
    job.all(2, |ep| {
        let (world, len) = (ep.world(), 1 << 20);
        let mut request = ep.start_allreduce_into(&world, vec![1u32; len], vec![0; len], op::sum);
        if ep.rank() == Rank(0) {
            drop(request);
            ep.progress()?;
            // This would take the memory of an input that had been freed.
            let _litter = [vec![9u32; len], vec![9; len]];
            cue::give("it is dropped");
            return hear(ep, Rank(1));
        }
        cue::take("it is dropped");
        ep.wait(&mut request)?;
        assert!(request.into_buffer() == Some(vec![2; len]));
        signal(ep, Rank(0))
    });
}

#[apply(on_each_transport)]
fn a_refused_request_counts_and_gives_its_error_and_its_vectors_when_waited_for(job: Job) {
    job.all(2, |ep| {
        let (world, root) = (ep.world(), Rank(2 * ep.rank().0));
        let mut request = ep.start_gather(&world, root, vec![7u8], vec![0; 2]);
        assert_fails!(ep.wait(&mut request), Error::Invalid(_) | Error::RankOutOfRange { .. });
        assert_eq!(request.into_buffers().map(|(input, _)| input), Some(vec![7]));
        assert_eq!(ep.allgather(&world, &[ep.rank().0])?, [0, 1]);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_sparse_exchange_owns_its_messages_and_goes_on_if_it_is_dropped(job: Job) {
    job.all(3, |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        let (next, previous) = (Rank((me + 1) % 3), Rank((me + 2) % 3));
        let messages = |to, from: u32| vec![(to, vec![from; 100_000]), (to, vec![from + 10])];
        let dropped = ep.start_sparse_exchange(&world, messages(next, me));
        let dropped = Some(dropped).filter(|_| me != 0);
        let kept = ep.start_sparse_exchange(&world, messages(next, me));
        for mut request in dropped.into_iter().chain([kept]) {
            ep.wait(&mut request)?;
            assert!(request.into_messages() == Some(messages(previous, previous.0)));
        }
        let mut refused = ep.start_sparse_exchange(&world, messages(Rank(3), me));
        assert_fails!(ep.wait(&mut refused), Error::RankOutOfRange { .. } | Error::Invalid(_));
        assert!(refused.into_messages().is_none());
        ep.barrier(&world)
    });
}
