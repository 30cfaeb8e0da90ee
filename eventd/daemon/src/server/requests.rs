//! Passes each request of the control protocol to the services that it concerns.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::AddressFamily::Unix;
use uhca_control::admin::{AdminReply, AdminRequest, Counted, Lease};
use uhca_control::cm::CmRequest;
use uhca_control::driver::DriverRequest;
use uhca_control::message::{ContextId, GroupSender, Member, Notice, Recipient, Reply, Request};
use uhca_control::restart::{ReportedState, RestartRequest};
use uhca_ipc::parcel;
use uhca_link::route::Lookup;
use uhca_pages::device::DeviceId;
use uhca_pages::directory::{Block, EndpointId};
use uhca_pages::flows::RouteLoss;
use uhca_wire::{DEFAULT_HOP_LIMIT, Gid};

use super::daemon::{Daemon, Stop};
use crate::caller::Caller;
use crate::clients::{self, Answer};
use crate::devices::{Device, EventSocket};
use crate::kernel::ForeignInterfaces;
use crate::lifetime::Mode;
use crate::os::client_fd::{ClientFd, exactly};
use crate::os::watch::Wake;
use crate::peer::{ConnectionId, Scope};
use crate::refusal::{Refusal, Result};

/// So many process ids fit one message.
const MAX_PIDS: usize = 8192;

fn scope_of(caller: &Caller, while_connected: bool) -> Scope {
    if while_connected { Scope::Connection(caller.id) } else { Scope::Permanent }
}

impl Daemon {
    pub(super) fn caller(&mut self, id: ConnectionId) -> Caller {
        let admin_group = self.config.as_ref().and_then(|file| file.admin_group.clone());
        self.clients.serving(id).caller(admin_group)
    }

