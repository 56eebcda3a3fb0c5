//! The collectives on buffers. Each is declared once, which gives a method that blocks and one that
//! only starts it.

use nearwire::Rank;
use nearwire::raw::{Call, Collective, ItemType, Operation};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::buffer::{Access, as_plain_array};
use crate::envelope::RankArg;
use crate::errors;
use crate::group::Group;
use crate::items::Items;
use crate::operands::{Operand, Operands};
use crate::reduction::{self, Op};
use crate::request::{Keeping, Request, Started};
use crate::scalars::{Form, Returned, Returns, Scalar};
use crate::turns::{Method, Original, replace, take_turns};
use Kind::{Allreduce, Moving, Reducing};

type Object<'py> = Bound<'py, PyAny>;
type Counts = Option<Vec<usize>>;

/// One rank's arguments.
#[derive(Clone, Copy)]
struct Arguments<'a, 'py> {
    kind: Kind,
    returns: Returns,
    root: Rank,
    input: Option<&'a Object<'py>>,
    output: Option<&'a Object<'py>>,
    counts: [&'a [usize]; 2],
    op: Op<'a, 'py>,
}

/// A collective that moves blocks, or one that still lacks its operation.
#[derive(Clone, Copy)]
enum Kind {
    Moving(Collective),
    Reducing(fn(Operation) -> Collective),
    /// With no output, it works in place.
    Allreduce,
}

impl<'a, 'py> Arguments<'a, 'py> {
    #[inline(always)]
    fn new(kind: Kind) -> Self {
        let (returns, root, op) = (Returns::Nothing, Rank(0), Op::SUM);
        Self { kind, returns, root, input: None, output: None, counts: [&[]; 2], op }
    }

    #[inline(always)]
    fn is_broadcast(&self) -> bool {
        matches!(self.kind, Moving(Collective::Broadcast))
    }

    /// The data, if that is a scalar.
    #[inline(always)]
    fn scalar(&self) -> PyResult<Option<Scalar<'py>>> {
        match if self.is_broadcast() { self.output } else { self.input } {
            Some(data) if as_plain_array(data).is_none() => Scalar::of(data, self.op.operator()),
            _ => Ok(None),
        }
    }

    /// Calls `make` with arrays in place of `scalar` and of a missing output, and with what to return.
    #[inline(never)]
    fn with_arrays<R>(
        &self,
        group: &nearwire::Group,
        scalar: &Scalar<'py>,
        make: impl FnOnce(&Arguments<'_, 'py>, Option<Returned>) -> PyResult<R>,
    ) -> PyResult<R> {
        let (data, mut arguments) = (&scalar.array, *self);
        let returned = |array: &Object<'py>, is_one: bool| {
            Returned(array.clone().unbind(), is_one.then_some(scalar.form))
        };
        if self.is_broadcast() {
            arguments.output = Some(data);
            return make(&arguments, Some(returned(data, true)));
        }
        arguments.input = Some(data);
        if self.output.is_some() || self.returns == Returns::Nothing {
            return make(&arguments, None);
        }
        let shape = self.returns.shape(group, self.root);
        let is_one = shape.as_ref().map(Vec::is_empty);
        let output = scalar.zeros(shape.unwrap_or_default())?;
        arguments.output = Some(&output);
        make(&arguments, is_one.map(|is_one| returned(&output, is_one)))
    }

    #[inline(always)]
    fn prepare(
        &self,
        py: Python<'_>,
        me: Rank,
        Operands { input, output }: &mut Operands,
    ) -> PyResult<(Call<'a>, ItemType)> {
        let (from, into, kind) = match (self.kind, self.input, self.output) {
            (Kind::Allreduce, Some(data), out) if out.is_none_or(|out| out.is(data)) => {
                (None, Some(data), Kind::Reducing(Collective::AllreduceInPlace))
            }
            (kind, input, output) => (input, output, kind),
        };
        Operand::fill(input, from, Access::Read)?;
        let is_source = self.is_broadcast() && self.root == me;
        Operand::fill(output, into, if is_source { Access::Read } else { Access::Write })?;
        let data = input.as_ref().or(output.as_ref()).map(|it| &it.buffer);
        let (items, item) = match data {
            Some(data) => (Items::of(py, data)?, data.memory.item()),
            None if matches!(kind, Kind::Moving(_)) => (Items::UNKNOWN, 1),
            None => return Err(errors::invalid(py, "a reduction needs data")),
        };
        if let Some((input, output)) = input.as_mut().zip(output.as_ref()) {
            if !items.are_also_in(py, &input.buffer, &output.buffer)? {
                return Err(PyTypeError::new_err("the input and the output have different dtypes"));
            } else if input.buffer.overlaps(&output.buffer) {
                input.make_copy()?;
            }
        }
        let kind = match kind {
            Kind::Moving(kind) => kind,
            Kind::Reducing(kind) => kind(self.op.on(items)?),
            Kind::Allreduce => Collective::Allreduce(self.op.on(items)?),
        };
        let (from, into) = (Operand::bytes(input), Operand::bytes(output));
        let call =
            Call { kind, root: self.root, item, input: from, output: into, counts: self.counts };
        // The root of a broadcast only reads its data, so nothing is delivered there.
        if is_source {
            std::mem::swap(input, output);
        }
        // NumPy makes `float64` of an empty list, whatever a longer one would have had.
        let is_empty = from.is_empty() && into.is_empty();
        Ok((call, if is_empty { ItemType::UNKNOWN } else { items.shared() }))
    }
}

