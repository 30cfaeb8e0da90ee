//! Address vectors and their handles.

#![allow(unsafe_code)]

use std::ffi::c_int;

use nix::errno::Errno;
use uhca_engine::{Destination, Error};
use uhca_pages::device::PortState;
use uhca_verbs::*;
use uhca_wire::{Gid, Lrh, MULTICAST_LIDS, Path, Qpn};

use super::context::Context;
use super::object::{Object, Users, control, creation, require};
use super::pd::Pd;
use crate::process::advice::{self, Mistake};

pub struct Ah {
    path: Path,
    _pd: Users,
    _census: Users,
}

impl Object for Ah {
    type Public = ibv_ah;
}

pub fn gid(raw: ibv_gid) -> Gid {
    // SAFETY: every member of the union is sixteen plain bytes.
    Gid(unsafe { raw.raw })
}

/// Checks an address vector as the kernel does, and looks up its source GID.
pub fn path(context: &Context, attr: &ibv_ah_attr) -> Result<Path, Errno> {
    let port = context.port(attr.port_num)?;
    let grh = &attr.grh;
    let lrh = (port.link_layer == PortState::INFINIBAND).then(|| lrh(attr)).transpose()?;
    if lrh.is_some_and(|lrh| !lrh.is_global) {
        return Ok(Path { lrh, ..Path::default() });
    }
    if attr.is_global == 0 {
        advice::note(Mistake::NoGid);
    }
    require(attr.is_global != 0, "an Ethernet port needs a GRH: set is_global and give GIDs")?;
    let entry = port.gids.get(usize::from(grh.sgid_index));
    require(entry.is_some(), "sgid_index is beyond the table")?;
    let Some(sgid) = entry.copied().map(Gid).filter(|sgid| !sgid.is_zero()) else {
        log::warn!("ENODATA: the port has no GID at sgid_index");
        return Err(Errno::ENODATA);
    };
    let dgid = gid(grh.dgid);
    require(lrh.is_some() || !dgid.is_zero(), "the destination GID is zero")?;
    require(
        lrh.is_some() || sgid.ip().is_ipv4() == dgid.ip().is_ipv4() || dgid.is_multicast(),
        "one GID is IPv4 and the other IPv6",
    )?;
    let flow_label = grh.flow_label & 0xf_ffff;
    Ok(Path {
        sgid,
        dgid,
        flow_label,
        traffic_class: grh.traffic_class,
        hop_limit: grh.hop_limit,
        sgid_index: grh.sgid_index,
        lrh,
    })
}

/// Finds the next hop of a path, and gives the hop limit of its route.
pub fn hop_limit(context: &Context, port: u8, path: &Path) -> Result<u8, Errno> {
    context.runtime.driver.resolve_address(context.port_id(port), &context.port(port)?, path)
}

/// The SLID holds only the path bits, since the port's LID may change while the address is in use.
fn lrh(attr: &ibv_ah_attr) -> Result<Lrh, Errno> {
    let is_global = attr.is_global != 0;
    require(attr.sl < 16, "service levels go up to 15")?;
    require(
        is_global || !MULTICAST_LIDS.contains(&attr.dlid),
        "a multicast LID needs a GRH: set is_global and give the group's GID",
    )?;
    Ok(Lrh { slid: attr.src_path_bits.into(), dlid: attr.dlid, sl: attr.sl, is_global })
}

pub unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    creation(|| {
        // SAFETY: libibverbs passes a live PD of an open context, and the program's attributes.
        let (context, pd, attr) =
            unsafe { (Context::from_raw((*pd).context), Pd::from_raw(pd), &*attr) };
        pd.check_allocated()?;
        let path = path(context, attr)?;
        // Datagrams keep the program's hop limit, as on mlx5.
        hop_limit(context, attr.port_num, &path)?;
        let handle = Ah { path, _pd: pd.users.clone(), _census: context.census.ahs.clone() };
        Ah::create(|_| Ok((ibv_ah::default(), handle)))
    })
}

pub unsafe extern "C" fn destroy_ah(raw: *mut ibv_ah) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live handle, which the program gives up. Requests have copies.
        unsafe { Ah::free(raw) };
        Ok(())
    })
}

/// # Safety
/// `handle` must be null or live.
#[inline]
pub unsafe fn destination(handle: *mut ibv_ah, qpn: u32, qkey: u32) -> Result<Destination, Error> {
    Error::check(!handle.is_null(), "a datagram needs an address handle")?;
    // SAFETY: the caller promises that a handle that is not null is live.
    Ok(Destination { path: unsafe { Ah::from_raw(handle) }.path, qpn: Qpn::new(qpn), qkey })
}