    pub(super) fn answer(
        &mut self,
        id: ConnectionId,
        request: Request,
        fds: Vec<ClientFd>,
    ) -> Result<Answer> {
        let caller = &self.caller(id);
        let mut file = None;
        let mut reply = Reply::Done;
        match request {
            Request::ListDevices => {
                reply = Reply::Devices(self.devices.listing());
            }
            Request::OpenContext { context, device } => {
                let [socket] = exactly(fds)?;
                self.devices.require_own(device)?;
                file = Some(self.open_context(id, context, device, socket, &[])?);
            }
            Request::OpenAdopted { name, reported } => {
                let [socket] = exactly(fds)?;
                return self.open_adopted(id, &name, &reported, socket);
            }
            Request::CloseContext { context } => {
                let device = self.clients.serving(id).remove_context(context)?;
                self.devices.close_context(device, (id, context));
            }
            Request::Refresh => {
                let open = self.clients.serving(id).contexts().map(|(_, device)| device);
                for device in open.collect::<BTreeSet<_>>() {
                    self.refresh(device);
                }
            }
            Request::Attach => {
                file = Some(self.endpoints.share_directory()?);
                self.clients.serving(id).attach(fds, &self.watcher)?;
            }
            Request::AddEndpoint { endpoint } => {
                let [counters] = exactly(fds)?;
                if self.clients.serving(id).doorbells.is_none() {
                    return Err(Refusal::new(Errno::EPROTO, "the connection is not attached"));
                }
                self.endpoints.add(caller, endpoint, counters.as_fd())?;
                for subnet in self.fabric.subnets() {
                    subnet.follow_flows(caller, self.endpoints.pages_of(id));
                }
            }
            Request::SharePortClocks { endpoint } => {
                self.endpoints.check_owner(id, endpoint)?;
                file = Some(self.endpoints.share_port_clocks(endpoint)?);
            }
            Request::AllocateBlock { endpoint } => {
                reply = Reply::Block(self.endpoints.allocate_block(id, endpoint)?);
            }
            Request::Link { from, to } => {
                let [page] = exactly(fds)?;
                self.endpoints.check_owner(id, from)?;
                return self.clients.link(
                    (id, from),
                    (self.endpoints.owner(to), to),
                    &page.sealed_memory()?,
                );
            }
            Request::SetMembership { endpoint, port, group, member } => {
                self.endpoints.set_membership(id, Member { endpoint, port }, group, member)?;
            }
            Request::ListMembers { group, sender } => {
                reply = Reply::Members(self.members(&group, sender))
            }
            Request::AskForInventory { connection } => {
                let [socket] = exactly(fds)?;
                let of = ConnectionId(connection);
                let socket = socket.socket(Unix)?;
                clients::ask_process(&mut self.clients, caller, of, Notice::Inventory, socket)?;
            }
            Request::MetFault { script } => self.clients.note_met(ConnectionId(script), id),
            Request::InjectInProcess { connection, selector, fault, while_connected } => {
                let [socket] = exactly(fds)?;
                let of = ConnectionId(connection);
                let notice =
                    Notice::Inject { selector, fault, script: while_connected.then_some(id.0) };
                clients::ask_process(&mut self.clients, caller, of, notice, socket.socket(Unix)?)?;
                if while_connected {
                    self.clients.note_script(id, of);
                }
            }
            Request::FindNeighbour { dgid, .. } if self.devices.gids().any(|gid| gid == dgid) => {
                reply = Reply::Neighbour(Some(DEFAULT_HOP_LIMIT));
            }
            Request::FindNeighbour { ifindex, sgid, dgid, solicit: solicits } => {
                let source = Some(Gid(sgid).ip());
                let destination = Gid(dgid).ip();
                self.routes.find_neighbour(id, Lookup { destination, source, ifindex, solicits });
            }
            Request::Listen { endpoint, what } => {
                self.endpoints.check_owner(id, endpoint)?;
                self.devices.require_own(what.device)?;
                let (reply, socket) = self.wire.listen(caller, endpoint, what, &self.endpoints)?;
                return Ok((reply, Some(socket)));
            }
            Request::ForceWire => self.wire.set_forced(id, true),
            Request::LoadFabric => {
                let [topology] = exactly(fds)?;
                let topology = topology.sealed_memory()?;
                caller.require_admin("load a fabric")?;
                let topology =
                    parcel::unpack(topology).map_err(Refusal::failed("read the topology"))?;
                self.fabric.load(topology, Instant::now())?;
                self.lifetime.is_released = false;
            }
            Request::DescribeFabric => {
                let report = self.fabric.require()?.fabric.report();
                file = Some(parcel::pack(&report).map_err(Refusal::failed("share a report"))?);
            }
            Request::Place(placement) => reply = Reply::Placed(self.place(caller, &placement)?),
            Request::Umad(request) => {
                let (reply, file) = self.umad.call(caller, request, fds, &mut self.fabric)?;
                return Ok((Reply::Umad(reply), file));
            }
            Request::AddInterface(spec) => {
                let sockets = exactly(fds)?;
                // Its addresses draw the connections of every user on the HCA.
                caller.require_admin("give an HCA an IP interface")?;
                let ifindex = spec.ifindex.unwrap_or(0);
                let interface = ForeignInterfaces::open(id, sockets, ifindex, &self.watcher)?;
                self.set_cm_home(id);
                self.interfaces.insert(self.cm.add_interface(id, spec)?, interface);
            }
            Request::FoundPath(path) => self.cm.found_path(id, path),
            Request::Cm(mut request) => {
                if let CmRequest::Create { devices: devices @ None, .. } = &mut request {
                    *devices = Some(self.devices.listing().iter().map(|it| it.id).collect());
                }
                self.set_cm_home(id);
                reply = Reply::Cm(self.cm.call(
                    caller,
                    request,
                    self.fabric.model(),
                    Instant::now(),
                )?);
            }
            Request::Driver(request) => {
                if let DriverRequest::Steer { block, .. } = request {
                    let endpoint = self.endpoints.directory().owner(Block::of(block.first_qpn()));
                    self.endpoints.check_owner(id, endpoint.unwrap_or(EndpointId(0)))?;
                }
                reply = self.hardware.call(caller, request, &self.devices, Instant::now())?;
            }
            Request::Xrc(request) => {
                return self.xrc.call(caller, request, fds, &mut self.endpoints);
            }
            Request::Restart(request) => return self.answer_restart(caller, request, fds),
            Request::Admin(request) => reply = Reply::Admin(self.answer_admin(caller, request)?),
        }
        Ok((reply, file))
    }

