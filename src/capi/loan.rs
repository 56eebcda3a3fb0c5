//! Memory that nearwire lends to the program: loans to fill, and views to read. A table owns it
//! meanwhile, since it may outlive its endpoint.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use super::envelope::{conclude, nw_address, nw_match, nw_status, select};
use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_ERR_HANDLE, NW_OK};
use super::result::{explain, guard, required};
use crate::Status;
use crate::engine::{Handle, Held, Target};
use crate::transport::Block;

/// A loan, to be filled and sent; or a view of a message, to be read only.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_memory {
    /// The bytes, aligned as by malloc.
    pub data: *mut c_void,
    /// How many there are.
    pub len: usize,
    /// The handle. Zero is null.
    pub id: u64,
}

/// Takes `len` bytes of shared memory, which a local peer can read in place. If the pool is full
/// this waits, or without `wait` returns `NW_ERR_POOL_EXHAUSTED`.
#[unsafe(no_mangle)]
pub extern "C" fn nw_loan(
    endpoint: nw_endpoint,
    len: usize,
    wait: bool,
    loan: Option<&mut nw_memory>,
) -> nw_result {
    endpoint.enter(|handle| {
        let (out, mut block) = (required(loan, "loan")?, handle.lend(len, wait)?);
        *out = nw_memory::new(block.bytes_mut(), Lent::Loan(block));
        Ok(NW_OK)
    })
}

/// Sends all of a loan and gives it up, even if the send fails.
#[unsafe(no_mangle)]
pub extern "C" fn nw_send_loan(
    endpoint: nw_endpoint,
    to: nw_address,
    loan: nw_memory,
) -> nw_result {
    endpoint.enter(|handle| {
        let Some(Lent::Loan(loan)) = loan.take(|lent| matches!(lent, Lent::Loan(_))) else {
            return Ok(explain(NW_ERR_HANDLE, "the loan is null, sent, released, or a view"));
        };
        handle.send_loan(&to.resolve(handle)?, loan).map(|()| NW_OK)
    })
}

/// Receives a message of any length as a view: in place if it is a local peer's loan, and
/// otherwise as a copy.
#[unsafe(no_mangle)]
pub extern "C" fn nw_recv_view(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    view: Option<&mut nw_memory>,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|handle| {
        let view = required(view, "view")?;
        *view = nw_memory::NULL;
        let received = handle.recv_held(&select(from, handle)?, Target::view::<u8>());
        Ok(conclude(received.map(|received| view.show(received)), status))
    })
}

/// Gives back a view, or a loan that was not sent. Both may outlive their endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn nw_release(memory: nw_memory) -> nw_result {
    guard(|| match memory.take(|_| true) {
        Some(_) => Ok(NW_OK),
        None => Ok(explain(NW_ERR_HANDLE, "the memory is null, sent, or already released")),
    })
}

enum Lent {
    Loan(Block),
    View { _kept: Box<dyn Send> },
}

static LENT: Mutex<BTreeMap<u64, Lent>> = Mutex::new(BTreeMap::new());

impl nw_memory {
    pub(super) const NULL: Self = Self { data: std::ptr::null_mut(), len: 0, id: 0 };

    /// Makes this the handle of a view. Even that of an empty message has to be released.
    pub(super) fn show(&mut self, (held, status): (Held, Status)) -> Status {
        *self = Self::view(held);
        status
    }

    fn view(held: Held) -> Self {
        if let Held::Block(block) = held {
            return Self::new(
                std::ptr::from_ref(block.bytes()).cast_mut(),
                Lent::View { _kept: Box::new(block) },
            );
        }
        let mut bytes = held.into_vec::<u8>();
        Self::new(&mut bytes[..], Lent::View { _kept: Box::new(bytes) })
    }

    fn new(bytes: *mut [u8], owner: Lent) -> Self {
        let id = Handle::fresh_number();
        LENT.lock().unwrap_or_else(PoisonError::into_inner).insert(id, owner);
        Self { data: bytes.cast(), len: bytes.len(), id }
    }

    fn take(self, wanted: impl Fn(&Lent) -> bool) -> Option<Lent> {
        let mut all = LENT.lock().unwrap_or_else(PoisonError::into_inner);
        all.get(&self.id).is_some_and(wanted).then(|| all.remove(&self.id))?
    }
}
