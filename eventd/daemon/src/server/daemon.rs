//! Makes the services, and hands each one's outputs to those that they concern.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use mio::Poll;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use uhca_cm::Lookup;
use uhca_control::cm::Handle;
use uhca_control::message::Notice;
use uhca_ipc::location::{Location, RUNTIME_DIR_VAR};
use uhca_link::watchdog::DEFAULT_INTERVAL;
use uhca_pages::counters::CounterPage;
use uhca_pages::device::DevicePort;

use super::counter_refresh::CounterSources;
use crate::clients::{Clients, Registrations};
use crate::cm::{self, Cm};
use crate::config::ConfigFile;
use crate::counter_faults::CounterFaults;
use crate::devices::{self, Devices, Origin};
use crate::endpoints::{self, Endpoints};
use crate::fabric::{self, FabricService};
use crate::hardware::Hardware;
use crate::kernel::{ForeignInterfaces, LinkMonitor, Queries, Routes};
use crate::lifetime::{AlreadyRunning, Lifetime, Mode, RuntimeDir, Standby};
use crate::os::client_fd;
use crate::os::watch::{Wake, Watched, Watcher};
use crate::peer::ConnectionId;
use crate::state::{Persistent, Store};
use crate::umad::UmadSockets;
use crate::wire::{self, EthernetPort, Wire};
use crate::xrc::XrcDomains;

/// What has failed for want of files or memory is tried again this much later.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// For so long a restarted daemon expects the clients of the last, and so would be missed.
const EXPECTS_CLIENTS: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The next daemon starts afresh.
    Final,
    /// A signal has come, as for an upgrade. The next daemon takes over.
    Signal,
    /// The next daemon is waiting for the directory.
    Displaced,
}

/// How a daemon is to run.
pub struct Settings<'a> {
    pub mode: Mode,
    pub config: Option<&'a Path>,
    /// This starts the process that takes the daemon's place if it dies, which calls `stand_by`.
    pub standby: Option<Command>,
    /// Whether the daemon is itself such a process.
    pub is_restart: bool,
}

pub struct Daemon {
    /// This is dropped first: a client that sees its connection close can start the next daemon.
    pub(super) dir: RuntimeDir,
    pub(super) poll: Poll,
    pub(super) watcher: Watcher,
    pub(super) listener: Watched<UnixListener>,
    pub(super) signals: Watched<SignalFd>,
    pub(super) clients: Clients,
    pub(super) registrations: Registrations,
    pub(super) umad: UmadSockets,
    pub(super) links: LinkMonitor,
    pub(super) interfaces: ForeignInterfaces,
    pub(super) queries: Queries,
    pub(super) routes: Routes,

    pub(super) devices: Devices,
    pub(super) endpoints: Endpoints,
    pub(super) xrc: XrcDomains,
    pub(super) cm: Cm,
    pub(super) counter_faults: CounterFaults,
    pub(super) fabric: FabricService,
    pub(super) hardware: Hardware,
    pub(super) wire: Wire,
    pub(super) lifetime: Lifetime,
    pub(super) store: Store,
    pub(super) config: Option<ConfigFile>,

    pub(super) standby: Option<Standby>,
    pub(super) is_restart: bool,
    pub(super) expects_clients_until: Option<Instant>,
    pub(super) retry_at: Option<Instant>,
    /// These connections are served again at `retry_at`.
    pub(super) throttled: BTreeSet<ConnectionId>,
    pub(super) stopping: Option<Stop>,
}