impl Group {
    #[inline(always)]
    fn run<'py>(
        &self,
        py: Python<'py>,
        arguments: &Arguments<'_, 'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let Some(scalar) = arguments.scalar()? else {
            return self.run_on_buffers(py, arguments, None).map(|()| None);
        };
        arguments.with_arrays(&self.group, &scalar, |arguments, returned| {
            self.run_on_buffers(py, arguments, Some(scalar.form))?;
            returned.map(|it| it.value(py)).transpose()
        })
    }

    /// `form` is that of the scalar which the data stands for.
    fn run_on_buffers(
        &self,
        py: Python<'_>,
        arguments: &Arguments<'_, '_>,
        form: Option<Form>,
    ) -> PyResult<()> {
        let mut operands = Operands::default();
        let (call, items) = arguments.prepare(py, self.group.rank(), &mut operands)?;
        match arguments.op {
            // SAFETY: the operands are kept until this returns, and `prepare` has made them disjoint.
            Op::Named(_) => self
                .handles
                .call(py, |ep| unsafe { ep.typed_collective(&self.group, &call, items) }),
            Op::Callable(callable) => {
                let combine = reduction::applying(&callable, &operands, form)?;
                // SAFETY: as above.
                self.handles.call_combining(py, combine, |ep, combine| unsafe {
                    ep.collective_combining(&self.group, &call, items, combine)
                })
            }
        }?;
        operands.deliver();
        Ok(())
    }

    #[inline(always)]
    fn begin<'py>(&self, py: Python<'py>, arguments: &Arguments<'_, 'py>) -> Started<'py> {
        match arguments.scalar()? {
            None => self.begin_on_buffers(py, arguments, None),
            Some(scalar) => arguments.with_arrays(&self.group, &scalar, |arguments, returned| {
                self.begin_on_buffers(py, arguments, returned)
            }),
        }
    }

    fn begin_on_buffers<'py>(
        &self,
        py: Python<'py>,
        arguments: &Arguments<'_, '_>,
        returned: Option<Returned>,
    ) -> Started<'py> {
        // Any poll advances a started call, on any thread and with the engine locked.
        if let Op::Callable(_) = arguments.op {
            return Err(PyTypeError::new_err(
                "a reduction that is only started cannot take a callable: give `op` a name such as \
                 \"sum\", or call the method without `start_`",
            ));
        }
        let mut operands = Box::<Operands>::default();
        let (call, items) = arguments.prepare(py, self.group.rank(), &mut operands)?;
        // SAFETY: the request keeps the operands, and `prepare` has made them disjoint.
        let started = self
            .handles
            .call(py, |ep| unsafe { ep.start_typed_collective(&self.group, &call, items) });
        Request::of(py, self, started?, Keeping::Collective(operands, returned))
    }
}

