//! The local memory that a send WQE names.

use uhca_hal::{Memory, Pieces};

use super::Wqe;
use crate::keys::Access;
use crate::qp::{Common, QpContext};
use crate::{Data, Opcode, SendRequest, Status};

#[inline]
fn needs(opcode: &Opcode) -> Access {
    if opcode.scatters() { Access::LOCAL_WRITE } else { Access::empty() }
}

/// The local memory of a request. It is checked anew for each burst, since a region may have
/// been deregistered in between.
pub(super) fn memory_of<'a>(
    qp: &QpContext,
    wqe: &'a Wqe,
    common: &mut Common,
) -> Result<Pieces<'a>, Status> {
    let request = &wqe.request;
    match &request.data {
        Data::Inline(bytes) => Ok(Pieces::from_slice(&[Memory::of(bytes)])),
        Data::Sges(sges) => {
            let needs = needs(&request.opcode);
            let pieces = common.checker.local((qp.number, request.id), qp.init.pd, sges, needs);
            pieces.map_err(|_| Status::LocalProtection)
        }
    }
}

/// The fast path of [`memory_of`], for memory that is in one piece and passes its checks.
#[inline(always)]
pub(super) fn only_memory_of<'a>(
    qp: &QpContext,
    request: &'a SendRequest,
    common: &mut Common,
) -> Option<Memory<'a>> {
    match &request.data {
        Data::Inline(bytes) => Some(Memory::of(bytes)),
        Data::Sges(sges) => common.checker.only_entry(qp.init.pd, sges, needs(&request.opcode)),
    }
}
