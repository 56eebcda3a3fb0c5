//! Buffers that are not contiguous.

use nearwire::{Gather, Scatter, Strided};

use crate::prelude::*;

#[apply(everywhere)]
fn a_gathered_message_is_scattered_by_another_layout_or_by_none(job: Job) {
    job.pair(
        |ep, to| {
            for len in LENGTHS {
                let data = payload(len, len);
                let (first, rest) = data.split_at(len / 3);
                let pieces = Gather::new().and(first).and::<u64>(&[]).and(rest);
                ep.send(to, DATA, &pieces)?;
                ep.send(to, DATA, &data)?;
                ep.send(to, DATA, &pieces)?;
            }
            Ok(())
        },
        |ep, from| {
            for len in LENGTHS {
                for _ in 0..2 {
                    let (mut head, mut tail) = (vec![0u8; len - len / 7], vec![0u8; len / 7]);
                    ep.recv(from, DATA, &mut Scatter::new().and(&mut head).and(&mut tail))?;
                    assert_payload(&[head, tail].concat(), len, len);
                }
                expect(ep, from, DATA, len, len)?;
            }
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_face_of_a_block_lands_in_a_column_and_nowhere_else(job: Job) {
    const DEPTH: usize = 5;
    const SIDES: [usize; 3] = [2, 20, 150];
    // The cells of a `side` by `side` by `DEPTH` block whose last index is 1 or 2.
    let send = |ep: &mut Endpoint, to, side: usize| {
        let block: Vec<_> = (0..(side * side * DEPTH) as u32).collect();
        ep.send(to, DATA, &Strided::new(&block[1..], 2, &[(side, DEPTH), (side, side * DEPTH)])?)
    };
    let receive = |ep: &mut Endpoint, from, side: usize| {
        let rows = 2 * side * side;
        let mut matrix = vec![u32::MAX; 3 * rows];
        ep.recv(from, DATA, &mut Strided::new_mut(&mut matrix[1..], 1, &[(rows, 3)])?)?;
        for (nth, row) in matrix.chunks(3).enumerate() {
            assert_eq!(row, [u32::MAX, (nth / 2 * DEPTH + 1 + nth % 2) as u32, u32::MAX]);
        }
        Ok(())
    };
    job.pair(
        |ep, to| {
            let me = ep.rank();
            SIDES.into_iter().try_for_each(|side| send(ep, me, side).and(receive(ep, me, side)))?;
            SIDES.into_iter().try_for_each(|side| send(ep, to, side))
        },
        |ep, from| SIDES.into_iter().try_for_each(|side| receive(ep, from, side)),
    );
}

#[test]
fn a_layout_that_overruns_its_slice_is_refused() {
    assert!(Strided::new(&[0u8; 10], 2, &[(3, 4)]).is_ok());
    for repeats in [(3, 5), (usize::MAX, 1), (2, usize::MAX)] {
        let layout = Strided::new(&[0u8; 10], 2, &[repeats]);
        assert_fails!(layout, Error::Invalid(_), "do not fit a slice of 10");
    }
}
