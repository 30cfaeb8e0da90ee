//! `ibv_qp_ex` and the private `verbs_qp` around it, for any release.
//!
//! `ibv_qp_ex` gained `wr_atomic_write` in rdma-core 44 and `wr_flush` in 45. Each moved the
//! `verbs_qp.comp_mask` behind it, which `ibv_qp_to_qp_ex` reads.

use std::ffi::{c_int, c_uint, c_void};

use crate::{ibv_ah, ibv_data_buf, ibv_mw, ibv_mw_bind_info, ibv_qp, ibv_sge};

const VERBS_QP_EX: u32 = 1 << 1;
const TAIL_WORDS: usize = 8;

pub type ibv_qp_to_qp_ex = unsafe extern "C" fn(*mut ibv_qp) -> *mut QpEx;
/// Takes the rkey, the remote address and the eight bytes to write.
pub type WrAtomicWrite = unsafe extern "C" fn(*mut QpEx, u32, u64, *const c_void);
/// Takes the rkey, the remote address, the length, the placement type and the selectivity level.
pub type WrFlush = unsafe extern "C" fn(*mut QpEx, u32, u64, usize, u8, u8);

/// What every QP must start with, extended or not. By default it is not extended.
#[derive(Default)]
#[repr(C)]
pub struct QpEx {
    pub qp_base: ibv_qp,
    pub comp_mask: u64,
    pub wr_id: u64,
    pub wr_flags: c_uint,
    pub wr_atomic_cmp_swp: Option<unsafe extern "C" fn(*mut QpEx, u32, u64, u64, u64)>,
    pub wr_atomic_fetch_add: Option<unsafe extern "C" fn(*mut QpEx, u32, u64, u64)>,
    pub wr_bind_mw:
        Option<unsafe extern "C" fn(*mut QpEx, *mut ibv_mw, u32, *const ibv_mw_bind_info)>,
    pub wr_local_inv: Option<unsafe extern "C" fn(*mut QpEx, u32)>,
    pub wr_rdma_read: Option<unsafe extern "C" fn(*mut QpEx, u32, u64)>,
    pub wr_rdma_write: Option<unsafe extern "C" fn(*mut QpEx, u32, u64)>,
    pub wr_rdma_write_imm: Option<unsafe extern "C" fn(*mut QpEx, u32, u64, u32)>,
    pub wr_send: Option<unsafe extern "C" fn(*mut QpEx)>,
    pub wr_send_imm: Option<unsafe extern "C" fn(*mut QpEx, u32)>,
    pub wr_send_inv: Option<unsafe extern "C" fn(*mut QpEx, u32)>,
    pub wr_send_tso: Option<unsafe extern "C" fn(*mut QpEx, *mut c_void, u16, u16)>,
    pub wr_set_ud_addr: Option<unsafe extern "C" fn(*mut QpEx, *mut ibv_ah, u32, u32)>,
    pub wr_set_xrc_srqn: Option<unsafe extern "C" fn(*mut QpEx, u32)>,
    pub wr_set_inline_data: Option<unsafe extern "C" fn(*mut QpEx, *mut c_void, usize)>,
    pub wr_set_inline_data_list:
        Option<unsafe extern "C" fn(*mut QpEx, usize, *const ibv_data_buf)>,
    pub wr_set_sge: Option<unsafe extern "C" fn(*mut QpEx, u32, u64, u32)>,
    pub wr_set_sge_list: Option<unsafe extern "C" fn(*mut QpEx, usize, *const ibv_sge)>,
    pub wr_start: Option<unsafe extern "C" fn(*mut QpEx)>,
    pub wr_complete: Option<unsafe extern "C" fn(*mut QpEx) -> c_int>,
    pub wr_abort: Option<unsafe extern "C" fn(*mut QpEx)>,
    /// The later functions, then the rest of `verbs_qp`. Set by [`Self::extend`].
    pub tail: [usize; TAIL_WORDS],
}

/// How many functions the running library has behind `wr_abort`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QpExLayout(usize);

impl QpExLayout {
    /// Finds the word that makes the library take a QP for an extended one.
    ///
    /// # Safety
    /// `to_qp_ex` must be the library's `ibv_qp_to_qp_ex`.
    pub unsafe fn probe(to_qp_ex: ibv_qp_to_qp_ex) -> Option<Self> {
        (0..TAIL_WORDS - 1).map(Self).find(|&layout| {
            // A second QP, all zero, is there for a library that looks beyond the first.
            let mut qps = [QpEx::default(), QpEx::default()];
            qps[0].extend(layout, None, None);
            // SAFETY: the function only reads the mask.
            !unsafe { to_qp_ex(qps.as_mut_ptr().cast()) }.is_null()
        })
    }

    pub fn has_atomic_write(self) -> bool {
        self.0 >= 1
    }

    pub fn has_flush(self) -> bool {
        self.0 >= 2
    }
}

impl QpEx {
    /// Makes `ibv_qp_to_qp_ex` accept this QP, and sets the later functions that the library has.
    pub fn extend(
        &mut self,
        layout: QpExLayout,
        atomic_write: Option<WrAtomicWrite>,
        flush: Option<WrFlush>,
    ) {
        if layout.has_atomic_write() {
            self.tail[0] = atomic_write.map_or(0, |function| function as usize);
        }
        if layout.has_flush() {
            self.tail[1] = flush.map_or(0, |function| function as usize);
        }
        let mut word = [0; size_of::<usize>()];
        word[..4].copy_from_slice(&VERBS_QP_EX.to_ne_bytes());
        self.tail[layout.0] = usize::from_ne_bytes(word);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    unsafe extern "C" fn library<const LATER: usize>(qp: *mut ibv_qp) -> *mut QpEx {
        let offset = std::mem::offset_of!(QpEx, tail) + LATER * size_of::<usize>();
        // SAFETY: the probe passes room for two QPs.
        let mask = unsafe { qp.byte_add(offset).cast::<u32>().read() };
        if mask & VERBS_QP_EX == 0 { std::ptr::null_mut() } else { qp.cast() }
    }

    #[test]
    fn the_mask_is_found_wherever_a_release_has_it() {
        let libraries = [library::<0>, library::<1>, library::<2>, library::<9>];
        // SAFETY: each behaves as `ibv_qp_to_qp_ex` does.
        let found = libraries.map(|library| unsafe { QpExLayout::probe(library) });
        assert_eq!(found, [Some(QpExLayout(0)), Some(QpExLayout(1)), Some(QpExLayout(2)), None]);
    }
}
