//! Waits for files and timers, gives clients their turns, and ends the daemon.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::Context;
use mio::Events;
use nix::sys::signal::Signal;
use uhca_control::admin::EventReport;
use uhca_control::message::{Notice, Reply, Request};

use super::daemon::{Daemon, Stop};
use super::prerequisites::{Prerequisite, prerequisite};
use crate::clients::Answer;
use crate::kernel::{QueryResult, RouteOutput};
use crate::lifetime::{Mode, Standby};
use crate::os::watch::Wake;
use crate::os::{client_fd, systemd};
use crate::peer::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::wire::GroupKey;
use crate::{cm, hardware};

/// So many connections are accepted before those who have one get a turn.
const ACCEPTS_PER_TURN: usize = 64;
/// So many requests of one client are served before the others get a turn.
const REQUESTS_PER_TURN: usize = 16;

impl Daemon {
    /// Serves until it is stopped, or no longer needed.
    pub fn run(mut self) -> anyhow::Result<()> {
        systemd::ready();
        for vault in systemd::take_stored() {
            self.wire.take_stored_vault(vault, &self.endpoints);
        }
        self.dispatch();
        let mut events = Events::with_capacity(256);
        let mut counters_due = None;
        let mut next_round = Some(Instant::now());
        loop {
            let now = Instant::now();
            if self.deadline_after(next_round).is_some_and(|time| time <= now) {
                self.run_round(now);
                if self.stopping.is_some()
                    || self.lifetime.is_over(self.is_in_use(), self.dir.path(), now)
                {
                    break;
                }
                self.update_standby();
                next_round = self.next_round(now);
            }
            counters_due = self.counters().write_if_due(counters_due, now);
            let deadlines = counters_due.into_iter().chain(self.deadline_after(next_round));
            let timeout = deadlines.min().map(|time| time - Instant::now());
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result.context("cannot wait for events")?,
            }
            for event in &events {
                let Some(wake) = self.watcher.meaning(event.token()) else { continue };
                self.handle(wake);
                // A manager wakes the loop for each of its datagrams, and few of them need a round.
                if !matches!(wake, Wake::Mads(_) | Wake::RoomForMads(_))
                    || self.devices.has_output()
                    || self.cm.has_output()
                {
                    next_round = Some(now);
                }
                if self.stopping.is_some() {
                    break;
                }
            }
        }
        self.shut_down();
        Ok(())
    }

    /// Adds the deadlines that a datagram can move without a round.
    fn deadline_after(&self, next_round: Option<Instant>) -> Option<Instant> {
        [next_round, self.fabric.deadline(), self.store.deadline()].into_iter().flatten().min()
    }

    fn next_round(&self, now: Instant) -> Option<Instant> {
        let deadlines = [
            self.lifetime.deadline(),
            self.standby.as_ref().and_then(Standby::deadline),
            self.expects_clients_until,
            self.queries.deadline(self.is_settled(), now),
            self.routes.deadline(),
            self.retry_at,
            self.clients.deadline(),
            self.devices.deadline(),
            self.endpoints.deadline(),
            self.cm.deadline(),
            self.hardware.deadline(),
            self.wire.deadline(now),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Runs the timers, and takes in what the worker threads have found.
    fn run_round(&mut self, now: Instant) {
        self.expects_clients_until.take_if(|time| *time <= now);
        if self.retry_at.take_if(|time| *time <= now).is_some() {
            self.follow_links();
            self.accept();
            for id in std::mem::take(&mut self.throttled) {
                self.serve(id);
            }
        }
        self.fabric.expire(now);
        self.devices.expire(now);
        self.endpoints.expire(now);
        self.clients.expire(now);
        self.wire.forget_freed_groups();
        self.run_routes();
        self.hardware.expire(&mut self.devices, now);
        self.take_hardware_outputs(now);
        self.take_query_result(now);
        self.dispatch();
        for id in self.queries.ready(self.is_settled(), now) {
            if let Some((request, fds)) = self.queries.take_deferred(id) {
                let answer = self.answer(id, request, fds);
                self.resume(id, answer);
            }
        }
        self.report_events();
        self.cm.shrink();
        // This comes last, since all else may leave questions for the kernel.
        self.begin_query(now);
    }

    fn handle(&mut self, wake: Wake) {
        match wake {
            Wake::Signal => self.take_signals(),
            Wake::Netlink | Wake::BarrierPassed => self.follow_links(),
            Wake::Uevent => self.follow_uevents(),
            Wake::Worker => {}
            Wake::Driver => {
                self.hardware.take_reports(&mut self.devices, &mut self.fabric);
                self.dispatch();
            }
            Wake::StandbyEnded => self.dismiss_standby(),
            Wake::Interface => self.interfaces.note_news(),
            Wake::Listener => self.accept(),
            Wake::Qp1 { ifindex, ipv6 } => {
                self.wire.receive(GroupKey { ifindex, ipv6 });
                self.dispatch();
            }
            Wake::Request(id) => self.serve(id),
            Wake::Mads(file) => {
                if let Some(subnet) = self.fabric.subnet_with_file(file) {
                    self.umad.receive(file, subnet);
                    self.dispatch_fabric();
                }
            }
            Wake::RoomForMads(file) => {
                if let Some(subnet) = self.fabric.subnet_with_file(file) {
                    self.umad.flush_file(file, subnet);
                }
            }
            Wake::ClientDied(id) => self.disconnect(id),
            Wake::LeaseEnded(id) => {
                self.lifetime.end_lease(id);
                if self.clients.get(id).is_none()
                    && let Some(subnet) = self.fabric.subnet()
                {
                    subnet.hcas.remove_user(id, Instant::now());
                }
            }
            Wake::RoomForNotices(id) => self.clients.flush_notices(id),
            Wake::RoomForEvents(device, id, context) => {
                self.devices.flush_events(device, (id, context))
            }
        }
    }

    fn take_signals(&mut self) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            if signal.ssi_signo != Signal::SIGHUP as u32 {
                self.stopping = Some(Stop::Signal);
                return;
            }
            systemd::reloading();
            // A netdev that was made just before the signal must be known.
            self.follow_links();
            match &mut self.config {
                Some(file) => file.reload(&mut self.devices, &mut self.hardware),
                None => tracing::warn!("SIGHUP: there is nothing to reload without --config"),
            }
            self.poll_links_in_use();
            self.dispatch();
            systemd::ready();
        }
    }

    fn follow_uevents(&mut self) {
        if self.links.drain_uevents() {
            self.devices.rescan();
        }
    }

    /// Tells the log and the monitors of the events whose cause is now certain.
    fn report_events(&mut self) {
        let Some(passed) = self.links.passed_barrier() else { return };
        // What the kernel announced before the barrier has to be in.
        self.follow_links();
        while let Some(report) = self.links.reports.pop(passed) {
            let EventReport { device, port, kind, cause, .. } = &report;
            tracing::info!("{device}/{port}: {kind:?} ({cause:?})");
            self.clients.report_event(&report);
        }
    }

    fn run_routes(&mut self) {
        for output in self.routes.run(|handle| self.cm.is_resolving(handle), Instant::now()) {
            match output {
                RouteOutput::Resolved(handle, outcome) => self.cm.end_lookup(handle, outcome),
                RouteOutput::Cancelled(handle) => self.cm.cancel_lookup(handle),
                RouteOutput::Reply(id, reply) => self.resume(id, reply.map(|reply| (reply, None))),
            }
        }
    }

    fn take_hardware_outputs(&mut self, now: Instant) {
        while let Some(output) = self.hardware.output() {
            match output {
                hardware::Output::QueueEnded(id) => {
                    _ = self.clients.notify(id, Notice::DeviceRemoved)
                }
                hardware::Output::Mad(path, mad) => self.cm.receive(&path, *mad, now),
                hardware::Output::Resolved(handle, outcome) => {
                    let outcome = outcome.map(|(ip, port)| (ip, cm::stand_in_ifindex(port)));
                    self.cm.end_lookup(handle, outcome);
                }
                hardware::Output::Reply(id, outcome) => {
                    let (reply, files) = outcome.unwrap_or_else(|it| (it.into(), Vec::new()));
                    let sent = self.send_reply(id, &reply, &files).and_then(|()| self.rearm(id));
                    self.end_on_error(id, sent);
                }
            }
        }
    }

    /// Whether all that the kernel has announced has taken its full effect.
    fn is_settled(&self) -> bool {
        !self.links.source.is_stale() && !self.devices.awaits_driver()
    }

    fn begin_query(&mut self, now: Instant) {
        if !self.queries.can_begin(now) {
            return;
        }
        if self.links.source.begin_dump() {
            return self.queries.begin_dump();
        }
        let scan = self.devices.begin_scan(now);
        self.queries.begin(scan, self.interfaces.begin_readings(), self.links.source.querier());
    }

    fn take_query_result(&mut self, now: Instant) {
        match self.queries.take_result() {
            Some(QueryResult::Dump(dump)) => {
                let source = &mut self.links.source;
                if let Err(error) =
                    self.devices.follow_netdevs(|mut it| source.end_dump(dump, &mut it))
                {
                    tracing::warn!("cannot list the network interfaces: {error}");
                    self.queries.pause(now);
                }
                self.follow_links();
            }
            Some(QueryResult::Answers(scan, readings)) => {
                self.follow_links();
                if let Some(scan) = scan {
                    self.devices.end_scan(scan);
                }
                for reading in readings {
                    if let Some((id, netdev)) = self.interfaces.end_reading(reading) {
                        self.cm.set_netdev(id, netdev, self.fabric.model(), now);
                    }
                }
            }
            None => {}
        }
    }

    /// If the request must wait for a query, returns the links that this has to ask about.
    fn links_to_query(&mut self, id: ConnectionId, request: &Request) -> Option<Vec<u32>> {
        let open = self.clients.serving(id).contexts().map(|(_, device)| device);
        let needed = prerequisite(request, open, &self.devices)?;
        self.follow_links();
        let mut links = Vec::new();
        match needed {
            Prerequisite::Addresses => {
                let is_stale = self.links.source.is_stale() || self.interfaces.check_for_news();
                return is_stale.then_some(links);
            }
            Prerequisite::Candidate(name) if self.caller(id).is_trusted => {
                self.devices.consider(name)
            }
            Prerequisite::Candidate(_) => return None,
            Prerequisite::Links { devices, rescans } => {
                links = self.devices.links_of(devices);
                if rescans {
                    self.devices.rescan();
                }
            }
        }
        self.follow_uevents();
        let must_wait =
            !links.is_empty() || self.links.source.is_stale() || self.devices.is_scan_due();
        must_wait.then_some(links)
    }

    fn accept(&mut self) {
        for _ in 0..ACCEPTS_PER_TURN {
            if client_fd::are_sockets_backed_up() {
                return self.retry_soon();
            }
            match self.listener.accept() {
                Ok((socket, _)) => self.clients.add(socket.into(), &self.watcher),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => return self.retry_after("accept a connection", &error),
            }
        }
        if let Err(error) = self.listener.rearm() {
            self.retry_after("wait for connections", &error);
        }
    }

    /// Answers the requests that wait.
    fn serve(&mut self, id: ConnectionId) {
        let outcome = self.take_requests(id);
        self.end_on_error(id, outcome);
    }

    /// Sends a reply that was deferred, and goes on to the connection's next requests.
    fn resume(&mut self, id: ConnectionId, answer: Result<Answer>) {
        let outcome = self.reply(id, answer).and_then(|()| self.rearm(id));
        self.end_on_error(id, outcome);
    }

    fn rearm(&mut self, id: ConnectionId) -> io::Result<()> {
        self.clients.get(id).map_or(Ok(()), |connection| connection.channel.rearm())
    }

    fn end_on_error(&mut self, id: ConnectionId, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            tracing::debug!("connection {} ends: {error}", id.0);
            self.disconnect(id);
        }
    }

    fn disconnect(&mut self, id: ConnectionId) {
        self.release_connection(id);
        self.dispatch();
    }

    fn take_requests(&mut self, id: ConnectionId) -> io::Result<()> {
        for _ in 0..REQUESTS_PER_TURN {
            if self.queries.is_deferred(id) || self.awaits_reply(id) {
                return Ok(());
            }
            let Some(connection) = self.clients.get(id) else { return Ok(()) };
            if connection.closer.is_backed_up() && !connection.user.is_admin() {
                self.throttled.insert(id);
                self.retry_soon();
                return Ok(());
            }
            let answer = match connection.receive() {
                Ok((request, fds)) => {
                    if let Some(links) = self.links_to_query(id, &request) {
                        self.queries.defer(id, request, fds, links);
                        return Ok(());
                    }
                    self.answer(id, request, fds)
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    Err(Refusal::failed("open more files")(error))
                }
                Err(error) => return Err(error),
            };
            self.reply(id, answer)?;
        }
        self.rearm(id)
    }

    /// Whether the true answer comes later, since it depends on a route or a driver.
    fn awaits_reply(&self, id: ConnectionId) -> bool {
        self.routes.is_deferred(id) || self.hardware.is_deferred(id)
    }

    fn reply(&mut self, id: ConnectionId, answer: Result<Answer>) -> io::Result<()> {
        let (reply, file) = answer.unwrap_or_else(|refusal| (refusal.into(), None));
        self.send_reply(id, &reply, file.as_slice())
    }

    fn send_reply(&mut self, id: ConnectionId, reply: &Reply, files: &[OwnedFd]) -> io::Result<()> {
        // A request has had its whole effect, and its own event is on its way, when it is confirmed.
        self.dispatch();
        self.update_standby();
        if self.awaits_reply(id) {
            return Ok(());
        }
        self.clients.get(id).map_or(Ok(()), |connection| connection.reply(reply, files))
    }

    fn is_in_use(&self) -> bool {
        let is_set_up = self.fabric.is_loaded() || self.devices.is_set_up();
        !self.clients.is_empty() || !self.cm.is_idle() || is_set_up && !self.lifetime.is_released
    }

    /// Whether anything would be lost if the next daemon began afresh.
    fn has_state_to_keep(&self) -> bool {
        self.clients.iter().any(|(_, it)| it.notices.is_some() || it.has_contexts())
            || self.endpoints.deadline().is_some()
            || self.cm.awaits_clients()
            || self.fabric.is_loaded()
            || self.devices.has_manual_state()
            || self.hardware.has_manual_state()
    }

    fn shut_down(&mut self) {
        tracing::info!("stopping");
        let is_signalled = self.stopping == Some(Stop::Signal);
        if !is_signalled {
            self.umad.end_all();
        }
        systemd::stopping();
        // Nobody is in charge of an on-demand daemon, so a signal must not leave its users without one.
        let is_unattended = is_signalled && self.lifetime.mode == Mode::OnDemand;
        let is_needed = is_unattended && self.lifetime.is_needed();
        let keeps_state = match self.stopping {
            Some(Stop::Displaced) => true,
            Some(Stop::Signal) => is_needed || self.has_state_to_keep(),
            Some(Stop::Final) | None => false,
        };
        if keeps_state {
            self.fabric.prepare_handover();
            self.store.retry_now(Instant::now());
            self.dispatch();
        } else {
            self.wire.close();
            if !self.dir.is_lost() {
                self.store.remove();
            }
        }
        self.hardware.close_all();
        let comes_back = is_needed || is_unattended && !self.clients.is_empty();
        if !comes_back {
            self.dismiss_standby();
        }
    }

    fn dismiss_standby(&mut self) {
        if let Some(standby) = &mut self.standby {
            standby.dismiss();
        }
    }
}
