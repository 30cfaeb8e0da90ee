//! The event loop.

mod clients;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context;
use mio::{Events, Poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use uhca_ipc::location::{Location, RUNTIME_DIR_VAR};
use uhca_link::source::Source;
use uhca_link::watchdog::Watchdog;

use crate::cm::Cm;
use crate::config::ConfigFile;
use crate::connection::{Connection, ConnectionId};
use crate::device::Device;
use crate::devices::Devices;
use crate::endpoints::Endpoints;
use crate::fabric::Subnet;
use crate::in_flight::Leftovers;
use crate::lifetime::Lifetime;
use crate::routes::Routes;
use crate::runtime_dir::{AlreadyRunning, RuntimeDir};
use crate::shares::Shares;
use crate::standby::Standby;
use crate::state::Keeper;
use crate::survey::Surveys;
use crate::sysfs::Sysfs;
use crate::watch::{Wake, Watched, Watcher};
use crate::wire::{self, Wire};
use crate::{client_fd, service};

/// How soon to try again what failed for want of files or memory.
const RETRY: Duration = Duration::from_millis(100);
/// How long after its start a restarted daemon still expects the clients of the last.
const HOMECOMING: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// For one user; ends by itself when it is not needed.
    OnDemand,
    /// For one user; stays until it is stopped.
    User,
    /// For all users; stays until it is stopped.
    System,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    ForGood,
    /// By a signal, as for an upgrade. The next daemon takes over.
    ForNow,
    /// The next daemon is waiting for the directory.
    Displaced,
}

/// How a daemon is to run.
pub struct Settings<'a> {
    pub mode: Mode,
    pub config: Option<&'a Path>,
    /// Starts the process that takes its place if it dies; see [`crate::stand_by`].
    pub standby: Option<Command>,
    /// Whether it is itself such a process.
    pub is_restart: bool,
}

