//! Reductions whose operation runs outside the engine, because it may take locks or make calls.
//!
//! Such a run has no operation. It stops wherever it would combine, and its blocking call does that.

use super::Operands;
use crate::engine::Handle;
use crate::{Error, Result};

/// Combines a left and a right operand, and gives the result.
pub(crate) type Outside<'a> = dyn FnMut(&mut Handle, [&[u8]; 2]) -> Result<Vec<u8>> + 'a;

impl Handle {
    /// Makes the combination at which a blocking call's run has stopped. Returns whether there was one.
    /// If it fails, so does the run, which goes on to tell the other members.
    #[cold]
    pub(super) fn combine_outside(
        &mut self,
        key: usize,
        combine: &mut Outside<'_>,
    ) -> Result<bool> {
        let postponed = self.with(|it| it.schedules.table[key].run.as_mut()?.take_postponed())?;
        let Some(Operands { left, right, into, len }) = postponed else { return Ok(false) };
        if len == 0 {
            return Ok(true);
        }
        // SAFETY: the run has checked the spans, and no message writes to them. Only this call can
        // advance or end the run, so its memory stays as it is.
        let operands = [left, right].map(|it| unsafe { std::slice::from_raw_parts(it, len) });
        let error = match combine(self, operands) {
            Ok(result) if result.len() == len => {
                // SAFETY: as above, and the operands are no longer borrowed.
                unsafe { into.copy_from_nonoverlapping(result.as_ptr(), len) };
                return Ok(true);
            }
            Ok(_) => Error::invalid("an operation's result must be as long as its operands"),
            Err(error) => error,
        };
        self.with(|it| it.schedules.table[key].run.as_mut().map(|run| run.fail(error)))?;
        Ok(true)
    }
}
