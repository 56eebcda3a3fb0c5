//! Handles used in the wrong place are refused, and harm nothing.

use nearwire::{Settings, Strided, bootstrap};

use crate::prelude::*;

fn ranks_as_threads(size: u32) -> Vec<Endpoint> {
    let join =
        |it| std::thread::spawn(|| Endpoint::with_bootstrap(Settings::default(), Box::new(it)));
    let joining: Vec<_> = bootstrap::threads(size).into_iter().map(join).collect();
    joining.into_iter().map(|it| it.join().unwrap().unwrap()).collect()
}

#[test]
fn a_scope_refuses_the_ticket_of_a_request() -> Result<()> {
    let ep = &mut ranks_as_threads(1)[0];
    let mut request = ep.start_recv_vec::<u8>(Rank(0), DATA);
    ep.send(Rank(0), DATA, b"kept")?;
    assert_fails!(
        ep.scope(|s| s.wait(request.ticket())),
        Error::Invalid(_),
        "not started by a scope"
    );
    ep.wait(&mut request)?;
    assert_eq!(request.buffer(), Some(&b"kept"[..]));
    Ok(())
}

#[test]
fn a_ticket_does_nothing_to_the_operations_of_a_later_scope() -> Result<()> {
    let [sender, ep] = &mut ranks_as_threads(2)[..] else { unreachable!() };
    let (mut first, mut second) = (0u64, 0u64);
    sender.send(Rank(1), DATA, &1u64)?;
    let stale = ep.scope(|s| s.recv(Rank(0), DATA, &mut first))?;
    ep.scope(|s| {
        s.recv(Rank(0), OTHER, &mut second)?;
        assert_fails!(s.cancel(stale), Error::Invalid(_), "another scope");
        assert_fails!(s.test(stale), Error::Invalid(_), "another scope");
        assert_fails!(s.wait_any(&[stale], None), Error::Invalid(_), "another scope");
        sender.send(Rank(1), OTHER, &2u64)
    })?;
    let request = ep.start_recv_vec::<u8>(Rank(0), DATA);
    assert!(!ep.cancel(stale)? && ep.cancel(&request)?);
    assert_eq!([first, second], [1, 2]);
    Ok(())
}

#[test]
fn an_endpoint_refuses_the_group_and_the_claim_of_another() -> Result<()> {
    let mut ranks = ranks_as_threads(2);
    ranks[0].send(Rank(0), DATA, b"for 0")?;
    ranks[0].send(Rank(1), DATA, b"for 1")?;
    let claims = [ranks[0].claim(Rank(0), DATA)?, ranks[1].claim(Rank(0), DATA)?];
    assert_fails!(ranks[1].recv_vec::<u8>(&claims[0], DATA), Error::Invalid(_));
    assert_eq!(ranks[1].recv_vec::<u8>(&claims[1], DATA)?.0, b"for 1");

    let foreign = ranks[0].node()?;
    assert_fails!(
        ranks[1].broadcast(&foreign, Rank(0), &mut [0u8]),
        Error::Invalid(_),
        "another endpoint"
    );
    Ok(())
}

#[test]
fn a_layout_longer_than_any_buffer_is_refused() {
    assert_fails!(Strided::new(&[0u8], 1, &[(usize::MAX, 0)]), Error::Invalid(_));
}