pub struct Daemon {
    /// Dropped first: a client that sees its connection close can start the next daemon at once.
    dir: RuntimeDir,
    poll: Poll,
    listener: Watched<UnixListener>,
    signals: Watched<SignalFd>,
    pub(crate) config: Option<ConfigFile>,
    pub(crate) keeper: Keeper,
    pub(crate) next_connection: u64,
    retry_at: Option<Instant>,
    /// The connections that are served again at `retry_at`.
    put_off: BTreeSet<ConnectionId>,
    pub(crate) watcher: Watcher,
    pub(crate) connections: HashMap<ConnectionId, Connection>,
    pub(crate) lifetime: Lifetime,
    standby: Option<Standby>,
    pub(crate) is_restart: bool,
    homecoming_ends: Option<Instant>,
    pub(crate) surveys: Surveys,
    pub(crate) routes: Routes,
    shares: Shares,
    leftovers: Leftovers,
    pub(crate) devices: Devices,
    pub(crate) endpoints: Endpoints,
    pub(crate) wire: Wire,
    pub(crate) cm: Cm,
    pub(crate) fabric: Option<Subnet>,
    /// Each with how many datagrams it has missed since the last that it got.
    pub(crate) mad_monitors: HashMap<ConnectionId, u64>,
    /// Whether anything has happened that [`Self::do_chores`] must follow up.
    pub(crate) has_chores: bool,
    pub(crate) stopping: Option<Stop>,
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
        let mut config = config.map(ConfigFile::new);
        // Read first, so that a bad file leaves no runtime directory behind.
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
        let keeper = Keeper::open(&location.dir);
        let inherited = keeper.inherited();
        let endpoints = Endpoints::new(&inherited.blocks)?;
        endpoints.directory().set_udp_port(udp_port);
        let source = Source::open().context("cannot list the network interfaces by rtnetlink")?;
        let watchdog = Watchdog::start(source.asker()).context("cannot start to poll links")?;
        let watchdog = watcher.watch(watchdog, Wake::BarrierPassed)?;
        let sysfs = Sysfs::create(&location.dir).map_err(unusable)?;
        let mut devices =
            Devices::new(watcher.watch(source, Wake::Netlink)?, watchdog, sysfs, watcher.clone());
        devices.restore(inherited);
        let fabric = Subnet::take_over(&location.dir, &mut devices);
        if let Some((file, contents)) = config.as_mut().zip(contents) {
            file.start(contents, inherited, &mut devices)?;
        }
        let lifetime = Lifetime::new(mode, inherited, &watcher)?;
        let (surveys, routes) = (Surveys::new(&watcher)?, Routes::new(&watcher)?);
        let mut standby = standby.map(Standby::new);
        standby.iter_mut().for_each(|standby| standby.update(is_restart, &watcher));
        let listener = dir.listen(shared).map_err(unusable)?;
        tracing::info!("listening in {:?}", location.dir);
        Ok(Self {
            dir,
            poll,
            listener: watcher.watch(listener, Wake::Listener)?,
            signals: watcher.watch(signals, Wake::Signal)?,
            config,
            next_connection: 0,
            retry_at: None,
            connections: HashMap::new(),
            put_off: BTreeSet::new(),
            lifetime,
            standby,
            is_restart,
            homecoming_ends: is_restart.then(|| Instant::now() + HOMECOMING),
            surveys,
            routes,
            leftovers: Leftovers::default(),
            shares: Shares::new(getrlimit(Resource::RLIMIT_NOFILE)?.0),
            devices,
            endpoints,
            wire: Wire::new(&inherited.socket_groups),
            cm: Cm::open(&location.dir, !inherited.incarnations.is_empty()),
            fabric,
            mad_monitors: HashMap::new(),
            has_chores: true,
            watcher,
            stopping: None,
            keeper,
        })
    }

    /// Serves until it is stopped, or no longer needed.
    pub fn run(mut self) -> anyhow::Result<()> {
        service::ready();
        self.take_stored_vaults();
        let mut events = Events::with_capacity(256);
        let mut chores_at = None;
        while self.stopping.is_none() {
            let now = Instant::now();
            if self.fabric.as_ref().and_then(Subnet::deadline).is_some_and(|time| time <= now) {
                self.expire_fabric(now);
            }
            // A manager wakes the loop for each of its datagrams, which leave no chores.
            if self.has_chores || chores_at.is_some_and(|time| time <= now) {
                self.do_chores(now);
                if self.lifetime.is_over(self.is_in_use(), &self.keeper.dir, now)
                    || self.stopping.is_some()
                {
                    break;
                }
                self.homecoming_ends.take_if(|time| *time <= now);
                self.update_standby();
                let times = [
                    self.lifetime.deadline(),
                    self.standby.as_ref().and_then(Standby::deadline),
                    self.homecoming_ends,
                    self.surveys.deadline(),
                    self.routes.deadline(),
                    self.retry_at,
                    self.leftovers.next_look,
                    self.devices.deadline(),
                    self.cm.deadline(),
                    self.wire.deadline(),
                    self.keeper.grace_ends,
                ];
                chores_at = times.into_iter().flatten().min();
            }
            let fabric_at = self.fabric.as_ref().and_then(Subnet::deadline);
            let deadline =
                [chores_at, fabric_at, self.has_chores.then_some(now)].into_iter().flatten().min();
            match self.poll.poll(&mut events, deadline.map(|time| time - Instant::now())) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result.context("cannot wait for events")?,
            }
            for event in &events {
                if let Some(wake) = self.watcher.meaning(event.token()) {
                    self.handle(wake);
                }
                if self.stopping.is_some() {
                    self.do_chores(Instant::now());
                    break;
                }
            }
        }
        tracing::info!("stopping");
        self.part_with_fabric();
        service::stopping();
        self.dir.keeps_state = match self.stopping {
            Some(Stop::Displaced) => true,
            Some(Stop::ForNow) => self.has_an_estate(),
            Some(Stop::ForGood) | None => false,
        };
        if !self.dir.keeps_state {
            self.wire.close();
        }
        // Nobody is in charge of an on-demand daemon, so a signal must not leave its clients without one.
        let comes_back = self.stopping == Some(Stop::ForNow)
            && self.lifetime.mode == Mode::OnDemand
            && !self.connections.is_empty();
        self.standby.iter_mut().filter(|_| !comes_back).for_each(Standby::dismiss);
        Ok(())
    }

    /// All that follows from what has happened, and from the time.
    fn do_chores(&mut self, now: Instant) {
        self.has_chores = false;
        if self.retry_at.take_if(|time| *time <= now).is_some() {
            self.handle(Wake::Netlink);
            self.handle(Wake::Listener);
            std::mem::take(&mut self.put_off).into_iter().for_each(|id| self.serve(id));
            self.has_chores = false;
        }
        self.devices.expire(now);
        self.run_routes();
        self.run_cm();
        self.send_notices();
        self.close_dismissed();
        self.publish_changes();
        self.look_for_freed_ports();
        self.shrink_cm();
        self.leftovers.expire(now);
        self.end_grace(now);
        // Last, since all else may leave questions for it.
        self.run_surveys(now);
        self.save_state();
    }

    /// Whether anything would be lost if the next daemon began afresh.
    fn has_an_estate(&self) -> bool {
        let is_configured =
            |it: &Device| self.config.as_ref().is_some_and(|file| file.has_made(it.info.id));
        self.connections.values().any(|it| it.notices.is_some() || !it.contexts.is_empty())
            || self.keeper.grace_ends.is_some()
            || self.cm.awaits_clients()
            || self.fabric.is_some()
            || self.devices.adopted().any(|(_, kernel)| kernel.in_file.is_none())
            || self
                .devices
                .iter()
                .any(|it| it.has_settings() || !it.automatic && !is_configured(it))
    }

    fn is_in_use(&self) -> bool {
        let is_set_up = self.fabric.is_some()
            || self.devices.adopted().next().is_some()
            || self.devices.iter().any(Device::is_set_by_hand);
        !self.connections.is_empty()
            || !self.cm.is_idle()
            || is_set_up && !self.lifetime.is_released
    }

    fn update_standby(&mut self) {
        let has_clients = !self.connections.is_empty() || self.homecoming_ends.is_some();
        let is_needed = has_clients || self.lifetime.is_counted_on();
        self.standby.iter_mut().for_each(|standby| standby.update(is_needed, &self.watcher));
    }

    fn handle(&mut self, wake: Wake) {
        self.has_chores |= !matches!(wake, Wake::Mads(_) | Wake::RoomForMads(_));
        match wake {
            Wake::Signal => self.take_signals(),
            Wake::Netlink | Wake::BarrierPassed => self.follow_links(),
            Wake::Uevent => self.devices.follow_uevents(),
            Wake::Helper => {}
            Wake::StandbyEnded => self.standby.iter_mut().for_each(Standby::dismiss),
            Wake::Interface => self.cm.has_interface_news = true,
            Wake::Listener => self.accept(),
            Wake::Strays(place) => self.take_strays(place),
            Wake::Request(id) => self.serve(id),
            Wake::Mads(file) => self.serve_mads(file),
            Wake::RoomForMads(file) => self.flush_mads(file),
            Wake::ClientDied(id) => self.disconnect(id),
            Wake::LeaseEnded(id) => {
                self.lifetime.end_lease(id);
                self.release_hca_of(id);
            }
            Wake::RoomForNotices(id) => {
                let notices = self.connections.get_mut(&id).and_then(|it| it.notices.as_mut());
                if let Some(Err(error)) = notices.map(|notices| notices.flush()) {
                    tracing::debug!("connection {} misses notices: {error}", id.0);
                }
            }
            Wake::RoomForEvents(device, id, context) => {
                self.devices.audience(device).flush((id, context));
            }
        }
    }

    fn take_signals(&mut self) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            if signal.ssi_signo != Signal::SIGHUP as u32 {
                self.stopping = Some(Stop::ForNow);
                return;
            }
            service::reloading();
            // A netdev that was made just before the signal must be known.
            self.follow_links();
            match &mut self.config {
                Some(file) => file.reload(&mut self.devices),
                None => tracing::warn!("SIGHUP: there is nothing to reload without --config"),
            }
            self.publish_changes();
            service::ready();
        }
    }

    pub(crate) fn follow_links(&mut self) {
        if let Err(error) = self.devices.follow_links() {
            self.retry_later("follow the network interfaces", &error);
        }
        self.publish_changes();
    }

    /// Tells providers that what they remember about addresses may be out of date.
    pub(crate) fn publish_changes(&mut self) {
        if self.devices.take_changed() {
            self.keeper.is_stale = true;
            self.endpoints.forget_deleted(&self.devices);
            self.endpoints.directory().advance_generation();
            // First, since a deleted device says goodbye through its sockets.
            self.show_ports_to_cm();
            self.follow_netdevs();
        }
    }

    /// No new readiness will be signalled for what was left undone, so a timer has to.
    fn retry_later(&mut self, action: &str, error: &io::Error) {
        tracing::warn!("cannot {action}: {error}");
        self.retry_soon();
    }

    fn retry_soon(&mut self) {
        self.retry_at.get_or_insert(Instant::now() + RETRY);
    }
}
