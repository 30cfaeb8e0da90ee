//! What a shard's lock guards: an engine, its back end, and its standing with the daemon.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use uhca_control::counters::{Counter, CounterPage};
use uhca_control::device::DeviceId;
use uhca_control::directory::EndpointId;
use uhca_control::message::{Reply, Request};
use uhca_engine::qp::State;
use uhca_engine::{Caller, Engine};
use uhca_hal::capture::Capture;
use uhca_hal::faults::Faults;
use uhca_hal::roce::{Roce, Settings};
use uhca_hal::shm::Shm;
use uhca_hal::switch::Switch;
use uhca_hal::{Backend, Poller, Port, earlier};
use uhca_ipc::client::Error;
use uhca_ipc::location::{DIRECT_VAR, OFFLOAD_VAR, capture_file};
use uhca_ipc::shared::{Page, Rights};
use uhca_wire::{Gid, Operation, Path, Qpn};

use super::Adapter;
use super::daemon::Daemon;
use super::listening::{Listening, Need, socket_for};
use super::numbers::Numbers;
use crate::session;
use crate::verbs::object::refuse;

/// The token of the timer, which no back end uses.
const TIMER: u32 = u32::MAX;
/// Each side may make one, and both sides may be in this process.
const ROOM_FOR_LINKS: usize = 5 * uhca_control::link::WORDS;

/// Anyone on a real network may send a datagram. On lo there are only local peers.
fn datagram_need(port: &Port) -> Need {
    if port.is_loopback() { Need::IfForced } else { Need::Wanted }
}

/// What one round of receiving came upon.
#[derive(Debug, Clone, Copy, Default)]
pub struct Activity {
    pub any: bool,
    /// Requests that the program never sees, and so will not poll for.
    pub one_sided: bool,
}

pub struct Endpoint {
    pub engine: Engine,
    pub(super) backend: Faults<Capture<Switch>>,
    listening: Listening,
    daemon: Daemon,
    numbers: Numbers,
    counters: Arc<Page>,
    /// One for each row of `counters`.
    ports: Vec<(DeviceId, Port)>,
    timer: TimerFd,
    timer_due: Option<Duration>,
}

impl Endpoint {
    pub(super) fn new(adapter: &Adapter, index: usize) -> Result<Self, Error> {
        // Links are made later, when no verb can fail for it.
        Page::check_size_limit(uhca_control::link::WORDS)?;
        let poller = Poller::new(adapter.epoll.clone(), index as u32);
        let timer = TimerFd::new(
            ClockId::CLOCK_MONOTONIC,
            TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
        )?;
        let daemon = Daemon {
            session: adapter.session.clone(),
            directory: adapter.directory.clone(),
            endpoint: EndpointId::new(uhca_hal::random(), index),
            doorbells: adapter.doorbells.clone(),
            reserve: adapter.reserve.clone(),
        };
        let (counters, fd) = Page::create("uhca-counters", CounterPage::WORDS, Rights::Read)?;
        let (endpoint, kept) = (daemon.endpoint, fd.try_clone()?);
        daemon.session.call_and_keep(
            &Request::AddEndpoint { endpoint },
            &[fd.as_fd()],
            |standing, _, _| {
                standing.endpoints.push((endpoint, kept));
                Ok(())
            },
        )?;
        poller.watch(&timer, TIMER)?;
        let is_on = |variable| std::env::var_os(variable).is_none_or(|value| value != "0");
        let settings = Settings {
            udp_port: daemon.directory().udp_port(),
            loops_multicast: adapter.prefers_wire,
            offloads: is_on(OFFLOAD_VAR),
        };
        let roce = Roce::new(settings, poller);
        let mut shm = Shm::new(adapter.directory.clone(), Box::new(daemon.clone()));
        shm.allows_direct &= is_on(DIRECT_VAR);
        shm.anchor = adapter.anchor.unwrap_or(shm.anchor);
        let backend = Capture::new(
            Switch::new(shm, roce, daemon.clone().locator(), adapter.prefers_wire),
            capture_file().as_deref(),
        );
        let mut backend = Faults::new(backend, super::now);
        backend.arm(true);
        Ok(Self {
            engine: Engine::new(
                adapter.keys.clone(),
                adapter.in_flight.clone(),
                Arc::new(super::now),
            ),
            backend,
            listening: Listening::default(),
            daemon,
            numbers: Numbers::default(),
            counters: Arc::new(counters),
            ports: Vec::new(),
            timer,
            timer_due: None,
        })
    }

