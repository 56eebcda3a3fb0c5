//! The collectives on buffers. Each is declared once, which gives a method that blocks and one that
//! only starts it.

use nearwire::Rank;
use nearwire::raw::{Call, Collective};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::buffer::{Access, Buffer};
use crate::envelope::RankArg;
use crate::errors;
use crate::group::Group;
use crate::operands::{Operand, Operands};
use crate::reduction::operation;
use crate::request::{Keeping, Request, Started};
use crate::turns::{Method, Original, replace, take_turns};
use Kind::{Allreduce, Moving, Reducing};

type Object<'py> = Bound<'py, PyAny>;
type Counts = Option<Vec<usize>>;

/// One rank's arguments.
#[derive(Default)]
struct Arguments<'a, 'py> {
    root: Rank,
    input: Option<&'a Object<'py>>,
    output: Option<&'a Object<'py>>,
    counts: [Counts; 2],
    op: &'a str,
}

/// A collective that moves blocks, or one that still lacks its operation.
enum Kind {
    Moving(Collective),
    Reducing(fn(nearwire::raw::Operation) -> Collective),
    /// With no output, it works in place.
    Allreduce,
}

impl Arguments<'_, '_> {
    #[inline(always)]
    fn prepare(
        &self,
        py: Python<'_>,
        me: Rank,
        kind: Kind,
        Operands { input, output }: &mut Operands,
    ) -> PyResult<Call<'_>> {
        let (from, into, kind) = match (kind, self.input, self.output) {
            (Kind::Allreduce, Some(data), out) if out.is_none_or(|out| out.is(data)) => {
                (None, Some(data), Kind::Reducing(Collective::AllreduceInPlace))
            }
            (kind, input, output) => (input, output, kind),
        };
        Operand::fill(input, from, Access::Read)?;
        let is_source = matches!(kind, Kind::Moving(Collective::Broadcast)) && self.root == me;
        Operand::fill(output, into, if is_source { Access::Read } else { Access::Write })?;
        if let Some((input, output)) = input.as_mut().zip(output.as_ref()) {
            let item = |it: &Buffer| (it.kind(py), it.memory.item());
            if item(&input.buffer) != item(&output.buffer) {
                return Err(PyTypeError::new_err("the input and the output have different dtypes"));
            } else if input.buffer.overlaps(&output.buffer) {
                input.make_copy()?;
            }
        }
        let data = input.as_ref().or(output.as_ref()).map(|it| &it.buffer);
        let operation = || match data {
            Some(data) => operation(py, self.op, data),
            None => Err(errors::invalid(py, "a reduction needs data")),
        };
        let kind = match kind {
            Kind::Moving(kind) => kind,
            Kind::Reducing(kind) => kind(operation()?),
            Kind::Allreduce => Collective::Allreduce(operation()?),
        };
        let call = Call {
            kind,
            root: self.root,
            item: data.map_or(1, |data| data.memory.item()),
            input: Operand::bytes(input),
            output: Operand::bytes(output),
            counts: self.counts.each_ref().map(|counts| counts.as_deref().unwrap_or_default()),
        };
        // The root of a broadcast only reads its data, so nothing is delivered there.
        if is_source {
            std::mem::swap(input, output);
        }
        Ok(call)
    }
}

impl Group {
    fn run(&self, py: Python<'_>, kind: Kind, arguments: &Arguments<'_, '_>) -> PyResult<()> {
        let mut operands = Operands::default();
        let call = arguments.prepare(py, self.group.rank(), kind, &mut operands)?;
        // SAFETY: the operands are kept until this returns, and `prepare` has made them disjoint.
        self.handles.call(py, |ep| unsafe { ep.collective(&self.group, &call) })?;
        operands.deliver();
        Ok(())
    }

    fn begin<'py>(
        &self,
        py: Python<'py>,
        kind: Kind,
        arguments: &Arguments<'_, '_>,
    ) -> Started<'py> {
        let mut operands = Box::<Operands>::default();
        let call = arguments.prepare(py, self.group.rank(), kind, &mut operands)?;
        // SAFETY: the request keeps the operands, and `prepare` has made them disjoint.
        let started =
            self.handles.call(py, |ep| unsafe { ep.start_collective(&self.group, &call) });
        Request::of(py, self, started?, Keeping::Collective(operands))
    }
}

