//! The methods that send and receive objects.

use nearwire::Rank;
use nearwire::raw::Collective;
use pyo3::prelude::*;

use crate::envelope::{RankArg, SourceArg, TagArg, TagsArg};
use crate::group::Group;
use crate::messages::with_status;
use crate::pickle::{Parts, Pickled, load, unpickle};
use crate::request::{Keeping, Request, Started};

type Object<'py> = Bound<'py, PyAny>;

#[pymethods]
impl Group {
    /// Sends any object that can be pickled, for `recv_pickled`.
    fn send_pickled(&self, dest: RankArg, tag: TagArg, obj: &Object<'_>) -> PyResult<()> {
        let (to, data) = (self.group.at(dest.0), Pickled::new(obj)?);
        self.handles.call(obj.py(), |ep| ep.send(to, tag.0, &data.memory))
    }

    /// Receives an object. With `status`, it returns the object and the message's status.
    #[pyo3(signature = (source = SourceArg::Any, tag = TagsArg::ANY, *, status = false))]
    #[pyo3(text_signature = "($self, source=None, tag=None, *, status=False)")]
    fn recv_pickled<'py>(
        &self,
        py: Python<'py>,
        source: SourceArg,
        tag: TagsArg,
        status: bool,
    ) -> PyResult<Object<'py>> {
        let from = source.within(&self.group);
        let (message, received) = self.handles.call(py, |ep| ep.recv_vec(from, tag.0))?;
        with_status(unpickle(py, &message.into(), received)?, status.then_some(received))
    }

    /// Starts a `send_pickled`. Leave the object's arrays alone until the request has finished.
    fn start_send_pickled<'py>(
        &self,
        dest: RankArg,
        tag: TagArg,
        obj: &Object<'py>,
    ) -> Started<'py> {
        let (py, to, data) = (obj.py(), self.group.at(dest.0), Pickled::new(obj)?);
        // SAFETY: the request keeps the pickle.
        let started = unsafe { self.start(py, |scope| scope.send(to, tag.0, &data.memory)) }?;
        Request::of(py, self, started, Keeping::SendPickled { _pickle: Box::new(data) })
    }

    /// Starts a `recv_pickled`, whose object is the request's result.
    #[pyo3(signature = (source = SourceArg::Any, tag = TagsArg::ANY))]
    #[pyo3(text_signature = "($self, source=None, tag=None)")]
    fn start_recv_pickled<'py>(
        &self,
        py: Python<'py>,
        source: SourceArg,
        tag: TagsArg,
    ) -> Started<'py> {
        let from = source.within(&self.group);
        let started = self.handles.call(py, |ep| Ok(ep.start_recv_vec(from, tag.0)))?;
        Request::of(py, self, started, Keeping::ReceivePickled)
    }

    /// Gives every member the `obj` of `root`.
    #[pyo3(signature = (root, obj = None))]
    fn broadcast_pickled<'py>(
        &self,
        py: Python<'py>,
        root: RankArg,
        obj: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let obj = obj.unwrap_or_else(|| py.None().into_bound(py));
        let given = (root.0 == self.group.rank()).then(|| Parts::new(&obj)).transpose()?;
        let mut got = self.exchange(py, Collective::Broadcast, root.0, given.as_slice())?;
        Ok(got.pop().unwrap_or(obj))
    }

    /// Gives `root` a list of every member's `obj`, and the others `None`.
    fn gather_pickled<'py>(
        &self,
        root: RankArg,
        obj: &Object<'py>,
    ) -> PyResult<Option<Vec<Object<'py>>>> {
        let got = self.exchange(obj.py(), Collective::Gather, root.0, &[Parts::new(obj)?])?;
        Ok((root.0 == self.group.rank()).then_some(got))
    }

    /// Gives every member a list of every member's `obj`.
    fn allgather_pickled<'py>(&self, obj: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
        self.exchange(obj.py(), Collective::Allgather, Rank(0), &[Parts::new(obj)?])
    }

    /// Gives each member its own of the `objs` of `root`.
    #[pyo3(signature = (root, objs = None))]
    fn scatter_pickled<'py>(
        &self,
        py: Python<'py>,
        root: RankArg,
        objs: Option<&Object<'py>>,
    ) -> PyResult<Option<Object<'py>>> {
        let given = match objs.filter(|_| root.0 == self.group.rank()) {
            Some(objs) => objs.try_iter()?.map(|obj| Parts::new(&obj?)).collect::<PyResult<_>>()?,
            None => Vec::new(),
        };
        Ok(self.exchange(py, Collective::Scatter, root.0, &given)?.pop())
    }
}

impl Group {
    /// Makes a collective whose blocks are objects.
    fn exchange<'py>(
        &self,
        py: Python<'py>,
        kind: Collective,
        root: Rank,
        given: &[Parts],
    ) -> PyResult<Vec<Object<'py>>> {
        let got = if let [only] = given
            && let Some(pickle) = only.bare()
        {
            self.handles
                .call(py, |ep| ep.collective_of_messages(&self.group, kind, root, &[[pickle]]))
        } else {
            let messages: Vec<_> = given.iter().map(Parts::pieces).collect();
            self.handles
                .call(py, |ep| ep.collective_of_messages(&self.group, kind, root, &messages))
        }?;
        got.into_iter().map(|message| load(py, &message.into())).collect()
    }
}
