//! Small messages between two ranks on one thread, for callgrind to count. No call has to wait, so
//! the count repeats exactly. `scripts/checks/full/instruction-budget` runs it.

use std::hint::black_box;

use nearwire::{Endpoint, Rank, Result, Settings, Tag, bootstrap};

const WINDOW: usize = 64;
const WINDOWS: u64 = 1000;

type Pattern = fn(&mut [Endpoint], &mut [[u64; 1]], u64) -> Result<()>;

fn main() -> Result<()> {
    let pattern: Pattern = match std::env::args().nth(1).as_deref() {
        Some("scoped") => scoped,
        _ => blocking,
    };
    let join =
        |it| std::thread::spawn(|| Endpoint::with_bootstrap(Settings::default(), Box::new(it)));
    let joining: Vec<_> = bootstrap::threads(2).into_iter().map(join).collect();
    let mut ranks = joining.into_iter().map(|it| it.join().unwrap()).collect::<Result<Vec<_>>>()?;
    pattern(&mut ranks, &mut [[0]; WINDOW], 0)?;
    counted(pattern, &mut ranks)?;
    println!("{}", WINDOWS * WINDOW as u64);
    Ok(())
}

#[inline(never)]
fn counted(pattern: Pattern, ranks: &mut [Endpoint]) -> Result<()> {
    let mut inbox = [[0]; WINDOW];
    (1..=WINDOWS).try_for_each(|value| pattern(ranks, &mut inbox, value))
}

/// The lengths are hidden from the compiler, as they would be in most programs.
fn blocking(ranks: &mut [Endpoint], inbox: &mut [[u64; 1]], value: u64) -> Result<()> {
    for slot in inbox {
        ranks[0].send(black_box(Rank(1)), Tag(0), black_box(&[value][..]))?;
        ranks[1].recv(black_box(Rank(0)), Tag(0), black_box(&mut slot[..]))?;
        assert_eq!(*slot, [value]);
    }
    Ok(())
}

fn scoped(ranks: &mut [Endpoint], inbox: &mut [[u64; 1]], value: u64) -> Result<()> {
    let payload = [value];
    ranks[0].scope(|s| {
        (0..WINDOW)
            .try_for_each(|_| s.send(black_box(Rank(1)), Tag(0), black_box(&payload[..])).map(drop))
    })?;
    ranks[1].scope(|s| {
        inbox.iter_mut().try_for_each(|slot| {
            s.recv(black_box(Rank(0)), Tag(0), black_box(&mut slot[..])).map(drop)
        })
    })?;
    assert!(inbox.iter().all(|slot| *slot == payload));
    Ok(())
}
