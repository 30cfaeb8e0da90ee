//! Finds out where a libibverbs has each op in `verbs_context_ops`, the table of a provider's functions.
//!
//! rdma-core keeps the table in alphabetical order, so a new op moves the later ones, and it has
//! done that without changing the private ABI number. So no release is known by its number. A scratch
//! context gets a table of [`markers`], and the public interface shows which one each op has become.
//!
//! That also vouches for the ops' signatures. The public pointers are called by inline code in old
//! programs, and `verbs_set_ops` promises to leave a `_compat_` pointer null if its op ever changes.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_void};
use std::mem::offset_of;

use crate::{
    ContextOps, MrInitAttr, ibv_context, ibv_context_ops, ibv_cq_init_attr_ex, ibv_dm, ibv_mr,
    ibv_pd, verbs_context_tail,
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
    ("alloc_dm", place!(alloc_dm)),
    ("alloc_mw", place!(ops.alloc_mw)),
    ("alloc_null_mr", place!(alloc_null_mr)),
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
    ("free_dm", place!(free_dm)),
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
    ("reg_dm_mr", place!(reg_dm_mr)),
    ("reg_mr", place!(ops._compat_reg_mr)),
    ("req_notify_cq", place!(ops.req_notify_cq)),
    ("rereg_mr", place!(ops._compat_rereg_mr)),
    ("resize_cq", place!(ops._compat_resize_cq)),
];

/// These ops came with rdma-core 59 and 62. A library that lacks the function has no slot for it.
const LATER: [&str; 3] = ["reg_mr_ex", "dm_export_dmabuf_fd", "query_port_speed"];

/// A public function of the library, as the probe calls it. Each has at most six arguments, all of
/// them integers or pointers, and on the supported architectures those travel in registers.
pub type PublicFunction =
    unsafe extern "C" fn(*const c_void, *mut c_void, *mut u64, usize, usize, usize);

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
    /// The context must be open, and have [`markers`] as its ops. `function` must search its library.
    pub unsafe fn probe(
        context: *mut ibv_context,
        function: impl Fn(&CStr) -> Option<PublicFunction>,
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
        }
        let mut pd = ibv_pd { context, handle: 0 };
        let mut mr = ibv_mr { context, ..Default::default() };
        let mut dm = ibv_dm { context, ..Default::default() };
        let (pd, mr, dm) = ((&raw mut pd).cast(), (&raw mut mr).cast(), (&raw mut dm).cast());
        // The other ops are private, and show by a call of the public function of their name.
        let objects: [(_, *mut c_void); _] = [
            ("dm_export_dmabuf_fd", dm),
            ("import_dm", context.cast()),
            ("import_mr", pd),
            ("import_pd", context.cast()),
            ("query_port_speed", context.cast()),
            ("reg_dmabuf_mr", pd),
            ("reg_mr_ex", pd),
            ("unimport_dm", dm),
            ("unimport_mr", mr),
            ("unimport_pd", pd),
            ("free_context", context.cast()),
        ];
        for (op, object) in objects {
            let name = if op == "free_context" { "close_device" } else { op };
            let Some(call) = CString::new(format!("ibv_{name}")).ok().and_then(|it| function(&it))
            else {
                found.extend((!LATER.contains(&op)).then_some((op, None)));
                continue;
            };
            // Only `ibv_reg_mr_ex` looks at its second argument, and this asks nothing of it.
            let mut attr = MrInitAttr { comp_mask: MrInitAttr::FD, ..Default::default() };
            // SAFETY: the function finds the context by the object, and goes on to a marker.
            unsafe { call(object, (&raw mut attr).cast(), &mut 0, 0, 0, 0) };
            found.push((op, CALLED.take()));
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
                None => assert!(LATER.contains(&op), "{op} is not probed"),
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
