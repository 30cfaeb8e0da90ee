//! The requests of the `uhca` command.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::errno::Errno;
use uhca_control::admin::{AdminReply, AdminRequest, Counted, Lease};

use crate::admin_group::AdminGroup;
use crate::connection::ConnectionId;
use crate::device::Device;
use crate::refusal::{Refusal, Result};
use crate::server::{Daemon, Mode, Stop};

/// The netdev of the device that is made when there is none.
const DEFAULT_NETDEV: &str = "lo";
/// So many process ids fit one message.
const MAX_PIDS: usize = 8192;

impl Daemon {
    pub(crate) fn administer(
        &mut self,
        id: ConnectionId,
        request: AdminRequest,
    ) -> Result<AdminReply> {
        // A netdev that the caller has just made must be known.
        self.follow_links();
        // These two come from programs at work, and change nothing.
        if !matches!(request, AdminRequest::RefreshFiles { .. } | AdminRequest::ReadCounters { .. })
        {
            self.keeper.is_stale = true;
        }
        match request {
            AdminRequest::Prepare { netdevs, lease } => return self.prepare(id, &netdevs, lease),
            AdminRequest::DescribeDevice { name } => {
                let device = self.devices.find(&name)?;
                self.refresh(device);
                let device = self.devices.own_or_adopted(device)?;
                let mut report = device.report();
                for port in report.ports.iter_mut().filter(|_| device.kernel.is_none()) {
                    port.cannot_receive = self.wire.obstacle(port.ifindex);
                }
                return Ok(AdminReply::Device(report));
            }
            AdminRequest::ReadCounters { device, of } => {
                let ports = 1..=self.devices.get_mut(device)?.info.ports;
                let asker = self.connection(id).user.id();
                let totals = self.endpoints.totals(device, |user| match of {
                    Counted::Trusted => user.is_none_or(|user| user == asker),
                    Counted::User(wanted) => user == Some(wanted),
                    Counted::Everybody => true,
                });
                return Ok(AdminReply::Counters(ports.map(|it| totals.of(device, it)).collect()));
            }
            AdminRequest::RefreshFiles { name: None } => self.devices.list_kernel_devices(),
            AdminRequest::RefreshFiles { name: Some(name) } => {
                let own = self.devices.iter().find(|it| it.info.name == name).map(|it| it.info.id);
                if let Some(device) = own {
                    self.refresh(device);
                    let (agent, asker) =
                        (self.agent_counters(device), self.connection(id).user.id());
                    self.devices.write_counters(
                        device,
                        &self.endpoints.totals(device, |it| it.is_none()),
                        &agent,
                    );
                    if !self.is_trusted(id) {
                        let totals =
                            self.endpoints.totals(device, |it| it.is_none_or(|it| it == asker));
                        let dir = self.devices.write_users_counters(device, asker, &totals)?;
                        return Ok(AdminReply::Names(vec![dir]));
                    }
                }
            }
            AdminRequest::ListProcesses { from } => {
                return Ok(AdminReply::Processes(self.processes(id, from)));
            }
            AdminRequest::CheckUdpPort { name } => {
                self.check_udp_port(self.devices.find(&name)?)?
            }
            AdminRequest::GiveUpHold { hold } => return Ok(self.give_up_hold(id, hold)),
            AdminRequest::StopUnlessJoined { connections }
                if connections != self.next_connection =>
            {
                return Err(Refusal::new(Errno::EAGAIN, "another client has come"));
            }
            AdminRequest::GiveWay { after_crash } => {
                self.require_admin(id, "stop it")?;
                if !(self.is_restart || after_crash && self.lifetime.mode == Mode::OnDemand) {
                    return Err(Refusal::new(Errno::EBUSY, "this daemon was started on purpose"));
                }
                self.stopping = Some(Stop::Displaced);
            }
            AdminRequest::Stop | AdminRequest::StopUnlessJoined { .. } => {
                self.require_admin(id, "stop it")?;
                self.stopping = Some(Stop::ForGood);
            }
            AdminRequest::AddDevice { name, netdevs } => {
                self.require_admin(id, "add a device")?;
                self.devices.add(Some(&name), &netdevs)?;
                self.lifetime.is_released = false;
            }
            AdminRequest::DeleteDevice { name } => {
                self.require_admin(id, "delete a device")?;
                let device = self.devices.find(&name)?;
                let lack = "uhca cannot delete it; `uhca link release` ends its adoption";
                let found = self.devices.own_or_adopted(device)?;
                found.check_own(lack)?;
                found.check_not_hca(|_| {
                    "it ends with its last program, or with `uhca fabric unload`".into()
                })?;
                self.devices.delete(device);
            }
            AdminRequest::HoldPort { name, port, held } => {
                self.change(id, &name, |device| device.hold(port, None, held))?;
            }
            AdminRequest::HoldWhileConnected { name, port, held } => {
                match self.fabric_port(self.devices.find(&name)?, port) {
                    Some(port) => self.pull(id, port, Some(id), held)?,
                    None => self.change(id, &name, |device| device.hold(port, Some(id), held))?,
                }
            }
            AdminRequest::SetHoldDown { name, port, millis } => {
                let time = Duration::from_millis(millis.into());
                self.change(id, &name, |device| device.set_hold_down(port, time))?;
            }
            AdminRequest::Inject { name, port, kind } => {
                self.change(id, &name, |device| device.inject(port, kind))?;
            }
            AdminRequest::SetPacketFaults { name, port, faults, while_connected } => {
                let holder = while_connected.then_some(id);
                self.change(id, &name, |device| device.set_faults(port, holder, faults))?;
            }
            AdminRequest::Adopt { name } => {
                self.require_admin(id, "adopt a device")?;
                self.devices.adopt(&name, !self.surveys.is_stuck())?;
                self.lifetime.is_released = false;
            }
            AdminRequest::Release { name } => {
                self.require_admin(id, "release a device")?;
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
            AdminRequest::UnloadFabric => self.unload_fabric(id)?,
            AdminRequest::SetCable { node, port, up } => self.set_cable(id, &node, port, up)?,
            AdminRequest::MonitorMads => self.monitor_mads(id)?,
            AdminRequest::Monitor => self.connection(id).missed_reports = Some(0),
        }
        Ok(AdminReply::Done)
    }

    /// Changes a device, after every link change that came before.
    fn change(
        &mut self,
        id: ConnectionId,
        name: &str,
        action: impl FnOnce(&mut Device) -> Result<()>,
    ) -> Result<()> {
        self.require_admin(id, "change a port or inject events")?;
        let device = self.devices.find(name)?;
        self.refresh(device);
        self.devices.change(device, action)
    }

    fn admin_group(&self) -> Option<&AdminGroup> {
        self.config.as_ref()?.admin_group.as_ref()
    }

    /// Whether the client is root, the daemon's own user or in the admin group.
    pub(crate) fn is_trusted(&self, id: ConnectionId) -> bool {
        let client = &self.connections[&id];
        client.user.is_admin() || self.admin_group().is_some_and(|it| it.is_among(&client.groups))
    }

    pub(crate) fn require_admin(&self, id: ConnectionId, action: &str) -> Result<()> {
        if self.is_trusted(id) {
            return Ok(());
        }
        let reason = match self.admin_group() {
            Some(AdminGroup { name, .. }) => format!(
                "only root, the daemon's own user and members of the group {name:?} may {action}"
            ),
            None => format!("only root and the daemon's own user may {action}"),
        };
        Err(Refusal::new(Errno::EPERM, reason))
    }

    fn prepare(
        &mut self,
        id: ConnectionId,
        netdevs: &[String],
        lease: Lease,
    ) -> Result<AdminReply> {
        // All are checked first, so that a mistyped name leaves nothing behind.
        for netdev in netdevs {
            if self.devices.on_netdev(netdev).is_none() {
                self.devices.netdev(netdev)?;
                self.require_admin(id, &format!("add a device on {netdev:?}"))?;
            }
        }
        let hca = self.hca_of(id);
        if netdevs.is_empty() && hca.is_none() && self.devices.on_netdevs().next().is_none() {
            self.devices.add(None, &[DEFAULT_NETDEV.to_owned()])?;
        }
        let mut devices = Vec::new();
        for netdev in netdevs {
            let name = match self.devices.on_netdev(netdev) {
                Some(device) => device.info.name.clone(),
                None => self.devices.add(None, std::slice::from_ref(netdev))?.info.name.clone(),
            };
            if !devices.contains(&name) {
                devices.push(name);
            }
        }
        hca.map_or(Ok(()), |hca| self.devices.show_beside_hca(hca, &devices))?;
        let keep_connection = match lease {
            Lease::Hold(hold) => {
                self.lifetime.hold(hold);
                self.keep_hca_of(id);
                false
            }
            Lease::Process => {
                let leased = self.lifetime.lease(id, &self.connections[&id], &self.watcher);
                leased.is_none() && (self.lifetime.mode == Mode::OnDemand || hca.is_some())
            }
        };
        Ok(AdminReply::Prepared { devices, keep_connection })
    }

    fn give_up_hold(&mut self, id: ConnectionId, hold: u64) -> AdminReply {
        self.lifetime.give_up(hold);
        let is_on_demand = self.lifetime.mode == Mode::OnDemand;
        let clients =
            self.connections.iter().filter(|(other, _)| **other != id).map(|(_, it)| it.pid);
        let pids =
            BTreeSet::from_iter(clients.chain(self.lifetime.lessees()).filter(|_| is_on_demand));
        AdminReply::Users {
            is_on_demand,
            holds: self.lifetime.holds().len() as u32,
            pids: pids.into_iter().take(MAX_PIDS).collect(),
            connections: self.next_connection,
        }
    }
}
