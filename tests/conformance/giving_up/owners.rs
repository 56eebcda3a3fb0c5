//! The value that a request is dropped with runs the program's code when it is dropped in turn.

use std::sync::mpsc::{TryRecvError, channel};

use super::*;

#[test]
fn an_owner_that_panics_as_it_is_dropped_harms_no_other_receive() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("as the test intends");
        }
    }
    Job::new(Layout::Shm).all(1, |ep| {
        let me = ep.rank();
        let [first, second] = [OTHER, DATA].map(|tag| ep.start_recv(me, tag, vec![0u8; 200]));
        first.drop_with(Bomb);
        drop(second);
        ep.progress()?;
        ep.send(me, DATA, &payload(0, 200))?;
        expect(ep, me, DATA, 0, 200)
    });
}

#[test]
fn an_owner_may_hold_a_handle_and_lasts_as_long_as_its_operation() {
    Job::new(Layout::Shm).all(1, |ep| {
        let (me, (alive, dropped)) = (ep.rank(), channel::<()>());
        let owner = (ep.share()?, alive);
        ep.start_ssend(me, DATA, payload(0, 8)).drop_with(owner);
        ep.progress()?;
        assert_eq!(dropped.try_recv(), Err(TryRecvError::Empty));
        expect(ep, me, DATA, 0, 8)?;
        ep.progress()?;
        assert_eq!(dropped.try_recv(), Err(TryRecvError::Disconnected));
        Ok(())
    });
}

#[test]
fn a_flush_drops_the_owner_of_a_send_that_had_finished_when_it_was_dropped() {
    Job::new(Layout::Shm).pair(
        |ep, to| {
            let (owner, alive) = channel::<()>();
            let send = ep.start_send(to, DATA, payload(0, LARGE));
            ep.flush()?;
            send.drop_with(owner);
            ep.flush()?;
            assert_eq!(alive.try_recv(), Err(TryRecvError::Disconnected));
            Ok(())
        },
        |ep, from| expect(ep, from, DATA, 0, LARGE),
    );
}
