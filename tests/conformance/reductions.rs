//! Means, locations and 16-bit floats.

use nearwire::op::{self, Located, bf16, f16};

use crate::prelude::*;

#[apply(everywhere)]
fn a_mean_is_divided_once_whichever_call_makes_it(job: Job) {
    job.all(5, |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        for len in [1, 30_000] {
            let own = vec![f64::from(me); 5 * len];
            let (mut all, mut sums, mut part) = (own.clone(), own.clone(), vec![0.0; len]);
            ep.allreduce_mean(&world, &mut all)?;
            // The same call but for its operation, which must not take the mean's schedule.
            ep.allreduce(&world, &mut sums, op::sum)?;
            ep.scope(|s| s.reduce_scatter_mean(&world, &own, &mut part).map(drop))?;
            assert!(all.iter().chain(&part).all(|&it| it == 2.0) && sums == vec![10.0; 5 * len]);
            let mut request = ep.start_reduce_mean(&world, Rank(3), own, sums);
            ep.wait(&mut request)?;
            assert!(request.into_buffer() == Some(vec![if me == 3 { 2.0 } else { 10.0 }; 5 * len]));
        }
        let outcome = match me {
            0 => ep.allreduce(&world, &mut [1.0f32], op::sum),
            _ => ep.allreduce_mean(&world, &mut [1.0f32]),
        };
        assert_fails!(outcome, Error::Invalid(_), "operation");
        Ok(())
    });
}

#[apply(on_each_transport)]
fn short_floats_and_located_numbers_are_reduced(job: Job) {
    job.all(3, |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        for len in [1, 5000] {
            let mut halves = vec![f16::from_f32(me as f32 + 0.25); len];
            let mut brains = vec![bf16::from_f32(me as f32 * 1024.0); len];
            ep.allreduce(&world, &mut halves, op::sum)?;
            ep.allreduce_mean(&world, &mut brains)?;
            assert_eq!((halves[len - 1].to_f32(), brains[len - 1].to_f32()), (3.75, 1024.0));

            let own = vec![Located::new(me as i16 % 2, 9 - i64::from(me)); len];
            let (mut least, mut most) = (own.clone(), own);
            ep.allreduce(&world, &mut least, op::minloc)?;
            ep.allreduce(&world, &mut most, op::maxloc)?;
            assert_eq!([least[len - 1], most[len - 1]], [Located::new(0, 7), Located::new(1, 8)]);
        }
        Ok(())
    });
}
