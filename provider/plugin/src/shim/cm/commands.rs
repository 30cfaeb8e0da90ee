//! The commands that librdmacm writes: a header, and a body that may point to room for a reply.
//!
//! Those for AF_IB addresses are refused, which makes librdmacm keep to the ones for IP.

#![allow(unsafe_code)]

use nix::errno::Errno;
use uhca_control::cm::{
    Action, Address, CmEvent, CmEventKind, CmReply, CmRequest, ConnParam, Handle, Route, Setting,
    Transport, UDP_QKEY,
};
use uhca_verbs::*;
use uhca_wire::cm::REJECT_CONSUMER;
use uhca_wire::{Gid, Qpn};

use super::{EventChannel, Id, Membership, call, failing, layout};
use crate::client;
use crate::process::fork::lock;
use crate::shim::visible;
use crate::verbs::strict::cm_events;

/// Where a reply goes: an address in the program, and the bytes there.
#[derive(Debug, Clone, Copy)]
pub struct ResponseBuffer(u64, u16);

#[derive(Debug, Clone, Copy)]
pub enum Outcome {
    Done,
    /// The caller is to wait for an event, and then call [`take_event`].
    WantsEvent(ResponseBuffer),
}

/// Commands have grown at their ends, so what is missing counts as zero.
///
/// # Safety
/// Any bytes must make a `T`.
unsafe fn read<T: Default>(bytes: &[u8]) -> T {
    let mut value = T::default();
    // SAFETY: the caller promises that any bytes make a `T`, and no more is copied than either side
    // has.
    unsafe {
        (&raw mut value).cast::<u8>().copy_from(bytes.as_ptr(), bytes.len().min(size_of::<T>()))
    };
    value
}

impl ResponseBuffer {
    /// # Safety
    /// The buffer must be writable.
    unsafe fn put<T>(self, reply: &T) {
        let target = std::ptr::with_exposed_provenance_mut::<u8>(self.0 as usize);
        // SAFETY: the caller promises that the buffer is writable. Replies too have only grown at
        // their ends.
        unsafe {
            target.copy_from(
                std::ptr::from_ref(reply).cast(),
                usize::from(self.1).min(size_of::<T>()),
            )
        };
    }
}

