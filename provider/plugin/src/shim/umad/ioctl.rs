//! The ioctls of a umad file, as `rdma/ib_user_mad.h` has them.

#![allow(unsafe_code)]

use std::ffi::c_void;

use nix::errno::Errno;
use uhca_control::message::{Reply, Request};
use uhca_control::umad::{Registration, UmadReply, UmadRequest};
use uhca_ipc::client::Error;
use zerocopy::FromBytes;

use super::{File, ask, invalid, report};
use crate::process::fork::lock;

const MAGIC: u8 = 0x1b;
const REGISTER_AGENT: u32 = nix::request_code_readwrite!(MAGIC, 1, size_of::<RegReq>()) as u32;
const UNREGISTER_AGENT: u32 = nix::request_code_write!(MAGIC, 2, size_of::<u32>()) as u32;
const ENABLE_PKEY: u32 = nix::request_code_none!(MAGIC, 3) as u32;
const REGISTER_AGENT2: u32 = nix::request_code_readwrite!(MAGIC, 4, size_of::<RegReq2>()) as u32;
const USER_RMPP: u32 = 1;

#[derive(Clone, Copy, FromBytes)]
#[repr(C, packed(4))]
struct RegReq {
    id: u32,
    method_mask: [u64; 2],
    qpn: u8,
    class: u8,
    class_version: u8,
    oui: [u8; 3],
    rmpp_version: u8,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct RegReq2 {
    id: u32,
    qpn: u32,
    class: u8,
    class_version: u8,
    reserved: u16,
    flags: u32,
    method_mask: [u64; 2],
    oui: u32,
    rmpp_version: u8,
}

const _: () = assert!(REGISTER_AGENT == 0xc01c_1b01 && REGISTER_AGENT2 == 0xc028_1b04);

impl File {
    /// # Safety
    /// `argument` must be null or what the request takes.
    pub unsafe fn ioctl(&self, request: u32, argument: *mut c_void) -> Result<(), Errno> {
        // SAFETY: the caller promises that `argument` is null or what the request takes. libibumad
        // has each argument on its stack, aligned.
        unsafe {
            match request {
                ENABLE_PKEY => self.enable_pkey(),
                REGISTER_AGENT => self.register_1(typed(argument)?),
                REGISTER_AGENT2 => self.register_2(typed(argument)?),
                UNREGISTER_AGENT => self.unregister(*typed(argument)?),
                _ => Err(Errno::ENOTTY),
            }
        }
    }

    /// Whether the request is for a umad file, and not one that every file takes.
    pub fn knows(request: u32) -> bool {
        (request >> 8) as u8 == MAGIC
    }

    fn enable_pkey(&self) -> Result<(), Errno> {
        let mut state = lock(&self.state);
        if state.has_had_agent {
            return Err(invalid("the P_Key index must be enabled before the first agent"));
        }
        state.has_pkey_index = true;
        Ok(())
    }

    fn register_1(&self, request: &mut RegReq) -> Result<(), Errno> {
        let RegReq { method_mask, qpn, class, class_version, oui, rmpp_version, .. } = *request;
        let qpn = qpn.into();
        let oui = u32::from_be_bytes([0, oui[0], oui[1], oui[2]]);
        let methods = join(method_mask);
        let user_rmpp = false;
        let registration =
            Registration { qpn, class, class_version, methods, oui, rmpp_version, user_rmpp };
        request.id = self.register(registration, false)?;
        Ok(())
    }

    fn register_2(&self, request: &mut RegReq2) -> Result<(), Errno> {
        let RegReq2 { method_mask, qpn, class, class_version, oui, rmpp_version, .. } = *request;
        if request.flags & !USER_RMPP != 0 {
            // This is how a program learns which flags there are.
            request.flags = USER_RMPP;
            return Err(invalid("a flag of the registration is unknown"));
        }
        let methods = join(method_mask);
        let user_rmpp = request.flags != 0;
        let registration =
            Registration { qpn, class, class_version, methods, oui, rmpp_version, user_rmpp };
        request.id = self.register(registration, true)?;
        Ok(())
    }

    fn register(&self, registration: Registration, implies_pkey: bool) -> Result<u32, Errno> {
        // The lock is held throughout, since a request may be read and answered before the reply is
        // here.
        let mut state = lock(&self.state);
        let note = |reply| {
            let Reply::Umad(UmadReply::Agent(agent)) = reply else { return Err(Error::Unexpected) };
            *lock(&self.agent_table).agents.get_mut(agent as usize).ok_or(Error::Unexpected)? =
                Some(registration);
            Ok(agent)
        };
        let request = UmadRequest::Register { file: self.id, registration };
        let agent = match self.own_session() {
            Some(session) => {
                session.call_and_keep(&Request::Umad(request), &[], |_, reply, _| note(reply))
            }
            None => ask(request).and_then(|(reply, _)| note(Reply::Umad(reply))),
        };
        let agent = agent.map_err(report)?;
        state.has_pkey_index |= implies_pkey && !state.has_had_agent;
        state.has_had_agent = true;
        Ok(agent)
    }

    fn unregister(&self, agent: u32) -> Result<(), Errno> {
        let _state = lock(&self.state);
        let registration = lock(&self.agent_table).agents.get(agent as usize).copied().flatten();
        registration.ok_or_else(|| invalid("the file has no such agent"))?;
        let forget = || {
            let mut agent_table = lock(&self.agent_table);
            agent_table.agents[agent as usize] = None;
            agent_table.unanswered.retain(|transaction, _| transaction.agent != agent);
        };
        let request = UmadRequest::Unregister { file: self.id, agent };
        if let Some(session) = self.own_session() {
            session.give_up(&Request::Umad(request), |_| forget());
            return Ok(());
        }
        forget();
        ask(request).map(drop).map_err(report)
    }
}

/// # Safety
/// `argument` must be null, or point at a `T` that nothing else uses meanwhile.
unsafe fn typed<'a, T: FromBytes>(argument: *mut c_void) -> Result<&'a mut T, Errno> {
    // SAFETY: the caller promises that `argument` is null, or a `T` that nothing else uses.
    unsafe { argument.cast::<T>().as_mut() }.ok_or(Errno::EFAULT)
}

fn join([low, high]: [u64; 2]) -> u128 {
    u128::from(high) << 64 | u128::from(low)
}
