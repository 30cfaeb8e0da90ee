//! The memory that a peer's request names, and the checks that it passes.

use uhca_hal::{Fault, Memory};
use uhca_wire::{Feth, QpType, Reth};

use super::{Rejection, require};
use crate::keys::Access;
use crate::limits;
use crate::qp::{Common, QpContext};
use crate::staging::MAX_STAGED;

/// The most reads and atomics that may be outstanding. Hardware keeps it as a power of two.
pub(super) fn rd_atomic_limit(qp: &QpContext) -> usize {
    match usize::from(qp.attributes.max_dest_rd_atomic) {
        0 => 0,
        limit => limit.next_power_of_two(),
    }
}

pub(super) fn update_word(
    qp: &QpContext,
    reth: &Reth,
    needs: Access,
    change: impl Fn(u64) -> u64,
    common: &mut Common,
) -> Result<u64, Rejection> {
    const MISALIGNED: &str = "the address of an atomic is not a multiple of 8";
    require(reth.address.is_multiple_of(8), MISALIGNED)?;
    let word = remote_memory(qp, reth, needs, common)?;
    require(word.address().is_multiple_of(8), MISALIGNED)?;
    word.update_word(&change).map_err(|fault| unmapped(qp, reth, fault))
}

/// Checks the rights for each type of placement, and the range unless the whole region is meant.
pub(super) fn check_flush(
    qp: &QpContext,
    feth: Feth,
    reth: &Reth,
    common: &mut Common,
) -> Result<(), Rejection> {
    require(feth.is_defined(), "the flush has a reserved placement type or selectivity level")?;
    let mut needs = Access::empty();
    needs.set(Access::FLUSH_GLOBAL, feth.placement & Feth::GLOBAL != 0);
    needs.set(Access::FLUSH_PERSISTENT, feth.placement & Feth::PERSISTENT != 0);
    let mut range = *reth;
    if feth.selectivity == Feth::REGION {
        // The first byte stands for all of them.
        let region = common.checker.keys.region(reth.rkey);
        range.address = region.map_or(reth.address, |region| region.iova);
        range.len = 1;
    }
    remote_memory(qp, &range, needs, common).map(drop)
}

/// The memory of a short access that passes its checks, if staging would spare it a system call.
#[inline(always)]
pub(super) fn memory_to_stage(
    qp: &QpContext,
    reth: &Reth,
    needs: Access,
    common: &mut Common,
) -> Option<Memory<'static>> {
    if qp.init.qp_type != QpType::Rc || !(1..=MAX_STAGED).contains(&(reth.len as usize)) {
        return None;
    }
    let region = common.checker.region(reth.rkey)?;
    let is_open =
        region.pd == qp.responder_pd && (region.access & qp.attributes.access).contains(needs);
    let memory = region.slice(reth.address, reth.len.into())?.guarded();
    (is_open && memory.is_guarded()).then_some(memory)
}

/// The memory that a request names, if both the queue pair and the key give the right.
pub(super) fn remote_memory(
    qp: &QpContext,
    reth: &Reth,
    needs: Access,
    common: &mut Common,
) -> Result<Memory<'static>, Rejection> {
    require(
        qp.attributes.access.contains(needs),
        "the QP's access flags do not allow the operation",
    )?;
    require(reth.len <= limits::MAX_MESSAGE, "the DMA length is above max_msg_sz")?;
    common.checker.remote(qp.number, qp.responder_pd, reth, needs).map_err(|_| Rejection::Access)
}

#[cold]
pub(super) fn unmapped(
    qp: &QpContext,
    Reth { address, rkey, len }: &Reth,
    fault: Fault,
) -> Rejection {
    if fault == Fault::Withdrawn {
        return Rejection::Lost;
    }
    let qpn = qp.number;
    let end = address.wrapping_add((*len).into());
    log::warn!(
        "QP {qpn}, a request of its peer: {address:#x}..{end:#x} in region {rkey:#x}: {fault}"
    );
    Rejection::Access
}
