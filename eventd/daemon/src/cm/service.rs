//! Passes each call to the manager that it is for, and collects what the managers yield.

mod faults;

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, UdpSocket};
use std::time::Instant;

use anyhow::Context;
use nix::errno::Errno;
use uhca_cm::{Lookup, Manager, Owner, PortView, Question};
use uhca_control::cm::{Action, CmReply, CmRequest, FoundPath, Handle, InterfaceSpec};
use uhca_control::fabric::{MAX_PLACED, NodeId};
use uhca_control::inventory::CmIdReport;
use uhca_control::message::Notice;
use uhca_control::object_fault::AttemptFault;
use uhca_link::netdev::Netdev;
use uhca_link::port::Port;
use uhca_pages::device::{DeviceId, DeviceInfo, DevicePort, PortState};
use uhca_subnet::fabric::{Fabric, Packet, external};
use uhca_subnet::umad::{SaAnswer, SaQuery};
use uhca_wire::cm::Mad;
use uhca_wire::{Gid, Path};

use super::armed::ArmedFaults;
use super::attached::{self, AttachedHcas};
use super::clients::IdOwners;
use super::format::{self, Entry};
use super::hca_ports::{HcaPorts, InterfaceId};
use super::host::{Home, Host, ip_to_bind};
use super::hosts::Hosts;
use super::questions::Questions;
use crate::caller::Caller;
use crate::devices::MAX_DEVICES;
use crate::os::process;
use crate::outputs::Outputs;
use crate::peer::ConnectionId;
use crate::quota::Resource;
use crate::refusal::{Refusal, Result};
use crate::state::{Changes, LogFile, Persistent};

#[derive(Debug, PartialEq)]
pub enum Output {
    /// [`Cm::refresh_attached`] is due for each InfiniBand device of a driver.
    RefreshAttached,
    /// An id is about to need QP1, so a UDP port that was taken is worth another try.
    OpenQp1,
    Send {
        ifindex: u32,
        path: Path,
        mad: Mad,
    },
    /// The answer goes to [`Cm::end_lookup`]. The reply to `caller` waits for the first attempt.
    Lookup {
        caller: Option<ConnectionId>,
        handle: Handle,
        lookup: Lookup,
    },
    /// The datagram is to be sent from an InfiniBand port of a driver.
    Forward(DevicePort, Box<Packet>),
    /// The query is to be sent from an InfiniBand port, for [`Cm::take_sa_answer`].
    AskSa(DevicePort, Box<SaQuery>),
    /// The connection's interface is to find the path to this address, for [`Cm::found_path`].
    FindPath(ConnectionId, IpAddr),
    /// The connection's process had ids that this daemon has not got.
    IdsLost(ConnectionId),
    /// The monitors are to hear of a fault. The port is 0 for a whole device.
    Fault(DevicePort, String),
}

pub struct Cm {
    /// This is the manager of every device but those of the fabric.
    local: Manager,
    ethernet: Vec<PortView>,
    attached: AttachedHcas,
    hosts: Hosts,
    /// These are the managers of the last daemon's hosts that nobody has used since.
    dormant: BTreeMap<Home, Manager>,
    /// A connection stays with its host even if the fabric goes, so that it can end its ids.
    homes: HashMap<ConnectionId, Home>,
    owners: IdOwners,
    armed: ArmedFaults,
    questions: Questions,
    /// A datagram has come to a manager since [`Self::output`] last had nothing.
    has_news: bool,
    /// The managers count their time from here.
    epoch: Instant,
    outputs: Outputs<Output>,
}

fn seed() -> u64 {
    RandomState::new().hash_one(0)
}

fn is_this_hosts(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).err().and_then(|error| error.raw_os_error())
        != Some(libc::EADDRNOTAVAIL)
}

/// The kernel's indexes are positive, so none has this bit.
const STAND_IN: u32 = 1 << 31;

/// The manager knows an Ethernet port by its netdev's index. A driver's port has this in its place.
pub fn stand_in_ifindex(port: DevicePort) -> u32 {
    STAND_IN | port.to_word() as u32
}

/// Undoes [`stand_in_ifindex`].
pub fn driver_port(ifindex: u32) -> Option<DevicePort> {
    (ifindex & STAND_IN != 0).then(|| DevicePort::from_word((ifindex & !STAND_IN).into()))
}