    pub(super) fn id(&self) -> EndpointId {
        self.daemon.endpoint
    }

    /// Port `number` of a device that has one.
    pub fn port(&mut self, device: DeviceId, page: &Arc<Page>, number: u8) -> Result<Port, Errno> {
        if let Some((_, port)) =
            self.ports.iter().find(|(id, port)| *id == device && port.number() == number)
        {
            return Ok(port.clone());
        }
        let row = self.ports.len();
        if row == CounterPage::ROWS {
            log::warn!("a process can use at most {row} ports");
            return Err(Errno::ENOMEM);
        }
        CounterPage(&self.counters).row(row).label(device, number);
        let port = Port::new(page.clone(), number, self.counters.clone(), row);
        self.ports.push((device, port.clone()));
        Ok(port)
    }

    /// Whether an InfiniBand port has dropped a packet for its P_Key or its Q_Key.
    pub fn has_violations(&self) -> bool {
        let keys = [Counter::DroppedBadPkey, Counter::DroppedBadQkey];
        let mut ports = self.ports.iter().filter(|(_, port)| port.is_infiniband());
        ports.any(|(_, port)| keys.iter().any(|&key| port.counted(key) != 0))
    }

    pub fn take_number(&mut self) -> Result<Qpn, Errno> {
        let Daemon { ref session, endpoint, .. } = self.daemon;
        let more = || {
            session.call_and_keep(
                &Request::AllocateBlock { endpoint },
                &[],
                |standing, reply, _| {
                    let Reply::Block(block) = reply else { return Err(Error::Unexpected) };
                    standing.blocks.push((endpoint, block));
                    Ok(block)
                },
            )
        };
        self.numbers.take(more).map_err(session::report)
    }

    /// Call it before the state of a QP changes: on an adapter, a packet that has arrived does not
    /// wait for the program.
    pub fn catch_up_for(&mut self, qp: Qpn) {
        let state = self.engine.qp(qp).map(|qp| qp.attributes().state);
        if matches!(state, Ok(State::Rtr | State::Rts | State::Sqd | State::Sqe)) {
            self.catch_up();
        }
    }

    pub fn give_back_number(&mut self, number: Qpn) {
        self.backend.hurry(number);
        self.numbers.give_back(number);
    }

    /// Makes sure that a QP on `port` can hear its peer at the end of `path`, or any peer.
    pub fn listen(
        &mut self,
        device: DeviceId,
        port: &Port,
        path: Option<&Path>,
    ) -> Result<(), Errno> {
        let (families, need): (&[bool], _) = match path {
            Some(path) if self.backend.uses_wire(port, path) => {
                (&[path.sgid.ip().is_ipv6()], Need::Required)
            }
            // The link is made with the first packet, when no verb can fail for it.
            Some(_) if !Page::has_room(ROOM_FOR_LINKS) => return Err(Errno::ENOMEM),
            Some(path) => (&[path.sgid.ip().is_ipv6()], Need::IfForced),
            None => (&[false, true], datagram_need(port)),
        };
        families.iter().try_for_each(|&ipv6| {
            let what = socket_for(device, port, ipv6, None);
            self.listening.ask(what, port, need, &self.daemon, &mut self.backend.roce)
        })
    }

    pub(super) fn listen_after_restart(&mut self) {
        self.listening.carry_over(&self.daemon, &mut self.backend.roce);
    }

    /// Fails the QPs of devices that have gone.
    pub(super) fn part_with_removed(&mut self) {
        self.catch_up();
        self.engine.fail_removed();
        self.listening.forget_removed(&mut self.backend.roce);
    }

