//! Changing and querying a queue pair's attributes.

#![allow(unsafe_code)]

use std::ffi::c_int;

use nix::errno::Errno;
use uhca_engine::Error;
use uhca_engine::keys::Access;
use uhca_engine::qp::{AltPath, Attributes, Change, Mask, MigState, RateLimit, State};
use uhca_verbs::*;
use uhca_wire::{MULTICAST_LIDS, Mtu, Path, Psn, QpType, Qpn};

use super::context::Context;
use super::object::{control, refuse, refuse_qp, require, support};
use super::qp::{Qp, public_capacity};
use super::{ah, query};
use crate::process::fork::lock;

/// The path of a connection, with the hop limit of its route.
fn connection_path(context: &Context, attr: &ibv_ah_attr, port: u8) -> Result<Path, Errno> {
    let path = ah::path(context, attr)?;
    require(
        !path.dgid.is_multicast()
            && !path.lrh.is_some_and(|lrh| MULTICAST_LIDS.contains(&lrh.dlid)),
        "a connection cannot lead to a multicast group",
    )?;
    require(attr.port_num == port, "the address vector is of another port")?;
    Ok(Path { hop_limit: ah::hop_limit(context, port, &path)?, ..path })
}

fn with_hop_limit(mut attr: ibv_ah_attr, path: &Path) -> ibv_ah_attr {
    attr.grh.hop_limit = path.hop_limit;
    attr
}

fn mig_state(code: ibv_mig_state) -> Result<MigState, Errno> {
    match code {
        IBV_MIG_MIGRATED => Ok(MigState::Migrated),
        IBV_MIG_REARM => Ok(MigState::Rearm),
        IBV_MIG_ARMED => Ok(MigState::Armed),
        _ => Err(refuse(Error::Invalid("no such path migration state"))),
    }
}

fn state(code: ibv_qp_state) -> Result<State, Errno> {
    State::ALL.get(code as usize).copied().ok_or_else(|| refuse(Error::Invalid("no such QP state")))
}

/// Takes the attributes that `mask` names. The others may not even be initialised.
fn change(context: &Context, qp: &Qp, attr: &ibv_qp_attr, mask: Mask) -> Result<Change, Errno> {
    let port = |number| {
        context.port(number)?;
        qp.handle.other_port(context.port_id(number), &context.page)
    };
    let mut change = Change::of(mask, Attributes::default());
    let to = &mut change.to;
    for bit in mask {
        match bit {
            Mask::STATE => to.state = state(attr.qp_state)?,
            Mask::CUR_STATE => change.assumed = state(attr.cur_qp_state)?,
            Mask::SQD_NOTIFY => to.notify_drained = attr.en_sqd_async_notify != 0,
            Mask::ACCESS => to.access = Access::from_bits_truncate(attr.qp_access_flags),
            Mask::PKEY_INDEX => to.pkey_index = attr.pkey_index,
            Mask::PORT => change.port = Some(port(attr.port_num)?),
            Mask::QKEY => to.qkey = attr.qkey,
            Mask::AV => {
                let own = qp.handle.port().map_err(refuse_qp)?.number();
                let own = if mask.contains(Mask::PORT) { attr.port_num } else { own };
                to.path = connection_path(context, &attr.ah_attr, own)?;
            }
            Mask::ALT_PATH => {
                support(
                    query::can_migrate(&context.device),
                    "the device has no port to migrate to",
                )?;
                change.alt_port = Some(port(attr.alt_port_num)?);
                to.alt_path = Some(AltPath {
                    path: connection_path(context, &attr.alt_ah_attr, attr.alt_port_num)?,
                    pkey_index: attr.alt_pkey_index,
                    timeout: attr.alt_timeout,
                });
            }
            Mask::PATH_MIG_STATE => to.mig_state = mig_state(attr.path_mig_state)?,
            Mask::RATE_LIMIT => to.rate_limit.kbit = attr.rate_limit,
            Mask::PATH_MTU => {
                let mtu = u8::try_from(attr.path_mtu).ok().and_then(Mtu::from_code);
                to.mtu = mtu.ok_or_else(|| refuse(Error::Invalid("no such MTU")))?;
            }
            Mask::TIMEOUT => to.timeout = attr.timeout,
            Mask::RETRY_CNT => to.retry_count = attr.retry_cnt,
            Mask::RNR_RETRY => to.rnr_retry = attr.rnr_retry,
            Mask::MIN_RNR_TIMER => to.min_rnr_timer = attr.min_rnr_timer,
            Mask::RQ_PSN => to.rq_psn = Psn::new(attr.rq_psn),
            Mask::SQ_PSN => to.sq_psn = Psn::new(attr.sq_psn),
            Mask::MAX_RD_ATOMIC => to.max_rd_atomic = attr.max_rd_atomic,
            Mask::MAX_DEST_RD_ATOMIC => to.max_dest_rd_atomic = attr.max_dest_rd_atomic,
            Mask::DEST_QPN => to.destination = Qpn::new(attr.dest_qp_num),
            _ => {}
        }
    }
    Ok(change)
}

