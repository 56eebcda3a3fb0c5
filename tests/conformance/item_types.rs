//! Members must agree on the type of their items and on the operation, as far as those are known.

use nearwire::op;

use crate::prelude::*;

#[apply(on_each_transport)]
fn ranks_that_disagree_on_the_item_type_are_told_so_and_can_go_on(job: Job) {
    job.all(3, |ep| {
        let (world, is_odd) = (ep.world(), ep.rank() == Rank(2));
        for len in [1, 50_000] {
            let outcome = match is_odd {
                true => ep.allreduce(&world, &mut vec![2i64; len], |a, b| a ^ b),
                false => ep.allreduce(&world, &mut vec![1.5f64; len], op::sum),
            };
            assert_fails!(outcome, Error::Invalid(_), "item type");
            let outcome = match is_odd {
                true => ep.allgather(&world, &vec![2u32; len]).map(drop),
                false => ep.allgather(&world, &vec![1.5f32; len]).map(drop),
            };
            assert_fails!(outcome, Error::Invalid(_), "item type");
        }
        let outcome = match is_odd {
            true => ep.sparse_exchange(&world, [(Rank(0), &[2u32])]).map(drop),
            false => ep.sparse_exchange(&world, [(Rank(2), &[1.5f32])]).map(drop),
        };
        assert_fails!(outcome, Error::Invalid(_), "item type");
        assert_eq!(ep.allgather(&world, &[ep.rank().0])?, [0, 1, 2]);
        Ok(())
    });
}

#[apply(on_each_transport)]
fn ranks_that_disagree_on_the_operation_are_told_so_even_with_closures_between_them(job: Job) {
    job.all(4, |ep| {
        let (world, mut data) = (ep.world(), [1u32]);
        let outcome = match ep.rank().0 {
            0 => ep.allreduce(&world, &mut data, op::sum),
            3 => ep.scope(|s| s.allreduce(&world, &mut data, op::max).map(drop)),
            _ => ep.allreduce(&world, &mut data, |a, b| a + b),
        };
        assert_fails!(outcome, Error::Invalid(_), "operation");
        Ok(())
    });
}

#[apply(on_each_transport)]
fn closures_bytes_and_types_of_the_program_agree_with_anything(job: Job) {
    job.all(3, |ep| {
        let (world, mut data) = (ep.world(), [1.5f64; 2]);
        match ep.rank().0 {
            0 => ep.allreduce(&world, &mut data, op::sum),
            1 => ep.allreduce(&world, &mut data, |a, b| b + a),
            _ => ep.allreduce(&world, data.as_chunks_mut().0, |[a], [b]| [a + b]),
        }?;
        assert_eq!(data, [4.5; 2]);

        let mut bytes = [0u8; 24];
        match ep.rank().0 {
            0 => ep.gather(&world, Rank(0), &[0u8; 8], &mut bytes),
            1 => ep.gather(&world, Rank(0), &[0.0f64], &mut []),
            _ => ep.gather(&world, Rank(0), &[-1i32; 2], &mut []),
        }?;
        assert!(ep.rank() != Rank(0) || bytes[16..] == [255; 8]);
        Ok(())
    });
}