/// Each has its two names, its Python signature, its kind, what each parameter is, and what it
/// returns for a scalar. PyO3 shows a default only if it is a literal, so a reduction also has the
/// signature that `help` shows.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])*
        $name:ident, $start:ident ($($signature:tt)*) => $kind:expr, {
            $(shown: $shown:tt,)?
            $(root: $root:ident,)?
            $(from: $input:ident $([$sent:ident])?,)?
            $(into: $output:ident $([$got:ident])?,)?
            $(by: $op:ident,)?
            $(returns: $returns:ident,)?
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
            [$(#[$doc])*] $name, $start, (signature = ($($signature)*) $(, text_signature = $shown)?),
            ($($root: RankArg,)?
                $($input: Option<&Object<'py>>, $($sent: Counts,)?)?
                $($output: Option<&Object<'py>>, $($got: Counts,)?)?
                $($op: Op<'_, 'py>,)?),
            {
                #[allow(unused_mut)]
                let mut arguments = Arguments::new($kind);
                $(arguments.root = $root.0;)?
                $(arguments.input = $input; $(arguments.counts[0] = $sent.as_deref().unwrap_or_default();)?)?
                $(arguments.output = $output; $(arguments.counts[1] = $got.as_deref().unwrap_or_default();)?)?
                $(arguments.op = $op;)?
                $(arguments.returns = Returns::$returns;)?
                arguments
            }
        )*);
    };
    (@methods $(
        [$($doc:tt)*] $name:ident, $start:ident, ($($options:tt)*),
        ($($parameters:tt)*), $arguments:block
    )*) => {
        #[pymethods]
        impl Group {$(
            $($doc)*
            #[pyo3($($options)*)]
            fn $name<'py>(&self, py: Python<'py>, $($parameters)*) -> PyResult<Option<Object<'py>>> {
                self.run(py, &$arguments)
            }

            #[doc = concat!("Starts `", stringify!($name), "`.")]
            #[pyo3($($options)*)]
            fn $start<'py>(&self, py: Python<'py>, $($parameters)*) -> Started<'py> {
                self.begin(py, &$arguments)
            }
        )*}
    };
}

collectives! {
    /// Returns once every member has called it.
    barrier, start_barrier() => Moving(Collective::Barrier), {}

    /// Copies `data` from `root` to every other member. For a scalar, it returns the root's.
    broadcast, start_broadcast(root, data) => Moving(Collective::Broadcast), {
        root: root, into: data,
    }

    /// Combines the members' `data`, item by item, into `out` or else in place. For a scalar and no
    /// `out`, it returns the result. `op` is a name or, unless the call is only started, a callable.
    allreduce, start_allreduce(data, out = None, *, op = Op::SUM) => Allreduce, {
        shown: "($self, data, out=None, *, op='sum')",
        from: data, into: out, by: op, returns: One,
    }

    /// As `allreduce`, but only `root` gets the result. For an array it needs an `out`.
    reduce, start_reduce(root, data, out = None, *, op = Op::SUM) => Reducing(Collective::Reduce), {
        shown: "($self, root, data, out=None, *, op='sum')",
        root: root, from: data, into: out, by: op, returns: OneAtRoot,
    }

    /// As `allreduce`, but each member gets only its own block of the result.
    reduce_scatter, start_reduce_scatter(data, out, *, op = Op::SUM) => Reducing(Collective::ReduceScatter), {
        shown: "($self, data, out, *, op='sum')",
        from: data, into: out, by: op,
    }

    /// Combines the `data` of the members up to this one.
    scan, start_scan(data, out = None, *, op = Op::SUM) => Reducing(Collective::Scan), {
        shown: "($self, data, out=None, *, op='sum')",
        from: data, into: out, by: op, returns: One,
    }

    /// Combines the `data` of the members before this one. The first one's `out` is left as it is.
    exclusive_scan, start_exclusive_scan(data, out = None, *, op = Op::SUM) => Reducing(Collective::ExclusiveScan), {
        shown: "($self, data, out=None, *, op='sum')",
        from: data, into: out, by: op, returns: OneAfterFirst,
    }

    /// Puts every member's `data` in the `out` of `root`, end to end in rank order.
    gather, start_gather(root, data, out = None) => Moving(Collective::Gather), {
        root: root, from: data, into: out, returns: AllAtRoot,
    }

    /// Gives each member its block of the `data` of `root`. The others' may be `None`.
    scatter, start_scatter(root, data, out) => Moving(Collective::Scatter), {
        root: root, from: data, into: out,
    }

    /// Puts every member's `data` in every member's `out`, end to end in rank order.
    allgather, start_allgather(data, out = None) => Moving(Collective::Allgather), {
        from: data, into: out, returns: All,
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