/// Describes an Ethernet device's ports for [`Cm::set_devices`].
pub fn port_views(info: &DeviceInfo, ports: &[Port]) -> impl Iterator<Item = PortView> {
    (1..).zip(ports).map(|(number, port)| PortView {
        device: info.id,
        guid: info.guid,
        number,
        ifindex: match info.has_driver {
            true => stand_in_ifindex(DevicePort { device: info.id, number }),
            false => port.state().ifindex,
        },
        active: port.state().state == PortState::ACTIVE,
        mtu: port.state().active_mtu,
        gids: port.gids().map(|(index, gid)| (index as u8, Gid(gid))).collect(),
        hardware: port.hardware(),
        membership: None,
        has_driver: info.has_driver,
    })
}

impl Cm {
    pub fn new(now: Instant) -> Self {
        Self {
            local: Manager::new(seed()),
            ethernet: Vec::new(),
            attached: AttachedHcas::default(),
            hosts: Hosts::new(now),
            dormant: BTreeMap::new(),
            homes: HashMap::new(),
            owners: IdOwners::default(),
            armed: ArmedFaults::default(),
            questions: Questions::default(),
            has_news: false,
            epoch: now,
            outputs: Outputs::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.local.is_idle()
    }

    /// Whether a process of the last daemon may still come back for its ids.
    pub fn awaits_clients(&self) -> bool {
        self.owners.any_is_awaited()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let local = self.local.deadline().map(|time| self.epoch + time);
        [local, self.attached.deadline(), self.hosts.deadline(), self.owners.next_check]
            .into_iter()
            .flatten()
            .min()
    }

    /// Takes the Ethernet ports as they are now. `exists` says which HCAs are still devices.
    pub fn set_devices(
        &mut self,
        ports: Vec<PortView>,
        exists: impl Fn(DeviceId) -> bool,
        fabric: Option<&Fabric>,
        now: Instant,
    ) {
        self.ethernet = ports;
        self.questions.forget_deleted(&exists);
        self.attached.all.retain(|&device, _| exists(device));
        self.outputs.push_once(Output::RefreshAttached);
        self.show_local_ports(now);
        let is_used =
            |home: &Home| self.homes.values().any(|it| it == home) || self.owners.any_is_on(home);
        self.hosts.set_devices(exists, is_used, fabric, now);
    }

    fn show_local_ports(&mut self, now: Instant) {
        let ports = self.ethernet.iter().cloned().chain(self.attached.views());
        self.local.set_ports(ports.collect(), now - self.epoch);
    }

    /// Takes a driver's InfiniBand device as it is now. It is due after any change to its ports.
    pub fn refresh_attached(&mut self, info: &DeviceInfo, fabric: &Fabric, now: Instant) {
        let new = || HcaPorts::new(external::NODE, info.clone());
        if self.attached.all.entry(info.id).or_insert_with(new).refresh(Some(fabric)) {
            self.show_local_ports(now);
        }
    }

    /// Takes a datagram of the manager's class that has come to a driver's InfiniBand port.
    pub fn receive_packet(&mut self, at: DevicePort, packet: &Packet, now: Instant) {
        self.attached.receive(&mut self.local, at, packet, now - self.epoch);
        self.has_news = true;
    }

    pub fn take_sa_answer(&mut self, answer: SaAnswer) {
        if let Some((home, question)) = self.questions.close(answer.ticket)
            && let Some(manager) = self.manager_at(home.as_ref())
        {
            manager.on_sa_answer(question, answer.outcome.as_deref().map_err(|errno| *errno));
            self.has_news = true;
        }
    }

    /// Whether [`Self::output`] is due, although only datagrams have come.
    pub fn has_output(&self) -> bool {
        self.has_news
    }

    pub fn found_path(&mut self, from: ConnectionId, path: FoundPath) {
        self.attached.found(&mut self.local, from, path);
    }

    /// Puts a connection's ids on the host of these HCAs, unless it has a host already.
    pub fn set_home(&mut self, connection: ConnectionId, hcas: &[(NodeId, &DeviceInfo)]) {
        if hcas.is_empty() || self.homes.contains_key(&connection) {
            return;
        }
        let mut home: Home = hcas.iter().map(|(_, info)| info.id).collect();
        home.sort();
        if !self.hosts.all.contains_key(&home) {
            let manager = self.dormant.remove(&home).unwrap_or_else(|| Manager::new(seed()));
            self.hosts.add(home.clone(), manager, hcas);
        }
        self.homes.insert(connection, home);
    }

    fn host_of(
        &mut self,
        connection: ConnectionId,
        fabric: Option<&Fabric>,
        now: Instant,
    ) -> Option<&mut Host> {
        self.hosts.refreshed(self.homes.get(&connection)?, fabric, now)
    }

    fn managers(&mut self) -> impl Iterator<Item = (Option<&Home>, &mut Manager)> {
        let hosts = self.hosts.all.iter_mut().map(|(home, host)| (home, &mut host.manager));
        let on_fabric = hosts.chain(&mut self.dormant).map(|(home, it)| (Some(home), it));
        [(None, &mut self.local)].into_iter().chain(on_fabric)
    }

    fn manager_at(&mut self, home: Option<&Home>) -> Option<&mut Manager> {
        self.managers().find(|(at, _)| *at == home).map(|(_, manager)| manager)
    }

    /// Names the owner of the caller's ids. A process that has ids already comes `again`.
    pub fn register(
        &mut self,
        caller: &Caller,
        owner: Owner,
        again: bool,
        fabric: Option<&Fabric>,
        now: Instant,
    ) -> Result<()> {
        let home = self.homes.get(&caller.id).cloned();
        let is_known = self.owners.recognises(caller, owner, home.as_ref())?;
        if !is_known {
            self.release(owner, now);
            if again {
                self.outputs.push(Output::IdsLost(caller.id));
            }
        }
        self.owners.connect(caller, owner, home.clone());
        if let Some(home) = &home {
            self.hosts.refreshed(home, fabric, now);
        }
        if is_known && let Some(manager) = self.manager_at(home.as_ref()) {
            manager.remove_ids_without_device(owner);
            for handle in manager.handles_of(owner).collect::<Vec<_>>() {
                self.owners.set_claim(owner, handle, caller.account.claim(Resource::CmIds, 1).ok());
            }
        }
        Ok(())
    }

    pub fn call(
        &mut self,
        caller: &Caller,
        request: CmRequest,
        fabric: Option<&Fabric>,
        now: Instant,
    ) -> Result<CmReply> {
        let claim = match &request {
            // HCAs may come on top of the devices on netdevs.
            CmRequest::Create { devices: Some(devices), .. }
                if devices.len() > MAX_DEVICES + MAX_PLACED =>
            {
                return Err(Refusal::new(
                    Errno::EINVAL,
                    "the id names more devices than there are",
                ));
            }
            CmRequest::Create { .. } => Some(caller.account.claim(Resource::CmIds, 1)?),
            CmRequest::On(..) => None,
        };
        let owner = match self.owners.of(caller.id) {
            Some(owner) => owner,
            None => {
                // A connection that has given no name cannot get its ids again.
                let owner = Owner(seed());
                self.register(caller, owner, false, fabric, now)?;
                owner
            }
        };
        if let CmRequest::On(handle, Action::Destroy) = request {
            self.owners.set_claim(owner, handle, None);
        }
        let time = now - self.epoch;
        let due = self.fault_for(caller, &request);
        let fault = due.map(|due| due.fault);
        let reply = match self.host_of(caller.id, fabric, now) {
            Some(host) => host.call(owner, request, fault, time)?,
            None => self.call_local(caller.id, owner, request, fault, now)?,
        };
        if let Some(due) = due {
            self.use_up(due, caller.pid);
        }
        if let CmReply::Created(handle) = reply {
            self.owners.set_claim(owner, handle, claim);
        }
        Ok(reply)
    }

    fn call_local(
        &mut self,
        connection: ConnectionId,
        owner: Owner,
        request: CmRequest,
        fault: Option<AttemptFault>,
        now: Instant,
    ) -> Result<CmReply> {
        let bound = ip_to_bind(&request);
        if let CmRequest::On(_, Action::Listen { .. } | Action::ResolveAddress { .. }) = request {
            self.outputs.push(Output::OpenQp1);
        }
        let reply = self.local.call_with_fault(owner, request, fault, now - self.epoch);
        if let Some((handle, lookup)) = self.local.take_lookup()
            && !self.attached.look_up(handle, lookup, now)
        {
            self.outputs.push(Output::Lookup { caller: Some(connection), handle, lookup });
        }
        reply.map_err(|uhca_cm::Error(errno, reason)| match Errno::from_raw(errno) {
            Errno::ENODEV if bound.is_some_and(|ip| !is_this_hosts(ip)) => {
                Refusal::new(Errno::EADDRNOTAVAIL, "that is no address of this host")
            }
            errno => Refusal::new(errno, reason),
        })
    }

    /// Takes a datagram that has come to QP1 of an Ethernet port.
    pub fn receive(&mut self, path: &Path, mad: Mad, now: Instant) {
        self.local.receive(path, mad, now - self.epoch);
    }

    /// Gives the first ids on a device from the handle `from` on, as many as fit a message.
    pub fn report(&mut self, caller: &Caller, device: DeviceId, from: u32) -> Vec<CmIdReport> {
        const PAGE: usize = 512;
        let owners = std::mem::take(&mut self.owners);
        let mut ids = Vec::new();
        for (_, manager) in self.managers() {
            ids.extend(uhca_cm::report_ids(manager, device, |it| owners.pid_for(it, caller.user)));
        }
        self.owners = owners;
        ids.retain(|id| id.handle.0 >= from);
        ids.sort_unstable_by_key(|id| id.handle);
        ids.truncate(PAGE);
        ids
    }

    pub fn is_resolving(&self, handle: Handle) -> bool {
        self.local.is_resolving(handle)
    }

    pub fn end_lookup(&mut self, handle: Handle, outcome: std::result::Result<(IpAddr, u32), i32>) {
        self.local.on_address_resolved(handle, outcome);
    }

    pub fn cancel_lookup(&mut self, handle: Handle) {
        if self.is_resolving(handle) {
            self.local.cancel_lookup(handle);
        }
    }

    /// Gives an InfiniBand device an IP interface, which has no address until [`Self::set_netdev`].
    pub fn add_interface(
        &mut self,
        owner: ConnectionId,
        spec: InterfaceSpec,
    ) -> Result<InterfaceId> {
        if let Some(ports) = self.attached.all.get_mut(&spec.device) {
            self.outputs.push_once(Output::RefreshAttached);
            return ports.add_interface(owner, spec);
        }
        let is_own = self.homes.get(&owner).is_some_and(|home| home.contains(&spec.device));
        let hca = self.hosts.hcas.get_mut(&spec.device).filter(|hca| is_own && hca.is_present);
        let hca =
            hca.ok_or_else(|| Refusal::new(Errno::ENODEV, "the connection is not on that HCA"))?;
        hca.ports.add_interface(owner, spec)
    }

    pub fn set_netdev(
        &mut self,
        id: InterfaceId,
        netdev: Netdev,
        fabric: Option<&Fabric>,
        now: Instant,
    ) {
        if let Some(hca) = self.hosts.hcas.get_mut(&id.device) {
            hca.ports.set_netdev(id.partition, netdev);
            self.hosts.refresh_hca(id.device, fabric, now);
        } else if let Some(ports) = self.attached.all.get_mut(&id.device) {
            ports.set_netdev(id.partition, netdev);
            self.outputs.push_once(Output::RefreshAttached);
        }
    }

    /// Ends the ids and interfaces of a connection that has closed.
    pub fn release_connection(&mut self, id: ConnectionId, fabric: Option<&Fabric>, now: Instant) {
        self.armed.release_connection(id);
        if let Some(owner) = self.owners.of(id) {
            self.release(owner, now);
        }
        for device in self.homes.remove(&id).unwrap_or_default() {
            self.hosts.hcas.entry(device).and_modify(|hca| hca.ports.remove_interfaces_of(id));
            self.hosts.refresh_hca(device, fabric, now);
        }
        for ports in self.attached.all.values_mut() {
            ports.remove_interfaces_of(id);
            self.outputs.push_once(Output::RefreshAttached);
        }
    }

    fn release(&mut self, owner: Owner, now: Instant) {
        let time = now - self.epoch;
        if let Some(client) = self.owners.remove(owner)
            && let Some(manager) = self.manager_at(client.home.as_ref())
        {
            manager.release(owner, time);
        }
    }

    /// Runs the timers and the managers. Their events wait for [`Self::send_events`].
    pub fn output(&mut self, fabric: Option<&mut Fabric>, now: Instant) -> Option<Output> {
        if let Some(output) = self.outputs.pop() {
            return Some(output);
        }
        for owner in self.owners.find_lost(now) {
            self.release(owner, now);
        }
        let time = now - self.epoch;
        self.local.expire(time);
        for (connection, address) in self.attached.search(&mut self.local, now) {
            self.outputs.push(Output::FindPath(connection, address));
        }
        while let Some(output) = self.local.output() {
            match output {
                uhca_cm::Output::Event(owner, event) => {
                    self.owners.queue_event(&mut self.local, owner, event, time);
                }
                uhca_cm::Output::Send(ifindex, path, mad) => {
                    return Some(Output::Send { ifindex, path, mad });
                }
                uhca_cm::Output::Lookup(handle, lookup) => {
                    if !self.attached.look_up(handle, lookup, now) {
                        return Some(Output::Lookup { caller: None, handle, lookup });
                    }
                }
                uhca_cm::Output::AskSa { question, from, mad, timeout_millis } => {
                    self.questions.ask(None, question, from, *mad, timeout_millis);
                }
                uhca_cm::Output::Forward(route, mad) => {
                    if let Some((port, packet)) = attached::packet(&route, &mad) {
                        return Some(Output::Forward(port, packet));
                    }
                }
            }
        }
        self.hosts.run(&mut self.owners, &mut self.questions, fabric, now);
        self.has_news = false;
        while let Some((question, from, query)) = self.questions.unsent.pop_front() {
            // The administrator knows only ports, and several hosts may share one.
            if matches!(question, Question::Leave(group) if self.managers().any(|(_, it)| it.needs(&group)))
            {
                self.questions.close(query.ticket);
            } else {
                self.outputs.push(Output::AskSa(from, query));
            }
        }
        self.outputs.pop()
    }

    /// Hands the events to `send`, which says how many notices wait, or `None` if it has failed.
    /// The changes must have been saved, so that the next daemon knows of each event.
    pub fn send_events(&mut self, send: impl FnMut(ConnectionId, Notice) -> Option<usize>) {
        let manager_at = |home: Option<&Home>| match home {
            None => Some(&self.local),
            Some(home) => self.hosts.all.get(home).map(|host| &host.manager),
        };
        self.owners.send_events(manager_at, send);
    }

    /// Gives the memory of ids that have ended back to the system.
    pub fn shrink(&mut self) {
        let mut has_shrunk = false;
        for (_, manager) in self.managers() {
            has_shrunk |= manager.shrink();
        }
        if has_shrunk {
            self.owners.shrink();
            process::return_free_memory();
        }
    }
}

impl Persistent for Cm {
    fn log_file(&self) -> LogFile {
        LogFile { must_be_current: true, ..LogFile::new("cm.journal") }
    }

