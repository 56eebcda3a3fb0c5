//! The kinds of collective, listed once.
//!
//! An entry gives [`Kind`], its argument checks, `raw::Collective`, and the calls of every Rust front
//! end. It also puts the kind into the tests against the reference. So a new collective is its
//! algorithm, an entry here, a function in `capi/collective.rs`, and a line in Python's `collective.rs`.
#![forbid(unsafe_code)]

use super::plan::{Blocks, Plan};
use crate::engine::schedule::{Span, Step};

/// Hands the list to the macro `$then`. Each entry has:
///
/// - the kind, with `(Operation)` if it combines items;
/// - the [`Extent`] of its input and of its output;
/// - its algorithm;
/// - the Rust calls that make it, each with the name of its form that gives a request. Parameters come
///   in the order of root, input and its counts, output and its counts, and operation.
///
/// The kinds after the list have no buffers that a program passes in this way.
macro_rules! with_kinds {
    ($then:ident) => {
        $then! {
            [
                Barrier: [Unused, Unused] => |plan, _| plan.barrier(), {}

                Broadcast: [Unused, One] => |plan, it| plan.broadcast(it.root, it.output), {
                    /// Copies `data` from the member `root` to every other, whose slices must be as long.
                    fn broadcast, start_broadcast(root: root, into: data);
                }

                AllreduceInPlace(Operation): [Unused, One] => |plan, it| plan.allreduce(it.output, it.output), {
                    /// Combines the members' `data`, item by item, and leaves the result in it.
                    ///
                    /// `combine` is one of [`op`](crate::op) or any closure. It should be associative, and gets the
                    /// lower ranks' value first. Every member computes the same expression, so even a floating-point
                    /// sum has the same bits on all, and in every run with the same ranks on the same nodes.
                    ///
                    /// ```
                    /// # let mut ep = nearwire::Endpoint::from_env()?;
                    /// let mut total = [u64::from(ep.rank().0) + 1];
                    /// ep.allreduce(&ep.world(), &mut total, |a, b| a + b)?;
                    /// assert_eq!(total[0], (1..=u64::from(ep.size())).sum());
                    /// # Ok::<(), nearwire::Error>(())
                    /// ```
                    fn allreduce, start_allreduce(into: data, by: combine);

                    /// As [`allreduce`](Self::allreduce), for the mean: the sum, divided by the size of the group.
                    /// The sum is of the items' own type, and so may overflow where the mean would not.
                    ///
                    /// ```
                    /// # let mut ep = nearwire::Endpoint::from_env()?;
                    /// let mut gradient = [nearwire::op::bf16::from_f32(0.5); 4];
                    /// ep.allreduce_mean(&ep.world(), &mut gradient)?;
                    /// assert_eq!(gradient[0].to_f32(), 0.5);
                    /// # Ok::<(), nearwire::Error>(())
                    /// ```
                    fn allreduce_mean, start_allreduce_mean(into: data, mean_of: Float);
                }

                Allreduce(Operation): [One, One] => |plan, it| plan.allreduce(it.input, it.output), {
                    /// As [`allreduce`](Self::allreduce), from `input` into an `output` of the same length.
                    fn allreduce_into, start_allreduce_into(from: input, into: output, by: combine);
                }

                Reduce(Operation): [One, OneAtRoot] => |plan, it| plan.reduce_to(it.root, it.input, it.output), {
                    /// As [`allreduce_into`](Self::allreduce_into), but only `root` gets the result. The others'
                    /// `output` is not used, and may be empty.
                    fn reduce, start_reduce(root: root, from: input, into: output, by: combine);

                    /// As [`reduce`](Self::reduce), for the [mean](Self::allreduce_mean).
                    fn reduce_mean, start_reduce_mean(root: root, from: input, into: output, mean_of: Float);
                }

                ReduceScatter(Operation): [Each, One] => |plan, it| plan.reduce_scatter(it.input, it.output), {
                    /// As [`allreduce_into`](Self::allreduce_into), but each member gets only its own block of the
                    /// result. `input` has a block as long as `output` for each member.
                    fn reduce_scatter, start_reduce_scatter(from: input, into: output, by: combine);

                    /// As [`reduce_scatter`](Self::reduce_scatter), for the [mean](Self::allreduce_mean).
                    fn reduce_scatter_mean, start_reduce_scatter_mean(from: input, into: output, mean_of: Float);
                }

                Scan(Operation): [One, One] => |plan, it| plan.scan(it.input, it.output, true), {
                    /// Combines the `input` of the members up to this one, item by item.
                    fn scan, start_scan(from: input, into: output, by: combine);
                }

                ExclusiveScan(Operation): [One, One] => |plan, it| plan.scan(it.input, it.output, false), {
                    /// Combines the `input` of the members before this one. The first one's `output` is left as it is.
                    ///
                    /// ```
                    /// # let mut ep = nearwire::Endpoint::from_env()?;
                    /// let (rows_here, mut first_row) = ([100u64], [0]);
                    /// ep.exclusive_scan(&ep.world(), &rows_here, &mut first_row, nearwire::op::sum)?;
                    /// assert_eq!(first_row, [100 * u64::from(ep.rank().0)]);
                    /// # Ok::<(), nearwire::Error>(())
                    /// ```
                    fn exclusive_scan, start_exclusive_scan(from: input, into: output, by: combine);
                }

                Gather: [One, EachAtRoot] => |plan, it| plan.gather(it.root, it.input, it.output, it.got), {
                    /// Puts every member's `input` in the `output` of `root`, end to end in rank order. The others'
                    /// `output` is not used, and may be empty.
                    fn gather, start_gather(root: root, from: input, into: output);
                }

                Scatter: [EachAtRoot, One] => |plan, it| plan.scatter(it.root, it.input, it.output, it.sent), {
                    /// Gives each member its block of the `input` of `root`. The others' `input` is not used, and may
                    /// be empty.
                    fn scatter, start_scatter(root: root, from: input, into: output);
                }

                Allgather: [One, Each] => |plan, it| plan.allgather(it.input, it.output, it.got), {
                    /// Puts every member's `input` in every member's `output`, end to end in rank order.
                    fn allgather_into, start_allgather_into(from: input, into: output);
                }

                Alltoall: [Each, Each] => |plan, it| plan.alltoall((it.input, it.sent), (it.output, it.got)), {
                    /// Sends each member a block of `input`, and puts the block from each in `output`. Both have one
                    /// equal block for each member, in rank order.
                    fn alltoall, start_alltoall(from: input, into: output);
                }

                Gatherv: [One, CountedAtRoot] => |plan, it| plan.gather(it.root, it.input, it.output, it.got), {
                    /// As [`gather`](Self::gather), with `counts[n]` items from member `n`. Only `root` needs `counts`.
                    fn gatherv, start_gatherv(root: root, from: input, into: output[counts]);
                }

                Scatterv: [CountedAtRoot, One] => |plan, it| plan.scatter(it.root, it.input, it.output, it.sent), {
                    /// As [`scatter`](Self::scatter), with `counts[n]` items for member `n`. Only `root` needs `counts`.
                    fn scatterv, start_scatterv(root: root, from: input[counts], into: output);
                }

                Allgatherv: [One, Counted] => |plan, it| plan.allgather(it.input, it.output, it.got), {
                    /// As [`allgather_into`](Self::allgather_into), with `counts[n]` items from member `n`.
                    fn allgatherv, start_allgatherv(from: input, into: output[counts]);
                }

                Alltoallv: [Counted, Counted] => |plan, it| plan.alltoall((it.input, it.sent), (it.output, it.got)), {
                    /// As [`alltoall`](Self::alltoall), with `send_counts[n]` items for member `n`, and
                    /// `recv_counts[n]` from it. Blocks lie end to end, and what follows the last is left alone.
                    ///
                    /// ```
                    /// # let mut ep = nearwire::Endpoint::from_env()?;
                    /// # let (world, keys, send_counts) = (ep.world(), [5u32, 7], [2]);
                    /// let mut recv_counts = vec![0; send_counts.len()];
                    /// ep.alltoall(&world, &send_counts, &mut recv_counts)?;
                    /// let mut mine = vec![0; recv_counts.iter().sum()];
                    /// ep.alltoallv(&world, &keys, &send_counts, &mut mine, &recv_counts)?;
                    /// # assert_eq!(mine, keys);
                    /// # Ok::<(), nearwire::Error>(())
                    /// ```
                    fn alltoallv, start_alltoallv(from: input[send_counts], into: output[recv_counts]);
                }
            ]
            /// The first message of a broadcast whose length only the root knows.
            BroadcastUpTo: [Unused, One] => |plan, it| plan.broadcast_up_to(it.root, it.output),
            SparseExchange: [Unused, Unused] => |plan, _| plan.sparse_exchange(),
            #[cfg_attr(not(feature = "ndarray"), expect(dead_code))]
            Halo: [Unused, Unused] => |plan, _| plan.push(Step::Faces),
        }
    };
}
pub(crate) use with_kinds;

