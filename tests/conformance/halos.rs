//! Grids, halo exchanges, and array views as buffers.

use ndarray::{Array2, Array3, ArrayView3, ArrayViewMut3, ShapeBuilder, Zip, s};
use nearwire::{Grid, Halo, Stencil, Strided};

use crate::prelude::*;

const UNTOUCHED: u32 = 1_000_000;

/// What the cell at `index` of a rank's array holds after an exchange, if all directions are exchanged.
fn global(
    grid: &Grid<3>,
    (cells, periodic): ([usize; 3], [bool; 3]),
    width: usize,
    index: [usize; 3],
) -> u32 {
    let along = |axis: usize| {
        let at = grid.owned()[axis].start + index[axis] + cells[axis] - width;
        (periodic[axis] || at / cells[axis] == 1).then_some(at % cells[axis])
    };
    (0..3).try_fold(0, |all, axis| Some(all * 50 + along(axis)? as u32)).unwrap_or(UNTOUCHED)
}

#[apply(everywhere)]
fn every_ghost_gets_its_neighbour_s_cell_and_a_stencil_covers_every_owned_cell(job: Job) {
    job.all(6, |ep| {
        let cases = [
            ([7, 9, 5], [false; 3], Stencil::Star(1), [3, 2, 1]),
            ([3, 4, 9], [true, true, false], Stencil::Box(1), [1, 2, 3]),
            ([9, 2, 6], [true; 3], Stencil::Box(2), [2, 1, 3]),
            ([6, 3, 3], [false, true, false], Stencil::Star(1), [6, 1, 1]),
        ];
        for (cells, periodic, stencil, ranks) in cases {
            let grid = Grid::with_ranks(&ep.world(), cells, ranks)?.periodic(periodic);
            let (Stencil::Star(width) | Stencil::Box(width)) = stencil;
            let mut halo = Halo::new(&grid, stencil)?;
            let shape = halo.shape();
            let filled = |most_axes: usize| {
                Array3::from_shape_fn(shape, |index| {
                    let index: [usize; 3] = index.into();
                    let outside =
                        (0..3).filter(|&axis| !(width..shape[axis] - width).contains(&index[axis]));
                    if outside.count() <= most_axes {
                        global(&grid, (cells, periodic), width, index)
                    } else {
                        UNTOUCHED
                    }
                })
            };
            let (fresh, expected) =
                (filled(0), filled(if stencil == Stencil::Star(width) { 1 } else { 3 }));

            let mut columns_first = Array3::zeros(shape.f());
            columns_first.assign(&fresh);
            ep.exchange_halo(&mut halo, &mut columns_first)?;
            assert_eq!(columns_first, expected);

            let (mut array, owned) = (fresh.clone(), halo.owned(&fresh));
            ep.scope(|s| {
                s.exchange_halo(&mut halo, &mut array).map(|view| assert_eq!(view, owned))
            })?;
            assert_eq!(array, expected);

            let add_up = |from: ArrayView3<u32>, into: ArrayViewMut3<u32>| {
                Zip::from(into)
                    .and(from.windows([2 * width + 1; 3]))
                    .for_each(|sum, near| *sum += near.sum());
            };
            let [mut sums, mut reference] = [(); 2].map(|()| Array3::zeros(shape));
            ep.apply_stencil(&mut halo, &mut fresh.clone(), &mut sums, add_up)?;
            add_up(expected.view(), halo.owned_mut(&mut reference));
            assert_eq!(sums, reference);
        }
        Ok(())
    });
}

#[apply(on_each_transport)]
fn long_columns_travel_and_a_wrong_shape_is_an_error_on_both_sides(job: Job) {
    job.all(2, |ep| {
        let (world, me) = (ep.world(), ep.rank().0);
        assert_eq!(Grid::new(&world, [5, 9])?.owned(), [0..5, [0..5, 5..9][me as usize].clone()]);
        assert_fails!(Grid::with_ranks(&world, [5, 9], [2, 2]), Error::Invalid(_), "not 2");
        assert_fails!(
            Halo::new(&Grid::new(&world, [3])?, Stencil::Box(2)),
            Error::Invalid(_),
            "does not fit"
        );

        let mut halo =
            Halo::new(&Grid::with_ranks(&world, [20_000, 4], [1, 2])?, Stencil::Star(1))?;
        let mut array =
            Array2::from_shape_fn(halo.shape(), |(row, _)| row as f64 + f64::from(me) / 2.0);
        let columns = if me == 0 { 3 } else { 4 };
        let outcome = ep.exchange_halo(&mut halo, array.slice_mut(s![.., ..columns]));
        assert_fails!(outcome, Error::Invalid(_), ["shape is [20002, 3]", "disagree"][me as usize]);

        ep.exchange_halo(&mut halo, &mut array)?;
        let ghosts = array.slice(s![1..20_001, if me == 0 { 3 } else { 0 }]);
        assert!(
            (1..)
                .zip(ghosts)
                .all(|(row, &ghost)| ghost == f64::from(row) + f64::from(1 - me) / 2.0)
        );
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_view_is_sent_in_its_own_order_whatever_its_strides(job: Job) {
    let source = Array3::from_shape_fn([40, 50, 60], |(i, j, k)| (i * 10_000 + j * 100 + k) as u32);
    let views = [
        source.view(),
        source.t(),
        source.slice(s![..;-1, 3..40;2, ..]),
        source.slice(s![.., .., ..;-7]),
        source.slice(s![..0, .., ..]),
    ];
    job.pair(
        |ep, peer| {
            views.iter().try_for_each(|view| ep.send(peer, DATA, &Strided::try_from(view.view())?))
        },
        |ep, peer| {
            for view in &views {
                let mut reversed = Array3::<u32>::zeros(view.dim());
                let mut buffer = Strided::try_from(reversed.slice_mut(s![.., ..;-1, ..]))?;
                assert_eq!(ep.recv(peer, DATA, &mut buffer)?.count::<u32>(), view.len());
                assert!(reversed.slice(s![.., ..;-1, ..]) == view);
            }
            Ok(())
        },
    );
}