    fn restore(&mut self, log: &[u8], now: Instant) -> anyhow::Result<()> {
        let mut records = BTreeMap::<_, Vec<_>>::new();
        for entry in format::parse(log).context("it is of another version")? {
            match entry {
                Entry::Client(owner, saved) => self.owners.restore_client(owner, saved, now),
                Entry::Event(owner, serial, event) => {
                    self.owners.restore_event(owner, serial, event)
                }
                Entry::Armed(lasting) => self.armed = ArmedFaults::restore(lasting),
                Entry::Record(home, record) => records.entry(home).or_default().push(record),
            }
        }
        for (home, records) in records {
            let manager = Manager::restore(seed(), records, now - self.epoch);
            match home {
                Some(home) => drop(self.dormant.insert(home, manager)),
                None => self.local = manager,
            }
        }
        Ok(())
    }

    fn take_changes(&mut self) -> Changes {
        let mut entries = std::mem::take(&mut self.owners.unsaved);
        if std::mem::take(&mut self.armed.is_unsaved) {
            entries.push(Entry::Armed(self.armed.lasting()));
        }
        for (home, manager) in self.managers() {
            entries.extend(
                manager.take_changes().into_iter().map(|it| Entry::Record(home.cloned(), it)),
            );
        }
        if entries.is_empty() { Changes::None } else { Changes::Append(format::batch(&entries)) }
    }

    fn snapshot(&mut self) -> Option<Vec<u8>> {
        let mut entries = self.owners.snapshot();
        entries.push(Entry::Armed(self.armed.lasting()));
        for (home, manager) in self.managers() {
            entries
                .extend(manager.records().into_iter().map(|it| Entry::Record(home.cloned(), it)));
        }
        Some(format::snapshot(&entries))
    }
}
