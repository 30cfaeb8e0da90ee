//! Fails the calls of librdmacm, by the command that each one writes.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use uhca_control::cm::CmEventKind;
use uhca_control::failure::Call;
use uhca_verbs::*;

use super::abi;
use crate::verbs::failing;

/// librdmacm starts by making a channel and binding an id of its own, to find out whether AF_IB works.
/// They are no calls of the program's, which would not hear of their failure.
fn is_probe(has_been_seen: &AtomicBool) -> bool {
    !has_been_seen.swap(true, Ordering::Relaxed)
}

pub fn check_open() -> Result<(), Errno> {
    static HAS_OPENED: AtomicBool = AtomicBool::new(false);
    if is_probe(&HAS_OPENED) { Ok(()) } else { failing::check_alone(Call::CreateEventChannel) }
}

/// Two commands serve two calls each. `is_variant` says whether it is `rdma_establish` that
/// accepts, or `rdma_resolve_addrinfo` that writes an event.
pub fn check_command(command: u32, is_variant: impl Fn() -> bool) -> Result<(), Errno> {
    static HAS_CREATED: AtomicBool = AtomicBool::new(false);
    static HAS_BOUND: AtomicBool = AtomicBool::new(false);
    failing::check_alone(match command {
        RDMA_USER_CM_CMD_CREATE_ID if !is_probe(&HAS_CREATED) => Call::CreateId,
        RDMA_USER_CM_CMD_BIND_IP => Call::BindAddr,
        RDMA_USER_CM_CMD_BIND if !is_probe(&HAS_BOUND) => Call::BindAddr,
        RDMA_USER_CM_CMD_RESOLVE_IP | RDMA_USER_CM_CMD_RESOLVE_ADDR => Call::ResolveAddr,
        RDMA_USER_CM_CMD_RESOLVE_ROUTE => Call::ResolveRoute,
        RDMA_USER_CM_CMD_LISTEN => Call::Listen,
        RDMA_USER_CM_CMD_CONNECT => Call::Connect,
        RDMA_USER_CM_CMD_ACCEPT if is_variant() => Call::Establish,
        RDMA_USER_CM_CMD_ACCEPT => Call::Accept,
        RDMA_USER_CM_CMD_REJECT => Call::Reject,
        RDMA_USER_CM_CMD_DISCONNECT => Call::Disconnect,
        RDMA_USER_CM_CMD_NOTIFY => Call::Notify,
        RDMA_USER_CM_CMD_SET_OPTION => Call::SetOption,
        RDMA_USER_CM_CMD_INIT_QP_ATTR => Call::InitQpAttr,
        RDMA_USER_CM_CMD_JOIN_IP_MCAST | RDMA_USER_CM_CMD_JOIN_MCAST => Call::JoinMulticast,
        RDMA_USER_CM_CMD_MIGRATE_ID => Call::MigrateId,
        RDMA_USER_CM_CMD_GET_EVENT => Call::GetCmEvent,
        abi::CMD_RESOLVE_IB_SERVICE => Call::ResolveAddrinfo,
        abi::CMD_WRITE_CM_EVENT if is_variant() => Call::ResolveAddrinfo,
        abi::CMD_WRITE_CM_EVENT => Call::WriteCmEvent,
        _ => return Ok(()),
    })
}

/// A listener that has lost one connection may rightly wait for the next, so a rejection does not
/// count.
pub fn note_event(kind: CmEventKind) {
    if matches!(kind, CmEventKind::Disconnected | CmEventKind::DeviceRemoval) {
        failing::note_told();
    }
}
