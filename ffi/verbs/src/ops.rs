//! Finds out where a libibverbs has each op in `verbs_context_ops`, the table of a provider's functions.
//!
//! rdma-core keeps the table in alphabetical order, so a new op moves the later ones, and it has
//! done that without changing the private ABI number. So no release is known by its number. A scratch
//! context gets a table of [`markers`], and the public interface shows which one each op has become.
//!
//! That also vouches for the ops' signatures. The public pointers are called by inline code in old
//! programs, and `verbs_set_ops` promises to leave a `_compat_` pointer null if its op ever changes.

use std::cell::Cell;
use std::mem::offset_of;

use crate::{
    ContextOps, ibv_close_device, ibv_context, ibv_context_ops, ibv_cq_init_attr_ex,
    ibv_query_port_speed, verbs_context_tail,
};

/// The private ABI numbers that are looked for: the N of `verbs_register_driver_N`.
pub const ABIS: std::ops::Range<u32> = 34..256;

/// More slots than any library reads.
pub const TABLE_LEN: usize = 256;

/// Where a function pointer lies, in bytes from the `ibv_context`.
macro_rules! place {
    (ops.$field:ident) => {
        (offset_of!(ibv_context, ops) + offset_of!(ibv_context_ops, $field)) as isize
    };
    ($field:ident) => {
        offset_of!(verbs_context_tail, $field) as isize
            - offset_of!(verbs_context_tail, context) as isize
    };
}

/// The ops that `verbs_set_ops` copies to where they can be seen.
const VISIBLE: &[(&str, isize)] = &[
    ("advise_mr", place!(advise_mr)),
    ("alloc_mw", place!(ops.alloc_mw)),
    ("alloc_parent_domain", place!(alloc_parent_domain)),
    ("alloc_pd", place!(ops._compat_alloc_pd)),
    ("alloc_td", place!(alloc_td)),
    ("attach_mcast", place!(ops._compat_attach_mcast)),
    ("bind_mw", place!(ops.bind_mw)),
    ("close_xrcd", place!(close_xrcd)),
    ("create_ah", place!(ops._compat_create_ah)),
    ("create_cq", place!(ops._compat_create_cq)),
    ("create_qp", place!(ops._compat_create_qp)),
    ("create_qp_ex", place!(create_qp_ex)),
    ("create_srq", place!(ops._compat_create_srq)),
    ("create_srq_ex", place!(create_srq_ex)),
    ("dealloc_mw", place!(ops.dealloc_mw)),
    ("dealloc_pd", place!(ops._compat_dealloc_pd)),
    ("dealloc_td", place!(dealloc_td)),
    ("dereg_mr", place!(ops._compat_dereg_mr)),
    ("destroy_ah", place!(ops._compat_destroy_ah)),
    ("destroy_cq", place!(ops._compat_destroy_cq)),
    ("destroy_qp", place!(ops._compat_destroy_qp)),
    ("destroy_srq", place!(ops._compat_destroy_srq)),
    ("detach_mcast", place!(ops._compat_detach_mcast)),
    ("get_srq_num", place!(get_srq_num)),
    ("modify_cq", place!(modify_cq)),
    ("modify_qp", place!(ops._compat_modify_qp)),
    ("modify_qp_rate_limit", place!(modify_qp_rate_limit)),
    ("modify_srq", place!(ops._compat_modify_srq)),
    ("open_qp", place!(open_qp)),
    ("open_xrcd", place!(open_xrcd)),
    ("poll_cq", place!(ops.poll_cq)),
    ("post_recv", place!(ops.post_recv)),
    ("post_send", place!(ops.post_send)),
    ("post_srq_recv", place!(ops.post_srq_recv)),
    ("query_device_ex", place!(query_device_ex)),
    ("query_qp", place!(ops._compat_query_qp)),
    ("query_rt_values", place!(query_rt_values)),
    ("query_srq", place!(ops._compat_query_srq)),
    ("reg_mr", place!(ops._compat_reg_mr)),
    ("req_notify_cq", place!(ops.req_notify_cq)),
    ("rereg_mr", place!(ops._compat_rereg_mr)),
    ("resize_cq", place!(ops._compat_resize_cq)),
];

/// This op came with rdma-core 62. A library that lacks its function has no slot for it.
const QUERY_PORT_SPEED: &str = "query_port_speed";