/// Each has its two names, its Python signature, its kind, and what each parameter is.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])*
        $name:ident, $start:ident ($($signature:tt)*) => $kind:expr, {
            $(root: $root:ident,)?
            $(from: $input:ident $([$sent:ident])?,)?
            $(into: $output:ident $([$got:ident])?,)?
            $(by: $op:ident,)?
        }
    )*) => {
        /// Wraps every collective of [`Group`], whichever file declares it.
        pub fn count_refused_calls(py: Python<'_>) -> PyResult<()> {
            take_turns!(
                py, $($name $start)* duplicate split
                broadcast_pickled gather_pickled allgather_pickled scatter_pickled
            )
        }

        collectives!(@methods $(
            [$(#[$doc])*] $name, $start, $kind, ($($signature)*),
            ($($root: RankArg,)?
                $($input: Option<&Object<'py>>, $($sent: Counts,)?)?
                $($output: Option<&Object<'py>>, $($got: Counts,)?)?
                $($op: &str,)?),
            {
                #[allow(unused_mut)]
                let mut arguments = Arguments::default();
                $(arguments.root = $root.0;)?
                $(arguments.input = $input; $(arguments.counts[0] = $sent;)?)?
                $(arguments.output = $output; $(arguments.counts[1] = $got;)?)?
                $(arguments.op = $op;)?
                arguments
            }
        )*);
    };
    (@methods $(
        [$($doc:tt)*] $name:ident, $start:ident, $kind:expr, ($($signature:tt)*),
        ($($parameters:tt)*), $arguments:block
    )*) => {
        #[pymethods]
        impl Group {$(
            $($doc)*
            #[pyo3(signature = ($($signature)*))]
            fn $name<'py>(&self, py: Python<'py>, $($parameters)*) -> PyResult<()> {
                self.run(py, $kind, &$arguments)
            }

            #[doc = concat!("Starts `", stringify!($name), "`.")]
            #[pyo3(signature = ($($signature)*))]
            fn $start<'py>(&self, py: Python<'py>, $($parameters)*) -> Started<'py> {
                self.begin(py, $kind, &$arguments)
            }
        )*}
    };
}

collectives! {
    /// Returns once every member has called it.
    barrier, start_barrier() => Moving(Collective::Barrier), {}

    /// Copies `data` from `root` to every other member.
    broadcast, start_broadcast(root, data) => Moving(Collective::Broadcast), {
        root: root, into: data,
    }

    /// Combines the members' `data`, item by item, into `out` or else in place.
    allreduce, start_allreduce(data, out = None, *, op = "sum") => Allreduce, {
        from: data, into: out, by: op,
    }

    /// As `allreduce`, but only `root` gets the result, and needs an `out`.
    reduce, start_reduce(root, data, out = None, *, op = "sum") => Reducing(Collective::Reduce), {
        root: root, from: data, into: out, by: op,
    }

    /// As `allreduce`, but each member gets only its own block of the result.
    reduce_scatter, start_reduce_scatter(data, out, *, op = "sum") => Reducing(Collective::ReduceScatter), {
        from: data, into: out, by: op,
    }

    /// Combines the `data` of the members up to this one.
    scan, start_scan(data, out, *, op = "sum") => Reducing(Collective::Scan), {
        from: data, into: out, by: op,
    }

    /// Combines the `data` of the members before this one. The first one's `out` is left as it is.
    exclusive_scan, start_exclusive_scan(data, out, *, op = "sum") => Reducing(Collective::ExclusiveScan), {
        from: data, into: out, by: op,
    }

    /// Puts every member's `data` in the `out` of `root`, end to end in rank order.
    gather, start_gather(root, data, out = None) => Moving(Collective::Gather), {
        root: root, from: data, into: out,
    }

    /// Gives each member its block of the `data` of `root`. The others' may be `None`.
    scatter, start_scatter(root, data, out) => Moving(Collective::Scatter), {
        root: root, from: data, into: out,
    }

    /// Puts every member's `data` in every member's `out`, end to end in rank order.
    allgather, start_allgather(data, out) => Moving(Collective::Allgather), {
        from: data, into: out,
    }

    /// Sends each member a block of `data`, and puts the block from each in `out`.
    alltoall, start_alltoall(data, out) => Moving(Collective::Alltoall), {
        from: data, into: out,
    }

    /// As `gather`, with `counts[n]` items from member `n`.
    gatherv, start_gatherv(root, data, out = None, counts = None) => Moving(Collective::Gatherv), {
        root: root, from: data, into: out[counts],
    }

    /// As `scatter`, with `counts[n]` items for member `n`.
    scatterv, start_scatterv(root, data, counts, out) => Moving(Collective::Scatterv), {
        root: root, from: data[counts], into: out,
    }

    /// As `allgather`, with `counts[n]` items from member `n`.
    allgatherv, start_allgatherv(data, out, counts) => Moving(Collective::Allgatherv), {
        from: data, into: out[counts],
    }

    /// As `alltoall`, with `send_counts[n]` items for member `n`, and `recv_counts[n]` from it.
    alltoallv, start_alltoallv(data, send_counts, out, recv_counts) => Moving(Collective::Alltoallv), {
        from: data[send_counts], into: out[recv_counts],
    }
}