pub unsafe extern "C" fn modify_qp(raw: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live QP of an open context, and the program's attributes.
        let (context, qp, attr) =
            unsafe { (Context::from_raw((*raw).context), Qp::of(raw), &*attr) };
        context.data_path()?;
        let mask = Mask::from_bits(mask as u32).ok_or_else(|| {
            refuse(Error::Unsupported("the mask names an attribute that is not supported"))
        })?;
        let change = change(context, qp, attr, mask)?;
        let to = change.to;
        let mut addresses = lock(&qp.addresses);
        qp.modify(change)?;
        if addresses.alternate.is_some() {
            qp.handle.inspect(|found| addresses.follow(found));
        }
        if mask.contains(Mask::AV) {
            addresses.primary = with_hop_limit(attr.ah_attr, &to.path);
        }
        if let Some(AltPath { path, .. }) = to.alt_path {
            addresses.alternate = Some((with_hop_limit(attr.alt_ah_attr, &path), path));
        } else if mask.contains(Mask::STATE) && to.state == State::Reset {
            addresses.alternate = None;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn modify_qp_rate_limit(
    raw: *mut ibv_qp,
    attr: *mut ibv_qp_rate_limit_attr,
) -> c_int {
    control(|| {
        // SAFETY: the program passes a live QP of an open context, and its attributes.
        let (context, qp, attr) =
            unsafe { (Context::from_raw((*raw).context), Qp::of(raw), &*attr) };
        context.data_path()?;
        require(attr.comp_mask == 0, "unknown comp_mask")?;
        // Each packet is charged by its own size, so the typical size is of no use.
        let rate_limit = RateLimit { kbit: attr.rate_limit, max_burst: attr.max_burst_sz };
        let to = Attributes { rate_limit, ..Attributes::default() };
        qp.modify(Change::of(Mask::RATE_LIMIT, to))
    })
}

pub unsafe extern "C" fn query_qp(
    raw: *mut ibv_qp,
    out: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    control(|| {
        // SAFETY: libibverbs passes a live QP of an open context.
        let (context, qp) = unsafe { (Context::from_raw((*raw).context), Qp::of(raw)) };
        context.data_path()?;
        let mut addresses = lock(&qp.addresses);
        let (attr, signal_all) = qp.with_engine(|engine| {
            let found = engine.qp(qp.handle.number)?;
            addresses.follow(found);
            let now = found.attributes();
            let mtu = if qp.qp_type == QpType::Ud { found.port().active_mtu() } else { now.mtu };
            let attr = ibv_qp_attr {
                qp_state: now.state as u32,
                cur_qp_state: now.state as u32,
                path_mtu: mtu.code().into(),
                qkey: now.qkey,
                rq_psn: now.rq_psn.get(),
                sq_psn: now.sq_psn.get(),
                dest_qp_num: now.destination.get(),
                qp_access_flags: now.access.bits(),
                cap: public_capacity(found.init().capacity),
                ah_attr: addresses.primary,
                path_mig_state: now.mig_state as u32,
                alt_ah_attr: addresses.alternate.map(|(attr, _)| attr).unwrap_or_default(),
                alt_pkey_index: now.alt_path.map_or(0, |alt| alt.pkey_index),
                alt_port_num: found.alt_port().map_or(0, |port| port.number()),
                alt_timeout: now.alt_path.map_or(0, |alt| alt.timeout),
                rate_limit: now.rate_limit.kbit,
                pkey_index: now.pkey_index,
                en_sqd_async_notify: now.notify_drained.into(),
                sq_draining: found.is_draining().into(),
                max_rd_atomic: now.max_rd_atomic,
                max_dest_rd_atomic: now.max_dest_rd_atomic,
                min_rnr_timer: now.min_rnr_timer,
                port_num: found.port().number(),
                timeout: now.timeout,
                retry_cnt: now.retry_count,
                rnr_retry: now.rnr_retry,
            };
            Ok((attr, found.init().signal_all))
        })?;
        // SAFETY: the program passes room for both. Programs older than `rate_limit`, the last
        // field, have no room for that, and do not ask for it.
        unsafe {
            out.cast::<u8>()
                .copy_from((&raw const attr).cast(), std::mem::offset_of!(ibv_qp_attr, rate_limit));
            if mask as u32 & IBV_QP_RATE_LIMIT != 0 {
                (*out).rate_limit = attr.rate_limit;
            }
            init.write(ibv_qp_init_attr {
                qp_context: (*raw).qp_context,
                send_cq: (*raw).send_cq,
                recv_cq: (*raw).recv_cq,
                srq: (*raw).srq,
                cap: attr.cap,
                qp_type: (*raw).qp_type,
                sq_sig_all: signal_all.into(),
            });
        }
        Ok(())
    })
}