/// # Safety
/// `command` must be one of librdmacm's, with valid pointers.
pub unsafe fn execute(channel: &EventChannel, command: &[u8]) -> Result<Outcome, Errno> {
    let (header, body) =
        command.split_at_checked(size_of::<rdma_ucm_cmd_hdr>()).ok_or(Errno::EINVAL)?;
    if channel.session.is_inherited() {
        return Err(Errno::EACCES);
    }
    let address = |socket| layout::address(socket)?.ok_or(Errno::EINVAL);
    // SAFETY: commands are plain numbers, and the caller promises that their pointers are valid.
    unsafe {
        let header: rdma_ucm_cmd_hdr = read(header);
        let response_buffer = |response| ResponseBuffer(response, header.out);
        failing::check_command(header.cmd, || read::<rdma_ucm_accept>(body).conn_param.valid != 0)?;
        match header.cmd {
            RDMA_USER_CM_CMD_GET_EVENT => {
                channel.watch.begins_read(!channel.queue.is_empty());
                return Ok(Outcome::WantsEvent(response_buffer(
                    read::<rdma_ucm_get_event>(body).response,
                )));
            }
            RDMA_USER_CM_CMD_CREATE_ID => {
                let create: rdma_ucm_create_id = read(body);
                response_buffer(create.response).put(&channel.create(&create)?.0);
            }
            RDMA_USER_CM_CMD_DESTROY_ID => {
                let destroy: rdma_ucm_destroy_id = read(body);
                let handle = Handle(destroy.id);
                cm_events::expect_wait("rdma_cm id", destroy.id);
                response_buffer(destroy.response)
                    .put(&channel.destroy(channel.await_reader(handle), handle)?);
            }
            RDMA_USER_CM_CMD_BIND_IP => {
                let bind: rdma_ucm_bind_ip = read(body);
                channel.act(bind.id, Action::Bind(permitted(address(bind.addr)?)?))?;
            }
            RDMA_USER_CM_CMD_RESOLVE_IP => {
                let resolve: rdma_ucm_resolve_ip = read(body);
                let source = layout::address(resolve.src_addr)?;
                let destination = address(resolve.dst_addr)?;
                let source = source.map(permitted).transpose()?;
                channel.act(
                    resolve.id,
                    Action::ResolveAddress {
                        source,
                        destination,
                        timeout_millis: resolve.timeout_ms,
                    },
                )?;
            }
            RDMA_USER_CM_CMD_RESOLVE_ROUTE => {
                let resolve: rdma_ucm_resolve_route = read(body);
                if resolve.timeout_ms == 0 {
                    return Err(Errno::EINVAL);
                }
                channel.act(resolve.id, Action::ResolveRoute)?
            }
            RDMA_USER_CM_CMD_QUERY_ROUTE => {
                let query: rdma_ucm_query = read(body);
                response_buffer(query.response).put(&layout::route(&channel.describe(query.id)?));
            }
            RDMA_USER_CM_CMD_INIT_QP_ATTR => {
                let query: rdma_ucm_init_qp_attr = read(body);
                response_buffer(query.response)
                    .put(&layout::qp_attributes(&channel.describe(query.id)?, query.qp_state)?);
            }
            RDMA_USER_CM_CMD_LISTEN => {
                let rdma_ucm_listen { id, backlog } = read(body);
                channel.act(id, Action::Listen { backlog })?;
            }
            RDMA_USER_CM_CMD_CONNECT => {
                let connect: rdma_ucm_connect = read(body);
                channel.act(
                    connect.id,
                    Action::Connect(layout::param(&connect.conn_param).ok_or(Errno::EINVAL)?),
                )?;
            }
            RDMA_USER_CM_CMD_ACCEPT => channel.accept(&read(body))?,
            RDMA_USER_CM_CMD_REJECT => {
                let reject: rdma_ucm_reject = read(body);
                let reason =
                    if reject.reason == 0 { REJECT_CONSUMER } else { reject.reason.into() };
                let private = reject.private_data[..reject.private_data_len.into()].to_vec();
                channel.act(reject.id, Action::Reject { reason, private })?;
            }
            RDMA_USER_CM_CMD_DISCONNECT => {
                channel.act(read::<rdma_ucm_disconnect>(body).id, Action::Disconnect)?
            }
            RDMA_USER_CM_CMD_NOTIFY => match read(body) {
                rdma_ucm_notify { id, event: IBV_EVENT_COMM_EST } => {
                    channel.act(id, Action::Establish)?
                }
                _ => return Err(Errno::EINVAL),
            },
            RDMA_USER_CM_CMD_SET_OPTION => {
                let option: rdma_ucm_set_option = read(body);
                let value = std::ptr::with_exposed_provenance(option.optval as usize);
                let value = crate::verbs::object::array(value, option.optlen as usize);
                channel
                    .act(option.id, Action::Set(setting(option.level, option.optname, value)?))?;
            }
            RDMA_USER_CM_CMD_JOIN_IP_MCAST => {
                let join: rdma_ucm_join_ip_mcast = read(body);
                response_buffer(join.response).put(&channel.join(
                    join.id,
                    join.uid,
                    address(join.addr)?.ip.into(),
                )?);
            }
            RDMA_USER_CM_CMD_LEAVE_MCAST => {
                let leave: rdma_ucm_destroy_id = read(body);
                cm_events::expect_wait("rdma_cm multicast membership", leave.id);
                response_buffer(leave.response).put(&channel.leave(leave.id)?);
            }
            RDMA_USER_CM_CMD_MIGRATE_ID => {
                let migrate: rdma_ucm_migrate_id = read(body);
                cm_events::expect_wait("migrating rdma_cm id", migrate.id);
                response_buffer(migrate.response).put(&channel.adopt(Handle(migrate.id))?);
            }
            _ => return Err(Errno::EOPNOTSUPP),
        }
    }
    Ok(Outcome::Done)
}

/// Ports under 1024 need CAP_NET_BIND_SERVICE.
fn permitted(address: Address) -> Result<Address, Errno> {
    const VERSION_3: u32 = 0x2008_0522;
    const NET_BIND_SERVICE: u32 = 1 << 10;
    if !(1..1024).contains(&address.port) {
        return Ok(address);
    }
    let mut header = [VERSION_3, 0];
    let mut sets = [0u32; 6];
    // SAFETY: these are the call's header, and room for its two triples, the effective set first.
    Errno::result(unsafe { libc::syscall(libc::SYS_capget, &raw mut header, &raw mut sets) })?;
    (sets[0] & NET_BIND_SERVICE != 0).then_some(address).ok_or(Errno::EACCES)
}