    /// Returns the members that get a copy of a packet through shared memory.
    fn members(&mut self, group: &[u8; 16], sender: GroupSender) -> Vec<Recipient> {
        let subnet = self.fabric.subnet();
        let reached = subnet.map(|it| it.multicast_receivers(sender)).unwrap_or_default();
        let recipient = |member: Member| {
            let port = member.port;
            let loss =
                match self.devices.get(port.device).and_then(|it| it.fabric_port(port.number)) {
                    Some(port) => reached.iter().find(|it| it.0 == port)?.1,
                    None if self.devices.shares_network(sender.port, port, Gid(*group)) => {
                        RouteLoss::default()
                    }
                    None => return None,
                };
            Some(Recipient { member, loss })
        };
        self.endpoints.members(group).into_iter().filter_map(recipient).collect()
    }

    /// Brings a device up to date with every link change that has been announced or asked for.
    fn refresh(&mut self, device: DeviceId) {
        self.follow_links();
        if let Some(subnet) = self.fabric.subnet_with_device(device) {
            subnet.refresh_hca(device);
            self.dispatch_fabric();
        }
    }

    fn open_adopted(
        &mut self,
        id: ConnectionId,
        name: &str,
        reported: &[ReportedState],
        socket: ClientFd,
    ) -> Result<Answer> {
        let (device, followed) = self.devices.find_openable(name)?;
        let ports = device.info.ports;
        if self.clients.serving(id).has_contexts() {
            let reason = "a context on an adopted device needs a connection of its own";
            return Err(Refusal::new(Errno::EPROTO, reason));
        }
        let page = self.open_context(id, ContextId(0), device.info.id, socket, reported)?;
        self.clients.serving(id).adopted = true;
        Ok((Reply::Adopted { ports, followed }, Some(page)))
    }

    /// Returns the device's page.
    fn open_context(
        &mut self,
        id: ConnectionId,
        context: ContextId,
        device: DeviceId,
        socket: ClientFd,
        reported: &[ReportedState],
    ) -> Result<OwnedFd> {
        let claim = self.clients.serving(id).reserve_context(context)?;
        let wake = Wake::RoomForEvents(device, id, context);
        let socket = EventSocket::new(socket.socket(Unix)?, &self.watcher, wake);
        // The context must hear of nothing that happened before it opened.
        self.refresh(device);
        let opened = self.devices.require(device)?;
        let page = opened.share_page()?;
        if opened.contexts() == 0
            && let Some(subnet) = self.fabric.subnet()
        {
            subnet.extend_reach_to(device, false, Instant::now());
        }
        self.devices.open_context(device, (id, context), Box::new(socket), reported);
        self.clients.serving(id).add_context(context, device, claim);
        Ok(page)
    }

    fn answer_restart(
        &mut self,
        caller: &Caller,
        request: RestartRequest,
        fds: Vec<ClientFd>,
    ) -> Result<Answer> {
        let mut file = None;
        match request {
            RestartRequest::Greet { last } => {
                return Ok((Reply::Incarnation(self.store.greet(last)?), None));
            }
            RestartRequest::Page { device } => {
                let found = self.devices.require_own(device)?;
                // The process sends by this page at once.
                if found.contexts() == 0
                    && let Some(subnet) = self.fabric.subnet()
                {
                    subnet.extend_reach_to(device, true, Instant::now());
                }
                file = Some(found.share_page()?);
            }
            RestartRequest::ReopenContext { context, device, reported } => {
                let [socket] = exactly(fds)?;
                self.devices.require_own(device)?;
                self.open_context(caller.id, context, device, socket, &reported)?;
            }
            RestartRequest::ReclaimBlock { endpoint, block } => {
                self.endpoints.reclaim_block(caller.id, endpoint, block)?;
            }
            RestartRequest::KeepSockets(what) => file = Some(self.wire.share_vault(caller, what)?),
            RestartRequest::ReturnSockets => {
                let [vault] = exactly(fds)?;
                self.wire.return_vault(caller, vault, &self.endpoints)?;
            }
            RestartRequest::OwnIds { name, again } => {
                self.set_cm_home(caller.id);
                self.cm.register(
                    caller,
                    uhca_cm::Owner(name),
                    again,
                    self.fabric.model(),
                    Instant::now(),
                )?;
            }
            RestartRequest::Finish => {
                if let Some(notices) = &mut self.clients.serving(caller.id).notices {
                    notices.send(Notice::Restarted)?;
                }
            }
        }
        Ok((Reply::Done, file))
    }

