//! The commands that librdmacm writes: a header, and a body that may point to room for a reply.

#![allow(unsafe_code)]

use nix::errno::Errno;
use uhca_control::cm::{
    Action, Address, CmEvent, CmEventKind, CmReply, CmRequest, Handle, Setting, Transport,
};
use uhca_pages::device::DeviceInfo;
use uhca_verbs::*;
use uhca_wire::cm::REJECT_CONSUMER;
use uhca_wire::mad::sa::ServiceRecord;
use zerocopy::FromBytes;

use super::abi::{self, PathData};
use super::{EventChannel, Id, Waiting, call, failing, layout, rsockets, sockaddr};
use crate::client;
use crate::process::fork::lock;
use crate::shim::visible;
use crate::verbs::strict::cm_events;

/// A program may write so many events for an id before it reads one.
const MAX_UNREAD: usize = 1 << 16;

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
    unsafe fn put<T: ?Sized>(self, reply: &T) {
        let target = std::ptr::with_exposed_provenance_mut::<u8>(self.0 as usize);
        // SAFETY: the caller promises that the buffer is writable. Replies too have only grown at
        // their ends.
        unsafe {
            target.copy_from(
                std::ptr::from_ref(reply).cast(),
                usize::from(self.1).min(size_of_val(reply)),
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
    let ip_address = |socket| sockaddr::parse_short(socket)?.ok_or(Errno::EINVAL);
    let address = |storage, size| sockaddr::parse(storage, size)?.ok_or(Errno::EINVAL);
    // SAFETY: commands are plain numbers, and the caller promises that their pointers are valid.
    unsafe {
        let header: rdma_ucm_cmd_hdr = read(header);
        let response_buffer = |response| ResponseBuffer(response, header.out);
        let is_variant = || match header.cmd {
            RDMA_USER_CM_CMD_ACCEPT => read::<rdma_ucm_accept>(body).conn_param.valid == 0,
            _ => read::<abi::WriteCmEvent>(body).event == CmEventKind::Internal as u32,
        };
        failing::check_command(header.cmd, is_variant)?;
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
                channel.act(bind.id, Action::Bind(permitted(ip_address(bind.addr)?)?))?;
            }
            RDMA_USER_CM_CMD_BIND => {
                let bind: rdma_ucm_bind = read(body);
                channel
                    .act(bind.id, Action::Bind(permitted(address(bind.addr, bind.addr_size)?)?))?;
            }
            RDMA_USER_CM_CMD_RESOLVE_IP => {
                let resolve: rdma_ucm_resolve_ip = read(body);
                let source = sockaddr::parse_short(resolve.src_addr)?;
                let destination = ip_address(resolve.dst_addr)?;
                channel.resolve(resolve.id, source, destination, resolve.timeout_ms)?;
            }
            RDMA_USER_CM_CMD_RESOLVE_ADDR => {
                let resolve: rdma_ucm_resolve_addr = read(body);
                let source = sockaddr::parse(resolve.src_addr, resolve.src_size)?;
                let destination = address(resolve.dst_addr, resolve.dst_size)?;
                channel.resolve(resolve.id, source, destination, resolve.timeout_ms)?;
            }
            RDMA_USER_CM_CMD_RESOLVE_ROUTE => {
                let rdma_ucm_resolve_route { id, timeout_ms: timeout_millis } = read(body);
                channel.act(id, Action::ResolveRoute { timeout_millis })?
            }
            abi::CMD_RESOLVE_IB_SERVICE => {
                let resolve: abi::ResolveIbService = read(body);
                let id = (resolve.flags & abi::SERVICE_FLAG_ID != 0).then_some(resolve.service_id);
                let name =
                    (resolve.flags & abi::SERVICE_FLAG_NAME != 0).then_some(resolve.service_name);
                channel.act(resolve.id, Action::ResolveService { id, name })?;
            }
            abi::CMD_WRITE_CM_EVENT => channel.write_event(&read(body))?,
            RDMA_USER_CM_CMD_QUERY => {
                let query: rdma_ucm_query = read(body);
                let buffer = response_buffer(query.response);
                let room = header.out.into();
                match query.option {
                    RDMA_USER_CM_QUERY_ADDR => {
                        buffer.put(&layout::addresses(&channel.describe(query.id)?, false))
                    }
                    RDMA_USER_CM_QUERY_GID => {
                        buffer.put(&layout::addresses(&channel.describe(query.id)?, true))
                    }
                    RDMA_USER_CM_QUERY_PATH => {
                        buffer.put(&*abi::list(&channel.paths(query.id)?, room))
                    }
                    abi::QUERY_IB_SERVICE => {
                        buffer.put(&*abi::list(&channel.services(query.id)?, room))
                    }
                    _ => return Err(Errno::ENOSYS),
                }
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
                let mut param = layout::param(&connect.conn_param).ok_or(Errno::EINVAL)?;
                rsockets::clear_unset_header(&mut param);
                channel.act(connect.id, Action::Connect(param))?;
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
                let action = match (option.level, option.optname) {
                    (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => set_path(value)?,
                    (level, name) => Action::Set(setting(level, name, value)?),
                };
                channel.act(option.id, action)?;
            }
            RDMA_USER_CM_CMD_JOIN_IP_MCAST => {
                let join: rdma_ucm_join_ip_mcast = read(body);
                response_buffer(join.response).put(&channel.join(
                    join.id,
                    join.uid,
                    ip_address(join.addr)?,
                    false,
                )?);
            }
            RDMA_USER_CM_CMD_JOIN_MCAST => {
                let join: rdma_ucm_join_mcast = read(body);
                if u32::from(join.join_flags) >= RDMA_MC_JOIN_FLAG_RESERVED {
                    return Err(Errno::EINVAL);
                }
                let is_send_only =
                    u32::from(join.join_flags) == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
                let group = address(join.addr, join.addr_size)?;
                response_buffer(join.response).put(&channel.join(
                    join.id,
                    join.uid,
                    group,
                    is_send_only,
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

/// As Linux does, this takes the first record for all uses, and so never an alternate one.
fn set_path(value: &[u8]) -> Result<Action, Errno> {
    let paths = <[PathData]>::ref_from_bytes(value).map_err(|_| Errno::EINVAL)?;
    let path = paths.iter().find(|path| path.is_for_all_uses()).ok_or(Errno::EINVAL)?;
    Ok(Action::SetPath(path.record))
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
            (RDMA_PS_IB, IBV_QPT_XRC_SEND) => Transport::XrcSend,
            (RDMA_PS_IB, IBV_QPT_XRC_RECV) => Transport::XrcRecv,
            _ => return Err(Errno::EINVAL),
        };
        self.session.await_daemon();
        let devices = visible::wanted().map(|_| visible::devices(&self.session)).transpose();
        let ids = |devices: Vec<DeviceInfo>| devices.iter().map(|device| device.id).collect();
        let devices = devices.map_err(client::report)?.map(ids);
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

    fn resolve(
        &self,
        handle: u32,
        source: Option<Address>,
        destination: Address,
        timeout_millis: u32,
    ) -> Result<(), Errno> {
        let source = source.map(permitted).transpose()?;
        self.act(handle, Action::ResolveAddress { source, destination, timeout_millis })
    }

    fn paths(&self, handle: u32) -> Result<Vec<PathData>, Errno> {
        let description = self.describe(handle)?;
        let service_id =
            description.destination.map_or(0, |it| it.service_id(description.port_space));
        Ok(layout::paths(&description).map(|it| PathData::new(it.record(service_id))).collect())
    }

    fn services(&self, handle: u32) -> Result<Vec<[u8; ServiceRecord::LEN]>, Errno> {
        match self.ask(CmRequest::On(Handle(handle), Action::ListServices))? {
            CmReply::Services(services) if services.is_empty() => Err(Errno::ENODATA),
            CmReply::Services(services) => Ok(services),
            _ => Err(Errno::EPROTO),
        }
    }

    /// The event never leaves the process, so this needs no daemon.
    fn write_event(&self, command: &abi::WriteCmEvent) -> Result<(), Errno> {
        let kinds = [CmEventKind::User, CmEventKind::Internal];
        let kind = kinds.into_iter().find(|&it| it as u32 == command.event).ok_or(Errno::EINVAL)?;
        let handle = Handle(command.id);
        let mut ids = lock(&self.owner.ids);
        let id = ids.all.get_mut(&handle).ok_or(Errno::ENOENT)?;
        if id.is_removed {
            return Err(Errno::ENODEV);
        }
        if id.uid == 0 {
            log::warn!("rdma_cm: the id of a request takes no event until it is accepted");
            return Err(Errno::EINVAL);
        }
        if id.waiting.len() >= MAX_UNREAD {
            log::warn!("rdma_cm: the id has {MAX_UNREAD} unread events already");
            return Err(Errno::ENOMEM);
        }
        let event = CmEvent::new(handle, kind, command.status);
        id.push(Waiting { argument: Some(command.argument), ..event.into() });
        Ok(())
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

    /// Moves an id and its waiting events to this channel.
    fn adopt(&self, handle: Handle) -> Result<u32, Errno> {
        let mut ids = lock(&self.owner.ids);
        let id = ids.all.get_mut(&handle).ok_or(Errno::ENOENT)?;
        id.requeue(handle, self.queue.clone());
        let (reported, unread): (_, Vec<_>) =
            (id.reported, id.waiting.iter().filter_map(|it| it.event.new_handle).collect());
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
    let Some(waiting) = id.waiting.pop_front() else { return false };
    let event = &waiting.event;
    id.reported += 1;
    failing::note_event(event.kind);
    channel.watch.ends_read();
    let (uid, number) =
        match event.membership.and_then(|number| Some((number, ids.memberships.get_mut(&number)?)))
        {
            Some((number, membership)) => {
                membership.reported += 1;
                (membership.uid, number)
            }
            None => (id.uid, event.new_handle.unwrap_or(handle).0),
        };
    // SAFETY: the caller promises that the buffer is the running command's, so it is writable.
    unsafe { response_buffer.put(&layout::event(&waiting, id.transport, uid, number)) };
    true
}