    pub(super) fn listen_again(&mut self) {
        self.listening.renew(&self.daemon, &mut self.backend.roce);
    }

    pub fn attach(&mut self, device: DeviceId, qp: Qpn, group: Gid) -> Result<(), Errno> {
        let is_first = self.engine.members(&group).is_empty();
        self.engine.attach(qp, group).map_err(refuse)?;
        if is_first && let Err(error) = self.join(group) {
            let _ = self.engine.detach(qp, group);
            return Err(session::report(error));
        }
        let port = self.engine.qp(qp).map_err(refuse)?.port();
        let what = socket_for(device, port, group.ip().is_ipv6(), Some(group));
        self.listening.ask(what, port, datagram_need(port), &self.daemon, &mut self.backend.roce)
    }

    pub fn detach(&mut self, qp: Qpn, group: Gid) -> Result<(), Errno> {
        self.engine.detach(qp, group).map_err(refuse)?;
        if self.engine.members(&group).is_empty() {
            self.listening.leave(group, &mut self.backend.roce);
            // If this fails, packets still come, and are dropped here.
            let (endpoint, group) = (self.id(), group.0);
            let request = Request::SetMembership { endpoint, group, member: false };
            self.daemon.session.give_up(&request, |it| _ = it.groups.remove(&(endpoint, group)));
        }
        Ok(())
    }

    fn join(&mut self, Gid(group): Gid) -> Result<(), Error> {
        let endpoint = self.id();
        let request = Request::SetMembership { endpoint, group, member: true };
        self.daemon.session.call_and_keep(&request, &[], |standing, _, _| {
            standing.groups.insert((endpoint, group));
            Ok(())
        })
    }

    #[inline]
    pub(super) fn receive(&mut self) -> Activity {
        let mut one_sided = false;
        let any = self.backend.receive(&mut |arrival| {
            let operation = &arrival.header.operation;
            one_sided |= !operation.is_response()
                && !matches!(operation, Operation::Send { .. } | Operation::Datagram { .. });
            self.engine.receive(arrival);
        });
        if self.backend.shm.has_departed() {
            self.engine.read_receipts(&mut self.backend);
            self.backend.shm.forget_departed();
        }
        Activity { any, one_sided }
    }

    /// How long a round that finds nothing takes, in units of one with a few links.
    #[inline]
    pub(super) fn round_cost(&self) -> u32 {
        1 + self.backend.shm.link_count() as u32 / 4
    }

    /// Lets all that has arrived by now take effect. What comes meanwhile may be left.
    pub(super) fn catch_up(&mut self) -> Activity {
        let mut all = Activity::default();
        self.backend.mark_backlog();
        loop {
            let round = self.receive();
            all.any |= round.any;
            all.one_sided |= round.one_sided;
            self.transmit(Caller::Leaving);
            if !self.backend.has_backlog() {
                return all;
            }
        }
    }

    /// Sends what can be sent, and makes sure that the progress thread wakes for the next deadline.
    #[inline(always)]
    pub(super) fn transmit(&mut self, caller: Caller) {
        self.engine.transmit(caller, &mut self.backend);
        if let Some(deadline) = earlier(self.engine.deadline(), self.backend.deadline())
            && self.timer_due.is_none_or(|due| deadline < due)
        {
            self.set_timer(deadline);
        }
    }

    #[cold]
    fn set_timer(&mut self, deadline: Duration) {
        let expiration = Expiration::OneShot(deadline.into());
        // It fails only for a time out of range, which the engine does not produce.
        let _ = self.timer.set(expiration, TimerSetTimeFlags::TFD_TIMER_ABSTIME);
        self.timer_due = Some(deadline);
    }

    /// A file descriptor of this endpoint is readable.
    pub(super) fn woken(&mut self, token: u32) -> Activity {
        if token != TIMER {
            self.backend.woken(token);
            return Activity::default();
        }
        let _ = nix::unistd::read(&self.timer, &mut [0; 8]);
        self.timer_due = None;
        let activity = self.catch_up();
        self.engine.expire(&mut self.backend);
        activity
    }
}
