//! The methods that send and receive objects.

use nearwire::Rank;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::envelope::{RankArg, SourceArg, TagArg, TagsArg};
use crate::group::Group;
use crate::messages::with_status;
use crate::pickle::{Pickled, load, unpickle};
use crate::request::{Keeping, Request, Started};

type Object<'py> = Bound<'py, PyAny>;

fn load_each<'py>(py: Python<'py>, mut all: &[u8], lens: &[usize]) -> PyResult<Object<'py>> {
    let objects =
        lens.iter().map(|&len| load(py, &all.split_off(..len).unwrap_or(&[]).to_vec().into()));
    Ok(PyList::new(py, objects.collect::<PyResult<Vec<_>>>()?)?.into_any())
}

#[pymethods]
impl Group {
    /// Sends any object that can be pickled, for `recv_pickled`.
    fn send_pickled(&self, dest: RankArg, tag: TagArg, obj: &Object<'_>) -> PyResult<()> {
        let (to, data) = (self.group.at(dest.0), Pickled::new(obj)?);
        self.handles.call(obj.py(), |ep| ep.send(to, tag.0, &data.memory))
    }

    /// Receives an object. With `status`, it returns the object and the message's status.
    #[pyo3(signature = (source = SourceArg::Any, tag = TagsArg::ANY, *, status = false))]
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
        let (group, obj) = (&self.group, obj.unwrap_or_else(|| py.None().into_bound(py)));
        let (mut message, is_root) = (Vec::new(), root.0 == group.rank());
        let mut len = [if is_root { Pickled::new(&obj)?.append_to(&mut message) } else { 0 }];
        self.handles.call(py, |ep| {
            ep.broadcast(group, root.0, &mut len)?;
            message.resize(len[0], 0);
            ep.broadcast(group, root.0, &mut message)
        })?;
        if is_root { Ok(obj) } else { load(py, &message.into()) }
    }

    /// Gives `root` a list of every member's `obj`, and the others `None`.
    fn gather_pickled<'py>(
        &self,
        root: RankArg,
        obj: &Object<'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let (all, lens) = self.gather_bytes(Some(root.0), obj)?;
        (root.0 == self.group.rank()).then(|| load_each(obj.py(), &all, &lens)).transpose()
    }

    /// Gives every member a list of every member's `obj`.
    fn allgather_pickled<'py>(&self, obj: &Object<'py>) -> PyResult<Object<'py>> {
        let (all, lens) = self.gather_bytes(None, obj)?;
        load_each(obj.py(), &all, &lens)
    }

    /// Gives each member its own of the `objs` of `root`.
    #[pyo3(signature = (root, objs = None))]
    fn scatter_pickled<'py>(
        &self,
        py: Python<'py>,
        root: RankArg,
        objs: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (group, mut all, mut lens) = (&self.group, Vec::new(), Vec::new());
        if let Some(objs) = objs.filter(|_| root.0 == group.rank()) {
            for obj in objs.try_iter()? {
                lens.push(Pickled::new(&obj?)?.append_to(&mut all));
            }
        }
        let message = self.handles.call(py, |ep| {
            let mut len = [0];
            ep.scatter(group, root.0, &lens, &mut len)?;
            let mut message = vec![0; len[0]];
            ep.scatterv(group, root.0, &all, &lens, &mut message).map(|()| message)
        })?;
        load(py, &message.into())
    }
}

impl Group {
    /// Every member's pickle and its length, for `root` or else for all.
    fn gather_bytes(
        &self,
        root: Option<Rank>,
        obj: &Object<'_>,
    ) -> PyResult<(Vec<u8>, Vec<usize>)> {
        let (group, mut own) = (&self.group, Vec::new());
        let len = [Pickled::new(obj)?.append_to(&mut own)];
        self.handles.call(obj.py(), |ep| {
            let mut lens = vec![0; group.members().len()];
            match root {
                Some(root) => ep.gather(group, root, &len, &mut lens),
                None => ep.allgather_into(group, &len, &mut lens),
            }?;
            let mut all = vec![0; lens.iter().sum()];
            match root {
                Some(root) => ep.gatherv(group, root, &own, &mut all, &lens),
                None => ep.allgatherv(group, &own, &mut all, &lens),
            }?;
            Ok((all, lens))
        })
    }
}