impl Daemon {
    /// Claims the directory and listens there. Fails with [`AlreadyRunning`] if it is taken.
    ///
    /// Blocks the signals that it handles, so call it on the thread that will [`Self::run`].
    pub fn start(location: &Location, settings: Settings) -> anyhow::Result<Self> {
        let Settings { mode, config, standby, is_restart } = settings;
        // Every context and every connection costs files.
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        if let Err(error) = setrlimit(Resource::RLIMIT_NOFILE, hard, hard) {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }
        let poll = Poll::new()?;
        let watcher = Watcher::new(poll.registry().try_clone()?);
        let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
        // A write beyond `ulimit -f` then fails, and is reported.
        (signals | Signal::SIGXFSZ).thread_block()?;
        let signals =
            SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        client_fd::start();
        let config = config.map(ConfigFile::new);
        // The file is read first, so that a bad file leaves no runtime directory behind.
        let contents = config.as_ref().map(ConfigFile::read).transpose()?;

        let udp_port = wire::udp_port(contents.as_ref().and_then(|contents| contents.udp_port))?;

        let unusable = |error| {
            anyhow::anyhow!(
                "cannot use the runtime directory {:?}: {error}; \
                 set {RUNTIME_DIR_VAR} to a directory of your own",
                location.dir
            )
        };
        let shared = mode == Mode::System;
        let dir = RuntimeDir::claim(location, shared).map_err(unusable)?;
        let dir = dir.ok_or_else(|| AlreadyRunning(location.dir.clone()))?;
        let links = LinkMonitor::start(&watcher)?;
        let now = Instant::now();
        let mut daemon = Self {
            dir,
            poll,
            listener: watcher.watch(RuntimeDir::unbound_listener()?, Wake::Listener)?,
            signals: watcher.watch(signals, Wake::Signal)?,
            clients: Clients::new(getrlimit(Resource::RLIMIT_NOFILE)?.0),
            registrations: Registrations::default(),
            umad: UmadSockets::new(watcher.clone()),
            interfaces: ForeignInterfaces::default(),
            queries: Queries::new(&watcher)?,
            routes: Routes::new(&watcher)?,
            devices: Devices::new(&location.dir, links.source.netdevs().clone())
                .map_err(unusable)?,
            endpoints: Endpoints::new()?,
            xrc: XrcDomains::default(),
            cm: Cm::new(now),
            counter_faults: CounterFaults::default(),
            fabric: FabricService::default(),
            hardware: Hardware::new(&watcher)?,
            wire: Wire::new(udp_port, watcher.clone()),
            lifetime: Lifetime::new(mode, &watcher)?,
            store: Store::open(&location.dir),
            config,
            standby: standby.map(Standby::new),
            is_restart,
            expects_clients_until: is_restart.then(|| now + EXPECTS_CLIENTS),
            retry_at: None,
            throttled: BTreeSet::new(),
            stopping: None,
            links,
            watcher,
        };
        daemon.endpoints.directory().set_udp_port(udp_port);
        daemon.restore(now);
        match daemon.config.as_mut().zip(contents) {
            Some((file, contents)) => {
                file.start(contents, &mut daemon.devices, &mut daemon.hardware)?
            }
            None => {
                daemon.devices.set_configured(|_| false);
                daemon.hardware.set_origins(|_, _| Origin::Hand);
            }
        }
        daemon.hardware.open_all(&mut daemon.devices, &mut daemon.fabric);
        daemon.update_standby();
        daemon.dir.listen(&daemon.listener, shared).map_err(unusable)?;
        daemon.listener.rearm()?;
        tracing::info!("listening in {:?}", location.dir);
        Ok(daemon)
    }

    /// A service is saved and restored because it stands in this list.
    fn persistent(&mut self) -> (&mut Store, [&mut dyn Persistent; 8]) {
        let Self { store, lifetime, devices, endpoints, wire, fabric, hardware, cm, .. } = self;
        (
            store,
            [lifetime, devices, endpoints, wire, fabric, hardware, cm, &mut self.counter_faults],
        )
    }

