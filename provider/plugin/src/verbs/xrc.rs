//! Extended reliable connections, which are refused.

#![allow(unsafe_code)]

use std::ffi::c_int;

use nix::errno::Errno;
use uhca_verbs::*;

use super::context::Context;
use super::object::{control, creation};

/// Adds what the device can do of XRC to its attributes.
pub fn advertise(_: &Context, _: &mut ibv_device_attr_ex) {}

pub unsafe extern "C" fn open_xrcd(
    _: *mut ibv_context,
    _: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    creation(|| Err(Errno::EOPNOTSUPP))
}

pub unsafe extern "C" fn close_xrcd(_: *mut ibv_xrcd) -> c_int {
    control(|| Err(Errno::EOPNOTSUPP))
}

pub unsafe extern "C" fn open_qp(_: *mut ibv_context, _: *mut ibv_qp_open_attr) -> *mut ibv_qp {
    creation(|| Err(Errno::EOPNOTSUPP))
}

pub unsafe extern "C" fn get_srq_num(_: *mut ibv_srq, _: *mut u32) -> c_int {
    control(|| Err(Errno::EOPNOTSUPP))
}