fn setting(level: u32, name: u32, value: &[u8]) -> Result<Setting, Errno> {
    let byte = || <[u8; 1]>::try_from(value).map(|[byte]| byte).map_err(|_| Errno::EINVAL);
    let flag = || <[u8; 4]>::try_from(value).map(|int| int != [0; 4]).map_err(|_| Errno::EINVAL);
    match (level, name) {
        (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => byte().map(Setting::TrafficClass),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => flag().map(Setting::ReuseAddress),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => flag().map(Setting::OneFamily),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => byte().map(Setting::AckTimeout),
        _ => Err(Errno::ENOSYS),
    }
}

impl EventChannel {
    fn create(&self, create: &rdma_ucm_create_id) -> Result<Handle, Errno> {
        let transport = match (create.ps.into(), create.qp_type.into()) {
            (RDMA_PS_TCP, _) | (RDMA_PS_IB, IBV_QPT_RC) => Transport::Rc,
            (RDMA_PS_UDP | RDMA_PS_IPOIB, _) | (RDMA_PS_IB, IBV_QPT_UD) => Transport::Ud,
            (RDMA_PS_IB, IBV_QPT_UC) => Transport::Uc,
            _ => return Err(Errno::EINVAL),
        };
        self.session.await_daemon();
        let devices = visible::devices(&self.session).map_err(client::report)?;
        let devices = devices.iter().map(|device| device.id).collect();
        let CmReply::Created(handle) =
            call(&self.session, CmRequest::Create { port_space: create.ps, transport, devices })?
        else {
            return Err(Errno::EPROTO);
        };
        lock(&self.owner.ids)
            .all
            .insert(handle, Id::new(create.uid, transport, self.queue.clone()));
        Ok(handle)
    }

    fn accept(&self, accept: &rdma_ucm_accept) -> Result<(), Errno> {
        let param = layout::param(&accept.conn_param);
        // The uid is set first, since the event may come before the daemon's reply.
        if param.is_some() {
            lock(&self.owner.ids).all.get_mut(&Handle(accept.id)).ok_or(Errno::ENOENT)?.uid =
                accept.uid;
        }
        self.act(accept.id, Action::Accept(param))
    }

    /// On Ethernet there is nobody to ask: attaching a QP is what joins the IP group.
    fn join(&self, handle: u32, uid: u64, group: Gid) -> Result<u32, Errno> {
        let description = self.describe(handle)?;
        if description.route.is_some_and(|route| route.subnet.is_some()) {
            log::warn!("rdma_cm: multicast groups cannot be joined on InfiniBand");
            return Err(Errno::EOPNOTSUPP);
        }
        let route = description
            .route
            .filter(|_| description.transport == Transport::Ud && group.is_multicast());
        let service = Some((Route { dgid: group.0, ..route.ok_or(Errno::EINVAL)? }, UDP_QKEY));
        let handle = Handle(handle);
        let param = ConnParam { qpn: Qpn::MULTICAST.get(), ..ConnParam::default() };
        let event =
            CmEvent { param, service, ..CmEvent::new(handle, CmEventKind::MulticastJoin, 0) };
        let mut ids = lock(&self.owner.ids);
        ids.last_membership += 1;
        let number = ids.last_membership;
        ids.all.get_mut(&handle).ok_or(Errno::ENOENT)?.push((event, Some(number)));
        ids.memberships.insert(number, Membership { uid, handle, reported: 0 });
        Ok(number)
    }

    fn leave(&self, number: u32) -> Result<u32, Errno> {
        let mut ids = lock(&self.owner.ids);
        let membership = ids.memberships.remove(&number).ok_or(Errno::ENOENT)?;
        if let Some(id) = ids.all.get_mut(&membership.handle) {
            id.waiting.retain(|(_, about)| *about != Some(number));
            id.requeue(membership.handle, id.queue.clone());
        }
        Ok(membership.reported)
    }

    /// Moves an id and its waiting events to this channel.
    fn adopt(&self, handle: Handle) -> Result<u32, Errno> {
        let mut ids = lock(&self.owner.ids);
        let id = ids.all.get_mut(&handle).ok_or(Errno::ENOENT)?;
        id.requeue(handle, self.queue.clone());
        let (reported, unread): (_, Vec<_>) =
            (id.reported, id.waiting.iter().filter_map(|(event, _)| event.new_handle).collect());
        for new in unread {
            ids.all.entry(new).and_modify(|id| id.queue = self.queue.clone());
        }
        Ok(reported)
    }
}

/// Puts the oldest event of the id `element` into `response_buffer`. Says whether it was still there.
///
/// # Safety
/// `response_buffer` must come from the command that this thread is executing.
pub unsafe fn take_event(
    channel: &EventChannel,
    element: u64,
    response_buffer: ResponseBuffer,
) -> bool {
    let handle = Handle(element as u32);
    let ids = &mut *lock(&channel.owner.ids);
    let Some(id) =
        ids.all.get_mut(&handle).filter(|id| std::sync::Arc::ptr_eq(&id.queue, &channel.queue))
    else {
        return false;
    };
    let Some((event, about)) = id.waiting.pop_front() else { return false };
    id.reported += 1;
    failing::note_event(event.kind);
    channel.watch.ends_read();
    let (uid, number) =
        match about.and_then(|number| Some((number, ids.memberships.get_mut(&number)?))) {
            Some((number, membership)) => {
                membership.reported += 1;
                (membership.uid, number)
            }
            None => (id.uid, event.new_handle.unwrap_or(handle).0),
        };
    // SAFETY: the caller promises that the buffer is the running command's, so it is writable.
    unsafe { response_buffer.put(&layout::event(&event, id.transport, uid, number)) };
    true
}
