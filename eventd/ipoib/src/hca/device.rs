//! An open device, the state of one of its ports, and its events.
//!
//! The device and the objects made on it last as long as the process.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use uhca_verbs::*;
use uhca_wire::Gid;

use super::{library, object, status};
use crate::address::FULL_MEMBER;
use crate::interface::AddressVector;

library!(Verbs, "libibverbs.so.1", "libibverbs1 (Debian) or libibverbs (Fedora)", {
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    fn ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
});

pub struct Device {
    pub name: CString,
    pub port: u8,
    pub(super) verbs: &'static Verbs,
    pub(super) context: NonNull<ibv_context>,
}

pub struct PortState {
    pub is_active: bool,
    pub gid: Gid,
    pub manager: AddressVector,
    pkeys: Vec<u16>,
}

impl PortState {
    /// The entry for a partition, a full member's if there are both.
    pub fn pkey_index(&self, pkey: u16) -> Option<u16> {
        let find = |pkey| self.pkeys.iter().position(|&it| it == pkey);
        find(pkey | FULL_MEMBER).or_else(|| find(pkey & !FULL_MEMBER)).map(|index| index as u16)
    }
}

impl Device {
    /// Opens the first device that the process sees.
    pub fn open(port: u8) -> Result<Self> {
        let verbs = &*Box::leak(Box::new(Verbs::load()?));
        // SAFETY: the list ends in null, and a device has a name.
        let device = unsafe {
            let list =
                object((verbs.ibv_get_device_list)(std::ptr::null_mut()), "ibv_get_device_list")?;
            let first = NonNull::new(list.read()).context("libibverbs lists no device")?.as_ptr();
            let name = CStr::from_ptr((verbs.ibv_get_device_name)(first)).to_owned();
            let context = object((verbs.ibv_open_device)(first), "ibv_open_device")?;
            Self { name, port, verbs, context }
        };
        fcntl(device.event_fd(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(device)
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context stays open.
        unsafe { BorrowedFd::borrow_raw(self.context.as_ref().async_fd) }
    }

    pub fn port_state(&self) -> Result<PortState> {
        let context = self.context.as_ptr();
        let port = self.port;
        let mut attr = ibv_port_attr::default();
        let mut gid = ibv_gid::default();
        // SAFETY: the context is open, and each result has its room.
        unsafe {
            let found = (self.verbs.ibv_query_port)(context, port, &mut attr) == 0;
            ensure!(found, "the HCA has no port {port}; `uhca fabric show` lists its ports");
            status((self.verbs.ibv_query_gid)(context, port, 0, &mut gid), "ibv_query_gid")?;
            let pkey = |index: u16| {
                let mut pkey = 0;
                (self.verbs.ibv_query_pkey)(context, port, index.into(), &mut pkey);
                u16::from_be(pkey)
            };
            Ok(PortState {
                is_active: attr.state == IBV_PORT_ACTIVE,
                gid: Gid(gid.raw),
                manager: AddressVector { lid: attr.sm_lid, sl: attr.sm_sl },
                pkeys: (0..attr.pkey_tbl_len).map(pkey).collect(),
            })
        }
    }

    /// The type of the next event that concerns the device or this port.
    pub fn next_event(&self) -> Option<ibv_event_type> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open. `port_num` is an int, whatever the event.
        unsafe {
            while (self.verbs.ibv_get_async_event)(self.context.as_ptr(), &mut event) == 0 {
                (self.verbs.ibv_ack_async_event)(&mut event);
                let is_ours = event.element.port_num == self.port.into();
                if is_ours || event.event_type == IBV_EVENT_DEVICE_FATAL {
                    return Some(event.event_type);
                }
            }
        }
        None
    }
}
