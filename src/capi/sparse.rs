//! The sparse exchange, and the inbox that it fills.

use std::ffi::c_void;

use super::collective::{make, nw_start};
use super::envelope::{array, region};
use super::group::nw_group;
use super::handle::nw_endpoint;
use super::result::{nw_result, required};
use crate::collective::{Call, Kind, offers};
use crate::engine::Target;
use crate::{Rank, Result};

/// A message of a sparse exchange.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_parcel {
    /// The member that it is for, or that it has come from.
    pub rank: u32,
    /// Its bytes.
    pub data: *const c_void,
    /// How many there are.
    pub len: usize,
}

/// The parcels that a sparse exchange has received.
pub struct nw_inbox(Vec<(Rank, Vec<u8>)>);

/// A collective that sends `count` parcels, and receives those that any member has for this one.
///
/// It gives an `inbox` whenever it could begin, and otherwise null. Once it has ended, well or not,
/// read that with `nw_inbox_parcel`, and free it with `nw_free_inbox`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_sparse_exchange(
    endpoint: nw_endpoint,
    group: nw_group,
    parcels: *const nw_parcel,
    count: usize,
    mut inbox: Option<&mut *mut nw_inbox>,
    start: Option<&nw_start>,
) -> nw_result {
    inbox.iter_mut().for_each(|inbox| **inbox = std::ptr::null_mut());
    group.enter_collective(endpoint, |handle, group| {
        // SAFETY: the caller has `count` parcels there.
        let (inbox, parcels) =
            (required(inbox, "inbox")?, unsafe { &*array(parcels, count, "parcels")? });
        // SAFETY: the caller leaves the bytes alone until the exchange has ended.
        let message = |it: &nw_parcel| Ok((Rank(it.rank), unsafe { region(it.data, it.len) }?));
        let messages = parcels.iter().map(message).collect::<Result<Vec<_>>>()?;
        *inbox = Box::into_raw(Box::new(nw_inbox(Vec::new())));
        // SAFETY: the box was just made, and the caller leaves it alone until the exchange has ended.
        let offers = offers(group, messages.into_iter(), Target::vector::<u8>(), unsafe {
            &mut (**inbox).0
        });
        make(handle, group, &Call::empty(Kind::SparseExchange, 1), offers, start)
    })
}

/// Gives parcel number `nth`, or returns false if there are no more. They are in the order of their
/// senders, and then as each gave them. The bytes last as long as the inbox.
#[unsafe(no_mangle)]
pub extern "C" fn nw_inbox_parcel(
    inbox: Option<&nw_inbox>,
    nth: usize,
    parcel: Option<&mut nw_parcel>,
) -> bool {
    let Some((sender, bytes)) = inbox.and_then(|inbox| inbox.0.get(nth)) else { return false };
    if let Some(parcel) = parcel {
        *parcel = nw_parcel { rank: sender.0, data: bytes.as_ptr().cast(), len: bytes.len() };
    }
    true
}

/// Frees an inbox whose exchange has ended. It does nothing with null.
#[unsafe(no_mangle)]
pub extern "C" fn nw_free_inbox(inbox: Option<Box<nw_inbox>>) {
    drop(inbox);
}
