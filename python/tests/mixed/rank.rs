//! Rank 1 of the job in `test_mixed_languages.py`. It makes the same calls as the Python rank.

use nearwire::{Endpoint, Error, Rank, Result, op};

fn assert_refused(outcome: Result<()>) {
    let Err(error @ Error::Invalid(_)) = outcome else { panic!("{outcome:?}") };
    assert!(error.to_string().contains("item type"), "{error}");
}

fn main() -> Result<()> {
    let mut ep = Endpoint::from_env()?;
    let world = ep.world();

    assert_refused(ep.allreduce(&world, &mut [1f64, 2.0], op::sum));
    assert_refused(ep.broadcast(&world, Rank(0), &mut [0f64; 2]));
    ep.broadcast(&world, Rank(1), &mut [1f64, 2.0])?;

    let (mut counts, mut weights) = ([10i64, -20], [0f64; 2]);
    ep.allreduce(&world, &mut counts, op::sum)?;
    ep.broadcast(&world, Rank(0), &mut weights)?;
    assert_eq!((counts, weights), ([11, -18], [0.5, 1.5]));
    ep.broadcast(&world, Rank(1), &mut [7i64, 8])?;
    ep.close()
}
