//! Sends and receives that are set up once.

use crate::prelude::*;

#[apply(everywhere)]
fn an_exchange_is_started_again_and_again_and_hides_its_buffers_meanwhile(job: Job) {
    job.all(2, |ep| {
        let (world, peer) = (ep.world(), Rank(1 - ep.rank().0));
        for len in [8, LARGE] {
            let receive = ep.persistent_recv(world.any(), DATA, vec![0; len + 1])?;
            let mut both = [receive, ep.persistent_send(peer, DATA, vec![0; len])?];
            for turn in 0..3 {
                both[1].buffer_mut().unwrap().copy_from_slice(&payload(turn, len));
                ep.start_all(&mut both)?;
                assert!(both.iter_mut().all(|it| it.buffer_mut().is_none()));
                assert_fails!(ep.start(&mut both[1]), Error::Invalid(_), "under way");
                ep.finish_all(&mut both)?;
                assert_eq!(both[0].status(), Status { source: peer, tag: DATA, len });
                assert_payload(&both[0].buffer().unwrap()[..len], turn, len);
            }
        }
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_cancelled_receive_can_be_started_again_and_a_dropped_send_goes_on(job: Job) {
    job.pair(
        |ep, peer| {
            hear(ep, peer)?;
            let mut send = ep.persistent_send(peer, DATA, payload(1, LARGE))?;
            ep.start(&mut send)
        },
        |ep, peer| {
            let mut receive = ep.persistent_recv(peer, DATA, vec![0; LARGE])?;
            ep.start(&mut receive)?;
            assert!(ep.cancel(&receive)?);
            assert_fails!(ep.finish(&mut receive), Error::Cancelled);
            ep.start(&mut receive)?;
            signal(ep, peer)?;
            ep.finish(&mut receive)?;
            assert_payload(receive.buffer().unwrap(), 1, LARGE);
            Ok(())
        },
    );
}