    pub(super) fn counters(&mut self) -> CounterSources<'_> {
        let Self { devices, endpoints, fabric, .. } = self;
        CounterSources { devices, endpoints, fabric, faults: &mut self.counter_faults }
    }

    fn restore(&mut self, now: Instant) {
        let (store, mut services) = self.persistent();
        store.restore(&mut services, now);
        self.hardware.reserve_names(&mut self.devices);
        if let Some(id) = self.fabric.subnet().and_then(|subnet| subnet.last_device_id()) {
            self.devices.reserve_ids_up_to(id);
        }
        // The loop does not run yet, so this thread may wait for the drivers of adopted devices.
        if let Some(request) = self.devices.begin_scan(now) {
            let result = request.run(&self.links.source.querier());
            self.drain_netlink();
            self.devices.end_scan(result);
        }
    }

    /// Carries out all that the services have queued, and saves what has changed. No reply and no
    /// event of the connection manager leaves before this has run.
    pub(super) fn dispatch(&mut self) {
        loop {
            self.dispatch_fabric();
            if let Some(output) = self.devices.output() {
                self.on_devices_output(output);
            } else if let Some(endpoints::Output::OwnersChanged) = self.endpoints.output() {
                self.wire.steer(&self.endpoints);
            } else if let Some(output) = self.wire.output() {
                self.on_wire_output(output);
            } else if !self.dispatch_cm() {
                break;
            }
        }
        let (store, mut services) = self.persistent();
        store.save(&mut services, Instant::now());
        self.cm.send_events(|id, notice| self.clients.notify(id, notice));
    }

    /// This is all that most datagrams of a subnet manager need.
    pub(super) fn dispatch_fabric(&mut self) {
        let now = Instant::now();
        self.store.save_one(&mut self.fabric, now);
        while let Some(output) = self.fabric.output(&self.devices, now) {
            match output {
                fabric::Output::ReachChanged => self.endpoints.directory().advance_generation(),
                fabric::Output::PortState { device, port, state } => {
                    self.hardware.set_lids(DevicePort { device, number: port }, &state);
                    self.devices.set_hca_port(device, port, *state);
                    // This cannot wait for `dispatch`, since the next output may be a datagram.
                    self.show_attached_to_cm();
                    // This ends the grants that were made under the port's earlier LID or P_Keys.
                    self.endpoints.directory().advance_generation();
                }
                fabric::Output::PortEvent { device, port, event } => {
                    self.devices.send_hca_event(device, port, event);
                }
                fabric::Output::HcaUnused(device) => self.devices.retire_hca(device),
                fabric::Output::IssmGranted(file) => self.umad.grant_issm(file),
                fabric::Output::Trace(trace, nodes) => self.clients.report_mad(&trace, &nodes),
                fabric::Output::ForCm(port, packet) => self.cm.receive_packet(port, &packet, now),
                fabric::Output::FilesEnded(files) => self.umad.end(&files),
                fabric::Output::Transmit(port, packet) => self.hardware.send_packet(port, &packet),
                fabric::Output::Retrain { port, is_enabled } => {
                    self.hardware.retrain(port, is_enabled)
                }
            }
        }
        for subnet in self.fabric.subnets() {
            self.umad.flush(subnet);
            while let Some(answer) = subnet.layer.next_sa_answer() {
                self.cm.take_sa_answer(answer);
            }
        }
    }

    fn show_attached_to_cm(&mut self) {
        for device in self.devices.driven() {
            if let Some(subnet) = self.fabric.attached(device.info.id) {
                self.cm.refresh_attached(&device.info, subnet.model(), Instant::now());
            }
        }
    }

    /// Says whether the connection manager had any output.
    fn dispatch_cm(&mut self) -> bool {
        let mut had_output = false;
        while let Some(output) = self.cm.output(self.fabric.model_mut(), Instant::now()) {
            had_output = true;
            match output {
                cm::Output::RefreshAttached => self.show_attached_to_cm(),
                cm::Output::OpenQp1 => self.wire.open_qp1(),
                cm::Output::Send { ifindex, path, mad } => match cm::driver_port(ifindex) {
                    Some(port) => self.hardware.send_mad(port, &path, &mad),
                    None => self.wire.send_mad(ifindex, &path, &mad),
                },
                cm::Output::Lookup { caller, handle, lookup } => {
                    self.look_up(caller, handle, lookup)
                }
                cm::Output::Forward(port, packet) => {
                    if let Some(subnet) = self.fabric.attached(port.device) {
                        subnet.send(port.number, *packet, Instant::now());
                    }
                }
                cm::Output::AskSa(DevicePort { device, number }, query) => {
                    if let Some(subnet) = self.fabric.subnet_with_device(device)
                        && let Some(node) = subnet.hcas.node_of(device)
                    {
                        let from = uhca_control::fabric::PortId { node, number };
                        subnet.layer.ask_sa(&mut subnet.fabric, from, *query, Instant::now());
                        subnet.run(Instant::now());
                    }
                }
                cm::Output::FindPath(id, address) => {
                    _ = self.clients.notify(id, Notice::FindPath(address))
                }
                cm::Output::Fault(at, text) => {
                    let name = self.devices.get(at.device).map_or("", |it| &it.info.name);
                    self.clients.report_fault(name, at.number, &text);
                }
                cm::Output::IdsLost(id) => _ = self.clients.notify(id, Notice::CmLost),
            }
        }
        had_output
    }

    /// The subnet of a driver's port comes before the kernel's routes, as a link's own would.
    fn look_up(&mut self, caller: Option<ConnectionId>, handle: Handle, lookup: Lookup) {
        let Lookup { destination, ifindex, timeout_millis, .. } = lookup;
        let from = cm::driver_port(ifindex);
        let by_driver = self.devices.route_by_driver(from, destination);
        match by_driver.filter(|_| from.is_some() || ifindex == 0) {
            Some((port, source)) => {
                let until = Instant::now() + Duration::from_millis(timeout_millis.into());
                self.hardware.resolve(handle, (source, port), destination, until);
            }
            None if from.is_some() => self.cm.end_lookup(handle, Err(libc::ENETUNREACH)),
            None => self.routes.resolve(caller, handle, lookup),
        }
    }

    fn on_devices_output(&mut self, output: devices::Output) {
        match output {
            devices::Output::Changed => {
                self.publish_devices();
                self.registrations.announce(&self.devices, &mut self.clients);
            }
            devices::Output::LinksInUseChanged => self.poll_links_in_use(),
            devices::Output::AdoptionsChanged => {
                self.links.listen_to_uevents(self.devices.adopted().count() > 0, &self.watcher);
            }
            devices::Output::Event { report, ifindex } => self.links.add_report(report, ifindex),
            devices::Output::NetdevRemoved { ifindex } => self.links.reports.note_removal(ifindex),
            devices::Output::DeviceRemoved(id) => {
                _ = self.clients.notify(id, Notice::DeviceRemoved)
            }
            devices::Output::Disconnect(id) => self.release_connection(id),
        }
    }

    fn on_wire_output(&mut self, output: wire::Output) {
        match output {
            wire::Output::ListenAgain => self.clients.notify_all(|| Notice::ListenAgain),
            wire::Output::Forced(forced) => self.endpoints.directory().set_wire_forced(forced),
            wire::Output::Mad(path, mad) => self.cm.receive(&path, *mad, Instant::now()),
            wire::Output::Dropped { device, port, counter } => {
                self.endpoints.count(device, port, counter)
            }
        }
    }

    /// Shows the devices as they are now to providers, the connection manager and the wire.
    fn publish_devices(&mut self) {
        let exists = |id| self.devices.get(id).is_some();
        self.endpoints.forget_deleted(exists);
        self.counter_faults.forget_deleted(exists);
        self.endpoints.directory().set_gids(self.devices.gids());
        self.endpoints.directory().advance_generation();
        self.fabric.follow_devices(&self.devices, Instant::now());
        self.hardware.save_settings(&self.devices);
        let views = self.devices.own().flat_map(|it| cm::port_views(&it.info, it.ports()));
        self.cm.set_devices(views.collect(), exists, self.fabric.model(), Instant::now());
        // The ids of a deleted device tell their peers through its sockets, so those close last.
        self.dispatch_cm();
        let ports = self.devices.ethernet().flat_map(|device| {
            (1..).zip(device.ports()).map(|(number, port)| EthernetPort {
                device: device.info.id,
                device_name: device.info.name.clone(),
                number,
                ifindex: port.state().ifindex,
                netdev: port.netdev_name().to_owned(),
            })
        });
        self.wire.set_ports(ports.collect(), &self.endpoints);
    }

    pub(super) fn poll_links_in_use(&mut self) {
        let interval = self.config.as_ref().map_or(Some(DEFAULT_INTERVAL), |it| it.poll_interval);
        self.links.poll(self.devices.links_in_use(), interval);
    }

    /// Closes a connection, and has each service free what it had.
    pub(super) fn release_connection(&mut self, id: ConnectionId) {
        let Some(connection) = self.clients.get(id) else { return };
        let now = Instant::now();
        let has_endpoints = connection.notices.is_some();
        let contexts: Vec<_> = connection.contexts().collect();
        self.queries.take_deferred(id);
        if has_endpoints {
            self.send_last_acks(id);
        }
        for (context, device) in contexts {
            self.devices.close_context(device, (id, context));
        }
        self.devices.release_connection(id);
        self.counters().release_connection(id, now);
        for subnet in self.fabric.subnets() {
            subnet.release_connection(id, self.lifetime.has_lease(id), now);
        }
        self.hardware.release_connection(id);
        self.interfaces.release_connection(id);
        self.cm.release_connection(id, self.fabric.model(), now);
        self.wire.set_forced(id, false);
        if has_endpoints {
            // The peers of its ids are told before the sockets that it had borrowed close.
            self.dispatch_cm();
            self.xrc.release_connection(id, &mut self.endpoints);
            self.endpoints.release(id);
            self.endpoints.forget_deleted(|device| self.devices.get(device).is_some());
        }
        self.clients.remove(id);
        self.fabric.set_traced(self.clients.has_mad_monitors());
    }

    fn send_last_acks(&mut self, id: ConnectionId) {
        let pages = self.endpoints.pages_of(id).map(|(_, page)| CounterPage(page));
        for (port, path, ack) in pages.flat_map(endpoints::last_acks) {
            match self.devices.ifindex(port) {
                Some(ifindex) => self.wire.send_packet(ifindex, &path, &ack, &[]),
                None => self.hardware.send_for(id, port, &path, &ack),
            }
        }
    }

    /// Takes in all that the kernel has announced of links.
    pub(super) fn follow_links(&mut self) {
        self.drain_netlink();
        if self.devices.has_output() {
            self.dispatch();
        }
    }

    fn drain_netlink(&mut self) {
        let drained =
            self.devices.follow_netdevs(|mut report| self.links.source.drain(&mut report));
        if let Err(error) = drained {
            self.retry_after("follow the network interfaces", &error);
        }
    }

    pub(super) fn update_standby(&mut self) {
        let has_clients = !self.clients.is_empty() || self.expects_clients_until.is_some();
        if let Some(standby) = &mut self.standby {
            standby.update(has_clients || self.lifetime.is_counted_on(), &self.watcher);
        }
    }

    /// No new readiness will be signalled for what was left undone, so a timer has to.
    pub(super) fn retry_after(&mut self, action: &str, error: &io::Error) {
        tracing::warn!("cannot {action}: {error}");
        self.retry_soon();
    }

    pub(super) fn retry_soon(&mut self) {
        self.retry_at.get_or_insert(Instant::now() + RETRY_DELAY);
    }
}