    fn answer_admin(&mut self, caller: &Caller, request: AdminRequest) -> Result<AdminReply> {
        // A netdev that the caller has just made must be known.
        self.follow_links();
        match request {
            AdminRequest::Prepare { netdevs, lease } => {
                return self.prepare(caller, &netdevs, lease);
            }
            AdminRequest::DescribeDevice { name } => {
                let device = self.find_device(caller, &name)?;
                self.refresh(device);
                let device = self.devices.require(device)?;
                let mut report = device.report();
                report.info.name = name;
                if device.adoption().is_none() {
                    for port in &mut report.ports {
                        port.cannot_receive = self.wire.obstacle(port.ifindex);
                    }
                }
                return Ok(AdminReply::Device(report));
            }
            AdminRequest::ReadCounters { device, of } => {
                let ports = 1..=self.devices.require_own(device)?.info.ports;
                let totals = self.endpoints.totals_since_reset(device, |user| match of {
                    Counted::Trusted => user.is_none_or(|user| user == caller.user.id()),
                    Counted::User(wanted) => user == Some(wanted),
                    Counted::Everybody => true,
                });
                return Ok(AdminReply::Counters(ports.map(|it| totals.of(device, it)).collect()));
            }
            AdminRequest::RefreshFiles { name: None } => self.devices.list_kernel_devices(),
            AdminRequest::RefreshFiles { name: Some(name) } => {
                return self.refresh_files(caller, &name);
            }
            AdminRequest::ListProcesses { from } => {
                let present = self.devices.own().map(|device| device.info.id).collect();
                return Ok(AdminReply::Processes(clients::processes(
                    &self.clients,
                    caller.user,
                    from,
                    &present,
                )));
            }
            AdminRequest::ResetCounters { device, port } => {
                caller.require_admin("reset counters")?;
                self.endpoints.reset_counters(self.devices.require_own(device)?.info.id, port);
            }
            AdminRequest::ReportFault { device, port, text } => {
                self.clients.report_fault(&device, port, &text);
            }
            AdminRequest::FailConnections { selector, fault, while_connected } => {
                self.devices.require_own(selector.device)?;
                let script = while_connected.then_some(caller.id);
                self.cm.inject(caller, selector, fault, script, Instant::now())?;
            }
            AdminRequest::CheckFaultMet if self.clients.was_met(caller.id) => {}
            AdminRequest::CheckFaultMet => self.cm.check_fault_met(caller.id)?,
            AdminRequest::ReportMisuse { device, text } => {
                self.clients.report_misuse(&device, &text)
            }
            AdminRequest::ListCmIds { device, from } => {
                return Ok(AdminReply::CmIds(self.cm.report(caller, device, from)));
            }
            AdminRequest::MonitorRegistrations => {
                self.registrations.add_monitor(caller.id, &self.devices, &mut self.clients);
            }
            AdminRequest::CheckUdpPort { name } => {
                let device = self.devices.require_own(self.find_device(caller, &name)?)?;
                self.wire.check_udp_port(device.info.id)?;
            }
            AdminRequest::GiveUpHold { hold } => return Ok(self.give_up_hold(caller.id, hold)),
            AdminRequest::StopUnlessJoined { connections }
                if connections != self.clients.accepted() =>
            {
                return Err(Refusal::new(Errno::EAGAIN, "another client has come"));
            }
            AdminRequest::GiveWay { after_crash } => {
                caller.require_admin("stop it")?;
                if !(self.is_restart || after_crash && self.lifetime.mode == Mode::OnDemand) {
                    return Err(Refusal::new(Errno::EBUSY, "this daemon was started on purpose"));
                }
                self.stopping = Some(Stop::Displaced);
            }
            AdminRequest::Stop | AdminRequest::StopUnlessJoined { .. } => {
                caller.require_admin("stop it")?;
                self.stopping = Some(Stop::Final);
            }
            AdminRequest::AddDevice { name, netdevs, gid_order } => {
                caller.require_admin("add a device")?;
                self.devices.add(Some(&name), &netdevs, gid_order)?;
                self.lifetime.is_released = false;
            }
            AdminRequest::DeleteDevice { name } => {
                caller.require_admin("delete a device")?;
                if self.hardware.has(&name) {
                    self.hardware.delete(&name, Some(caller.id), &mut self.devices, Instant::now());
                } else {
                    self.devices.delete_by_name(&name)?;
                }
            }
            AdminRequest::AddDriverDevice { name, spec } => {
                self.hardware.add(caller, &name, spec, &mut self.devices, Instant::now())?;
                self.lifetime.is_released = false;
            }
            AdminRequest::ListAbsent => return Ok(AdminReply::Names(self.devices.absent())),
            AdminRequest::HoldPort { name, port, held } => {
                self.change(caller, &name, |device| device.hold(port, Scope::Permanent, held))?;
            }
            AdminRequest::HoldWhileConnected { name, port, held } => {
                let scope = Scope::Connection(caller.id);
                match self.devices.require(self.find_device(caller, &name)?)?.fabric_port(port) {
                    Some(port) => self.fabric.require()?.pull_cable(
                        caller,
                        port,
                        scope,
                        held,
                        Instant::now(),
                    )?,
                    None => self.change(caller, &name, |device| device.hold(port, scope, held))?,
                }
            }
            AdminRequest::SetHoldDown { name, port, millis } => {
                let time = Duration::from_millis(millis.into());
                self.change(caller, &name, |device| device.set_hold_down(port, time))?;
            }
            AdminRequest::Inject { name, port, kind } => {
                self.change(caller, &name, |device| device.inject(port, kind))?;
            }
            AdminRequest::SetPacketFaults { name, port, faults, while_connected } => {
                let scope = scope_of(caller, while_connected);
                self.change(caller, &name, |device| device.set_faults(port, scope, faults))?;
            }
            AdminRequest::SetSpeed { name, port, speed, while_connected } => {
                let scope = scope_of(caller, while_connected);
                self.change(caller, &name, |device| device.set_speed(port, scope, speed))?;
            }
            AdminRequest::MoveGid { name, port, from, to, while_connected } => {
                let scope = scope_of(caller, while_connected);
                self.change(caller, &name, |device| device.move_gid(port, scope, from, to))?;
            }
            AdminRequest::RestoreGids { name, port, while_connected } => {
                let scope = scope_of(caller, while_connected);
                self.change(caller, &name, |device| device.restore_gids(port, scope))?;
            }
            AdminRequest::Adopt { name } => {
                caller.require_admin("adopt a device")?;
                self.devices.adopt(&name, !self.queries.is_stuck())?;
                self.lifetime.is_released = false;
            }
            AdminRequest::Release { name } => {
                caller.require_admin("release a device")?;
                self.devices.release(self.devices.find_adopted(&name)?.0.info.id);
            }
            AdminRequest::ListAdopted => {
                let names = self.devices.adopted().map(|(device, _)| device.info.name.clone());
                return Ok(AdminReply::Names(names.collect()));
            }
            AdminRequest::DescribeDaemon => {
                let udp_port = self.endpoints.directory().udp_port();
                return Ok(AdminReply::Daemon {
                    release: env!("CARGO_PKG_VERSION").into(),
                    udp_port,
                });
            }
            AdminRequest::UnloadFabric => {
                caller.require_admin("unload the fabric")?;
                self.fabric.unload()?;
            }
            AdminRequest::SetCable { node, port, up } => {
                let subnet = self.fabric.require()?;
                let port = subnet.find_port(&node, port)?;
                subnet.pull_cable(caller, port, Scope::Permanent, !up, Instant::now())?;
            }
            AdminRequest::SetNodeFaults { faults, while_connected } => {
                self.set_node_faults(caller, &faults, while_connected)?;
            }
            AdminRequest::SetCounterFault { name, port, counter, fault, while_connected } => {
                self.set_counter_fault(caller, (name, port, counter), fault, while_connected)?;
            }
            AdminRequest::MonitorMads => {
                // Datagrams hold M_Keys and SM_Keys.
                caller.require_admin("watch management datagrams")?;
                self.clients.add_mad_monitor(caller.id);
                self.fabric.set_traced(true);
            }
            AdminRequest::Monitor => self.clients.serving(caller.id).missed_reports = Some(0),
        }
        Ok(AdminReply::Done)
    }

