//! The collectives. Each entry in `collective::kinds` gives a blocking call on [`Endpoint`], one that
//! gives a [`Request`], one on [`Scope`] that only starts it, and a future on [`AsyncEndpoint`].

use bytemuck::Pod;

use super::request::Kept;
use super::{AsyncEndpoint, Endpoint, Request, Scope};
use crate::buffer::Region;
use crate::collective::{
    self, Call, Extra, ItemType, Kind, Operator, Turn, attempt, mean, room, with_kinds,
};
use crate::engine::Engine;
use crate::engine::schedule::Itemwise;
use crate::op::Float;
use crate::{Group, Rank, Result, Status, Ticket};

/// # Safety
/// Both stay borrowed until the call has ended.
#[inline(always)]
unsafe fn call<'a, T: Pod>(
    kind: Kind,
    input: &[T],
    output: &mut [T],
    operator: Operator,
) -> Call<'a> {
    // SAFETY: the caller's promise. One is exclusive, so they do not overlap.
    unsafe { Call::new(kind, Region::of(input), Region::of_mut(output), size_of::<T>()) }
        .of(ItemType::of::<T>(), operator)
}

/// Each part in brackets may be left out.
macro_rules! collectives {
    ([$(
        $kind:ident $(($operation:ident))?: $extents:expr => $plan:expr,
        {$($(#[$doc:meta])* fn $name:ident, $start:ident $parameters:tt;)*}
    )*] $($others:tt)*) => {
        collectives!(@calls $($($(#[$doc])* $kind: fn $name, $start $parameters;)*)*);
    };
    (@calls $(
        $(#[$doc:meta])*
        $kind:ident: fn $name:ident, $start:ident(
            $(root: $root:ident,)?
            $(from: $input:ident $([$sent:ident])?,)?
            into: $output:ident $([$got:ident])?
            $(, by: $combine:ident)?
            $(, mean_of: $float:ident)?
        );
    )*) => {
        /// Every member of a group must start the same collectives in the same order. Members that
        /// disagree on a call, its length, its type of number or its function of [`op`](crate::op) get
        /// [`Error::Invalid`](crate::Error::Invalid). If one has failed or closed, those whose result
        /// depends on it get its error, and their output may hold anything.
        impl Endpoint {$(
            $(#[$doc])*
            #[inline]
            pub fn $name<T: Pod $(+ $float)?>(
                &mut self,
                group: &Group,
                $($root: Rank,)?
                $($input: &[T], $($sent: &[usize],)?)?
                $output: &mut [T],
                $($got: &[usize],)?
                $($combine: impl Fn(T, T) -> T,)?
            ) -> Result<()> {
                let operator = operator!($(by $combine)? $(mean_of $float)?);
                // SAFETY: the buffers are borrowed until this returns, and the call ends before that.
                let call = unsafe { call(Kind::$kind, or!($($input,)? &[]), $output, operator) };
                let call = call$(.rooted($root))?.counted(or!($($($sent,)?)? &[]), or!($($got,)? &[]));
                $(let $combine = Itemwise::new($combine);)?
                let extra = or!($(Extra::Operation(&$combine),)? extra!($(mean_of $float)?));
                collective::run(&mut self.handle, group, &call, extra)
            }
        )*}

        /// These collectives own their vectors. The output is the request's [`buffer`](Request::buffer),
        /// and [`into_buffers`](Request::into_buffers) gives the input back too. Any error comes when the
        /// request is waited for. They cannot be cancelled, and go on if the request is dropped.
        ///
        /// ```
        /// # let mut ep = nearwire::Endpoint::from_env()?;
        /// let mut request = ep.start_allreduce(&ep.world(), vec![1u32; 3], nearwire::op::sum);
        /// ep.wait(&mut request)?;
        /// assert_eq!(request.into_buffer(), Some(vec![ep.size(); 3]));
        /// # Ok::<(), nearwire::Error>(())
        /// ```
        impl Endpoint {$(
            #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), ").")]
            pub fn $start<T: Pod + Send $(+ $float)?>(
                &mut self,
                group: &Group,
                $($root: Rank,)?
                $($input: Vec<T>, $($sent: &[usize],)?)?
                mut $output: Vec<T>,
                $($got: &[usize],)?
                $($combine: impl Fn(T, T) -> T + Send + 'static,)?
            ) -> Request<T> {
                let operator = operator!($(by $combine)? $(mean_of $float)?);
                // SAFETY: the request keeps the vectors alive and hidden until the call has ended.
                let call = unsafe { call(Kind::$kind, or!($(&$input,)? &[]), &mut $output, operator) };
                let call = call$(.rooted($root))?.counted(or!($($($sent,)?)? &[]), or!($($got,)? &[]));
                let extra = extra!($(by $combine)? $(mean_of $float)?);
                self.start_owned(group, &call, extra, $output)$(.keeping(Kept::Input($input)))?
            }
        )*}

        /// Several collectives may be under way at once, in one group or in many. They move on whenever
        /// the endpoint is polled, and cannot be cancelled. If the scope's body fails, this rank leaves
        /// them, and the members that depend on it get [`Error::Withdrawn`](crate::Error::Withdrawn).
        impl<'buffers> Scope<'_, 'buffers> {$(
            #[doc = concat!("Starts an [`Endpoint::", stringify!($name), "`].")]
            pub fn $name<T: Pod $(+ $float)?>(
                &mut self,
                group: &Group,
                $($root: Rank,)?
                $($input: &'buffers [T], $($sent: &[usize],)?)?
                $output: &'buffers mut [T],
                $($got: &[usize],)?
                $($combine: impl Fn(T, T) -> T + Send + 'buffers,)?
            ) -> Result<Ticket> {
                let operator = operator!($(by $combine)? $(mean_of $float)?);
                // SAFETY: the buffers are borrowed for longer than the scope, which ends the call.
                let call = unsafe { call(Kind::$kind, or!($($input,)? &[]), $output, operator) };
                let call = call$(.rooted($root))?.counted(or!($($($sent,)?)? &[]), or!($($got,)? &[]));
                let extra = extra!($(by $combine)? $(mean_of $float)?);
                self.start_collective(group, &call, extra)
            }
        )*}

        impl AsyncEndpoint {$(
            #[doc = concat!("As [`Endpoint::", stringify!($name), "`], and gives the vectors back.")]
            #[allow(unused_parens, reason = "most have two vectors, and some have one")]
            pub fn $name<T: Pod + Send $(+ $float)?>(
                &self,
                group: &Group,
                $($root: Rank,)?
                $($input: Vec<T>, $($sent: &[usize],)?)?
                $output: Vec<T>,
                $($got: &[usize],)?
                $($combine: impl Fn(T, T) -> T + Send + 'static,)?
            ) -> impl Future<Output = Result<($(vector!($input),)? Vec<T>)>> + Send {
                let post = |engine: &mut Engine, ($($input,)? $output): &mut ($(vector!($input),)? Vec<T>)| {
                    let operator = operator!($(by $combine)? $(mean_of $float)?);
                    // SAFETY: a started operation keeps its vectors alive and hidden until it ends.
                    let call = unsafe { call(Kind::$kind, or!($($input,)? &[]), $output, operator) };
                    let call = call$(.rooted($root))?.counted(or!($($($sent,)?)? &[]), or!($($got,)? &[]));
                    let extra = extra!($(by $combine)? $(mean_of $float)?);
                    // SAFETY: any thread may use `extra`, which borrows nothing.
                    unsafe { collective::start(engine, group, &call, extra) }
                };
                self.start(size_of_val(&$output[..]), ($($input,)? $output), post, |vectors, _| vectors)
            }
        )*}
    };
}

/// The first of its arguments.
macro_rules! or {
    ($first:expr $(, $default:expr)?) => {
        $first
    };
}

/// The name of a call's operation.
macro_rules! operator {
    () => {
        Operator::Unknown
    };
    (by $combine:ident) => {
        Operator::of(&$combine)
    };
    (mean_of $float:ident) => {
        Operator::Mean
    };
}

/// A call's operation, in a form that any thread may use.
macro_rules! extra {
    () => {
        Extra::Nothing
    };
    (by $combine:ident) => {
        Extra::OwnedOperation(Box::new(Itemwise::new($combine)))
    };
    (mean_of $float:ident) => {
        Extra::Operation(mean::<T>())
    };
}

/// The type of the argument that is named.
macro_rules! vector {
    ($name:ident) => {
        Vec<T>
    };
}

with_kinds!(collectives);

impl Endpoint {
    /// Returns once every member of `group` has called it.
    #[inline]
    pub fn barrier(&mut self, group: &Group) -> Result<()> {
        collective::run(&mut self.handle, group, &Call::empty(Kind::Barrier, 1), Extra::Nothing)
    }

    /// As [`allgather_into`](Self::allgather_into) a new vector.
    pub fn allgather<T: Pod>(&mut self, group: &Group, data: &[T]) -> Result<Vec<T>> {
        let mut all = attempt(&mut self.handle, group, |_| room_for_all(group, data))?;
        self.allgather_into(group, data, &mut all).map(|()| all)
    }

    /// Starts a [`barrier`](Self::barrier). The request's buffer is empty.
    pub fn start_barrier(&mut self, group: &Group) -> Request<u8> {
        self.start_owned(group, &Call::empty(Kind::Barrier, 1), Extra::Nothing, Vec::new())
    }

    /// Starts an [`allgather`](Self::allgather), whose new vector is the request's buffer.
    pub fn start_allgather<T: Pod + Send>(&mut self, group: &Group, data: Vec<T>) -> Request<T> {
        match attempt(&mut self.handle, group, |_| room_for_all(group, &data)) {
            Ok(all) => self.start_allgather_into(group, data, all),
            Err(error) => {
                Request::new(&mut self.handle, Err(error), Vec::new()).keeping(Kept::Input(data))
            }
        }
    }

    fn start_owned<T: Pod + Send>(
        &mut self,
        group: &Group,
        call: &Call<'_>,
        extra: Extra<'static>,
        output: Vec<T>,
    ) -> Request<T> {
        // SAFETY: any thread may use `extra`, which borrows nothing.
        let id =
            self.handle.with(|engine| unsafe { collective::start(engine, group, call, extra) });
        Request::new(&mut self.handle, id.and_then(|id| Ok((id?, Status::default()))), output)
    }
}

impl AsyncEndpoint {
    /// As [`Endpoint::barrier`].
    pub fn barrier(&self, group: &Group) -> impl Future<Output = Result<()>> + Send {
        let call = Call::empty(Kind::Barrier, 1);
        // SAFETY: there is nothing extra.
        let post =
            |it: &mut _, _: &mut _| unsafe { collective::start(it, group, &call, Extra::Nothing) };
        self.start(0, (), post, |(), _| ())
    }

    /// As [`Endpoint::allgather`].
    pub fn allgather<T: Pod + Send>(
        &self,
        group: &Group,
        data: Vec<T>,
    ) -> impl Future<Output = Result<Vec<T>>> + Send {
        let post = |engine: &mut Engine, (data, all): &mut (Vec<T>, Vec<T>)| {
            let forfeit = |_: &_| Turn::next_in(group).forfeit(engine, group, None);
            *all = room_for_all(group, data).inspect_err(forfeit)?;
            // SAFETY: a started operation keeps its vectors alive and hidden until it ends.
            unsafe {
                collective::start(
                    engine,
                    group,
                    &call(Kind::Allgather, data, all, Operator::Unknown),
                    Extra::Nothing,
                )
            }
        };
        let len = size_of_val(&data[..]).saturating_mul(group.members().len());
        self.start(len, (data, Vec::new()), post, |(_, all), _| all)
    }
}

impl<'buffers> Scope<'_, 'buffers> {
    /// Starts an [`Endpoint::barrier`].
    pub fn barrier(&mut self, group: &Group) -> Result<Ticket> {
        self.start_collective(group, &Call::empty(Kind::Barrier, 1), Extra::Nothing)
    }

    pub(super) fn start_collective(
        &mut self,
        group: &Group,
        call: &Call<'_>,
        extra: Extra<'buffers>,
    ) -> Result<Ticket> {
        let handle = &mut self.endpoint.handle;
        // SAFETY: any thread may use `extra`, and its borrows outlive the scope, which ends the call.
        let id =
            handle.with(|engine| unsafe { collective::start(engine, group, call, extra) })??;
        Ok(self.enlist(id, Status::default()))
    }
}

fn room_for_all<T: Pod>(group: &Group, block: &[T]) -> Result<Vec<T>> {
    room(block.len().saturating_mul(group.members().len()))
}