thread_local! {
    static CALLED: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Stands for any op, and returns 0 or null.
extern "C" fn marker<const HIGH: usize, const LOW: usize>() -> usize {
    CALLED.set(Some(16 * HIGH + LOW));
    0
}

/// A table in which each slot has a function of its own.
pub fn markers() -> [usize; TABLE_LEN] {
    macro_rules! square {
        ($($high:literal)*) => {
            [$(square!($high: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)),*]
        };
        ($high:literal: $($low:literal)*) => {
            [$(marker::<$high, $low> as extern "C" fn() -> usize),*]
        };
    }
    let all = square!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    std::array::from_fn(|slot| all[slot / 16][slot % 16] as usize)
}

/// The slot of each op that can be found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout(Vec<(&'static str, usize)>);

impl Layout {
    /// Fails with the name of an op that has no slot of its own.
    ///
    /// # Safety
    /// The context must be open, and have [`markers`] as its ops. The functions must be its library's.
    pub unsafe fn probe(
        context: *mut ibv_context,
        close: ibv_close_device,
        query_port_speed: Option<ibv_query_port_speed>,
    ) -> Result<Self, &'static str> {
        let markers = markers();
        // SAFETY: each place lies inside the public structures, which have them since rdma-core 39.
        let word = |place| unsafe { context.byte_offset(place).cast::<usize>().read() };
        let slot_at = |place| markers.iter().position(|&marker| marker == word(place));
        let mut found: Vec<_> = VISIBLE.iter().map(|&(op, place)| (op, slot_at(place))).collect();
        // SAFETY: both fields lie inside the public structures. Each call checks its arguments and
        // goes on to a marker.
        unsafe {
            let tail = context.byte_sub(offset_of!(verbs_context_tail, context));
            let tail = tail.cast::<verbs_context_tail>();
            let mut attr = ibv_cq_init_attr_ex { cqe: 1, ..Default::default() };
            (*tail).create_cq_ex.map(|create| create(context, &mut attr));
            found.push(("create_cq_ex", CALLED.take()));
            (*tail).query_port.map(|query| query(context, 1, &mut Default::default(), 0));
            found.push(("query_port", CALLED.take()));
            if let Some(query) = query_port_speed {
                query(context, 1, &mut 0);
                found.push((QUERY_PORT_SPEED, CALLED.take()));
            }
            close(context);
            found.push(("free_context", CALLED.take()));
        }
        Self::of(found)
    }

    fn of(found: Vec<(&'static str, Option<usize>)>) -> Result<Self, &'static str> {
        let mut slots = Vec::new();
        for (op, slot) in found {
            let is_free = |slot: &usize| slots.iter().all(|(_, taken)| taken != slot);
            slots.push((op, slot.filter(is_free).ok_or(op)?));
        }
        Ok(Self(slots))
    }

    /// Makes the table for `verbs_set_ops`.
    pub fn table(&self, ops: &ContextOps) -> [usize; TABLE_LEN] {
        self.place(&ops.entries())
    }

    /// Panics on an op that is not probed.
    fn place(&self, functions: &[(&str, usize)]) -> [usize; TABLE_LEN] {
        let mut table = [0; TABLE_LEN];
        for &(op, address) in functions {
            match self.0.iter().find(|(name, _)| *name == op) {
                Some(&(_, slot)) => table[slot] = address,
                None => assert_eq!(op, QUERY_PORT_SPEED, "an op is not probed"),
            }
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_op_that_is_missing_or_shares_a_slot_is_named() {
        assert_eq!(Layout::of(vec![("a", Some(1)), ("b", None)]), Err("b"));
        assert_eq!(Layout::of(vec![("a", Some(1)), ("b", Some(1))]), Err("b"));
        let table = Layout::of(vec![("a", Some(2)), ("b", Some(1))]).unwrap().place(&[("a", 7)]);
        assert_eq!(table[..4], [0, 0, 7, 0]);
    }

    #[test]
    fn each_marker_tells_its_slot() {
        for (slot, address) in markers().into_iter().enumerate() {
            // SAFETY: it is the address of such a function.
            let marker = unsafe { std::mem::transmute::<usize, extern "C" fn() -> usize>(address) };
            assert_eq!((marker(), CALLED.take()), (0, Some(slot)));
        }
    }
}
