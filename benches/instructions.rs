//! Small messages between two ranks on one thread, and polls that find nothing, for callgrind to
//! count. No call has to wait. `scripts/checks/full/instruction-budget` runs it.

use std::hint::black_box;

use nearwire::{Endpoint, Rank, Result, Settings, Source, Tag, bootstrap};

const WINDOW: usize = 64;
const WINDOWS: u64 = 1000;
const DATA: Tag = Tag(0);
const UNRELATED: Tag = Tag(1);

/// The arguments are what to count, and then what else is going on.
fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let has = |word: &str| arguments.iter().any(|it| it == word);
    let join =
        |it| std::thread::spawn(|| Endpoint::with_bootstrap(Settings::default(), Box::new(it)));
    let joining = bootstrap::threads(2).into_iter().map(join).collect::<Vec<_>>();
    let mut ranks = joining.into_iter().map(|it| it.join().unwrap()).collect::<Result<Vec<_>>>()?;
    let [sender, receiver] = &mut ranks[..] else { unreachable!() };

    let _others = if has("shared") { vec![sender.share()?, receiver.share()?] } else { Vec::new() };
    let mut pending = has("pending").then(|| receiver.start_recv(Rank(0), UNRELATED, vec![0u8]));
    if has("unexpected") {
        sender.send(Rank(1), UNRELATED, &0u8)?;
    }
    blocking(sender, receiver, one_rank, 0)?;

    if has("scoped") {
        counted(|value| scoped(sender, receiver, value))?;
    } else if has("any-source") {
        counted(|value| blocking(sender, receiver, || Source::Any, value))?;
    } else if has("progress") {
        counted(|_| idle(|| receiver.progress()))?;
    } else if let Some(request) = pending.as_mut().filter(|_| has("test")) {
        counted(|_| idle(|| Ok(receiver.test(black_box(request))?.is_some())))?;
    } else if has("try_probe") {
        counted(|_| idle(|| Ok(receiver.try_probe(black_box(Rank(0)), DATA)?.is_some())))?;
    } else {
        counted(|value| blocking(sender, receiver, one_rank, value))?;
    }
    println!("{}", WINDOWS * WINDOW as u64);
    Ok(())
}

#[inline(never)]
fn counted(window: impl FnMut(u64) -> Result<()>) -> Result<()> {
    (1..=WINDOWS).try_for_each(window)
}

/// The ranks and lengths are hidden from the compiler, as they would be in most programs.
#[inline(never)]
fn blocking(
    sender: &mut Endpoint,
    receiver: &mut Endpoint,
    from: impl Fn() -> Source<'static>,
    value: u64,
) -> Result<()> {
    for _ in 0..WINDOW {
        let mut slot = [0];
        sender.send(black_box(Rank(1)), DATA, black_box(&[value][..]))?;
        receiver.recv(from(), DATA, black_box(&mut slot[..]))?;
        assert_eq!(slot, [value]);
    }
    Ok(())
}

fn one_rank() -> Source<'static> {
    black_box(Rank(0)).into()
}

#[inline(never)]
fn scoped(sender: &mut Endpoint, receiver: &mut Endpoint, value: u64) -> Result<()> {
    let (payload, mut inbox) = ([value], [[0]; WINDOW]);
    sender.scope(|s| {
        (0..WINDOW)
            .try_for_each(|_| s.send(black_box(Rank(1)), DATA, black_box(&payload[..])).map(drop))
    })?;
    receiver.scope(|s| {
        inbox.iter_mut().try_for_each(|slot| {
            s.recv(black_box(Rank(0)), DATA, black_box(&mut slot[..])).map(drop)
        })
    })?;
    assert!(inbox.iter().all(|slot| *slot == payload));
    Ok(())
}

#[inline(never)]
fn idle(mut poll: impl FnMut() -> Result<bool>) -> Result<()> {
    (0..WINDOW).try_for_each(|_| poll().map(|found| assert!(!found)))
}