    /// Changes a device, after every link change that came before.
    fn change(
        &mut self,
        caller: &Caller,
        name: &str,
        action: impl FnOnce(&mut Device) -> Result<()>,
    ) -> Result<()> {
        caller.require_admin("change a port or inject events")?;
        let device = self.find_device(caller, name)?;
        self.refresh(device);
        self.devices.change(device, action)
    }

    /// Writes a device's counters. A user who is not trusted gets a directory with its own in them.
    fn refresh_files(&mut self, caller: &Caller, name: &str) -> Result<AdminReply> {
        let found = self.find_device(caller, name).and_then(|id| self.devices.require_own(id));
        let Ok(device) = found.map(|it| it.info.id) else { return Ok(AdminReply::Done) };
        self.refresh(device);
        let user = (!caller.is_trusted).then(|| caller.user.id());
        let own_dir = self.counters().write(device, user)?;
        Ok(own_dir.map_or(AdminReply::Done, |dir| AdminReply::Names(vec![dir])))
    }

    fn prepare(&mut self, caller: &Caller, netdevs: &[String], lease: Lease) -> Result<AdminReply> {
        let is_on_hca = !self.fabric.hcas_of(caller.id).is_empty();
        let devices = self.devices.prepare(caller, netdevs, is_on_hca)?;
        if is_on_hca {
            let hcas = self.show_hcas_of(caller.id)?;
            self.devices.show_beside(&hcas, &devices)?;
        }
        let keep_connection = match lease {
            Lease::Hold(hold) => {
                self.lifetime.hold(hold);
                if let Some(subnet) = self.fabric.subnet() {
                    subnet.hcas.keep(caller.id);
                }
                false
            }
            Lease::Process => {
                let socket = &*self.clients.serving(caller.id).channel;
                let leased = self.lifetime.lease(caller, socket, &self.watcher);
                leased.is_none() && (self.lifetime.mode == Mode::OnDemand || is_on_hca)
            }
        };
        Ok(AdminReply::Prepared { devices, keep_connection })
    }

    fn give_up_hold(&mut self, id: ConnectionId, hold: u64) -> AdminReply {
        self.lifetime.give_up(hold);
        let is_on_demand = self.lifetime.mode == Mode::OnDemand;
        let mut pids = BTreeSet::new();
        if is_on_demand {
            pids.extend(
                self.clients.iter().filter(|(other, _)| *other != id).map(|(_, it)| it.pid),
            );
            pids.extend(self.lifetime.leased_pids());
        }
        AdminReply::Users {
            is_on_demand,
            holds: self.lifetime.hold_count() as u32,
            pids: pids.into_iter().take(MAX_PIDS).collect(),
            connections: self.clients.accepted(),
        }
    }
}