/// How many blocks an input or an output has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    Unused,
    One,
    /// An equal one for each member.
    Each,
    /// One for each member, with a count of its own.
    Counted,
    OneAtRoot,
    EachAtRoot,
    CountedAtRoot,
}

impl Extent {
    /// Whether the other members may leave the buffer out.
    #[inline(always)]
    pub fn is_only_at_root(self) -> bool {
        matches!(self, Self::OneAtRoot | Self::EachAtRoot | Self::CountedAtRoot)
    }

    pub fn is_counted(self) -> bool {
        matches!(self, Self::Counted | Self::CountedAtRoot)
    }

    #[inline(always)]
    fn blocks(self, size: usize, is_root: bool) -> usize {
        match self {
            Self::Unused => 0,
            _ if self.is_only_at_root() && !is_root => 0,
            Self::One | Self::OneAtRoot => 1,
            _ => size,
        }
    }
}

/// What an algorithm is given. `sent` divides the input, and `got` the output.
pub(super) struct Arguments<'a> {
    pub root: usize,
    pub input: Span,
    pub output: Span,
    pub sent: Blocks<'a>,
    pub got: Blocks<'a>,
}

macro_rules! declare {
    (
        [$($kind:ident $(($operation:ident))?: $extents:expr => $plan:expr, $calls:tt)*]
        $($(#[$attribute:meta])* $other:ident: $other_extents:expr => $other_plan:expr,)*
    ) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind {
            $($kind,)*
            $($(#[$attribute])* $other,)*
        }

        impl Kind {
            /// Those that need nothing but buffers, counts and an operation.
            #[cfg(test)]
            pub const ON_BUFFERS: &[Self] = &[$(Self::$kind),*];

            #[inline(always)]
            pub fn is_reduction(self) -> bool {
                match self {
                    $($(Self::$kind => !stringify!($operation).is_empty(),)?)*
                    _ => false,
                }
            }

            /// Those of the input and the output.
            #[inline(always)]
            pub(super) fn extents(self) -> [Extent; 2] {
                use Extent::*;
                match self {
                    $(Self::$kind => $extents,)*
                    $(Self::$other => $other_extents,)*
                }
            }

            pub(super) fn algorithm(self) -> fn(&mut Plan<'_>, Arguments<'_>) {
                match self {
                    $(Self::$kind => $plan,)*
                    $(Self::$other => $other_plan,)*
                }
            }
        }
    };
}

with_kinds!(declare);

impl Kind {
    /// How many blocks a rank's input and output have, in a group of `size`.
    #[inline(always)]
    pub fn blocks(self, size: usize, is_root: bool) -> [usize; 2] {
        let [input, output] = self.extents();
        [input.blocks(size, is_root), output.blocks(size, is_root)]
    }
}
