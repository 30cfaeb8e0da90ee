//! The coming and going of clients, the turns that they take, and what they are told unasked.

use std::io;

use uhca_control::admin::EventReport;
use uhca_control::message::Notice;

use super::Daemon;
use crate::client_fd;
use crate::connection::{Connection, ConnectionId};
use crate::refusal::{Refusal, Result};
use crate::requests::Answer;

/// Connections that are taken before those who have one get a turn.
const TURN: usize = 64;
/// Requests of one client that are served before the others get a turn.
const REQUESTS: usize = 16;

impl Daemon {
    /// Tells monitors of events, and providers of deleted devices.
    pub(super) fn send_notices(&mut self) {
        for id in self.devices.take_bereaved() {
            if let Some(notices) = self.connections.get_mut(&id).and_then(|it| it.notices.as_mut())
            {
                let _ = notices.send(Notice::DeviceRemoved);
            }
        }
        for report in self.devices.take_reports() {
            let EventReport { device, port, kind, cause, .. } = &report;
            tracing::info!("{device}/{port}: {kind:?} ({cause:?})");
            self.connections.values_mut().for_each(|connection| connection.report(&report));
        }
    }

    pub(super) fn accept(&mut self) {
        for _ in 0..TURN {
            if client_fd::are_sockets_backed_up() {
                return self.retry_soon();
            }
            let socket = match self.listener.accept() {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => return self.retry_later("accept a connection", &error),
            };
            let id = ConnectionId(self.next_connection);
            self.next_connection += 1;
            match Connection::new(id, socket.into(), &self.watcher, &self.shares) {
                Ok(connection) => drop(self.connections.insert(id, connection)),
                Err(error) => tracing::debug!("connection {} fails: {error}", id.0),
            }
        }
        if let Err(error) = self.listener.rearm() {
            self.retry_later("wait for connections", &error);
        }
    }

    /// Answers the requests that wait.
    pub(super) fn serve(&mut self, id: ConnectionId) {
        let outcome = self.take_requests(id);
        self.end_on_error(id, outcome);
    }

    /// Sends a reply that was put off, and goes on to the connection's next requests.
    pub(crate) fn resume(&mut self, id: ConnectionId, answer: Result<Answer>) {
        let outcome = self.reply(id, answer);
        let rearmed = || self.connections.get(&id).map_or(Ok(()), |it| it.channel.rearm());
        self.end_on_error(id, outcome.and_then(|()| rearmed()));
        self.has_chores = true;
    }

    fn end_on_error(&mut self, id: ConnectionId, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            tracing::debug!("connection {} ends: {error}", id.0);
            self.disconnect(id);
        }
    }

    fn take_requests(&mut self, id: ConnectionId) -> io::Result<()> {
        for _ in 0..REQUESTS {
            let is_waiting = self.surveys.holds(id) || self.routes.holds(id);
            let Some(connection) = self.connections.get_mut(&id).filter(|_| !is_waiting) else {
                return Ok(());
            };
            if connection.closer.is_backed_up() && !connection.user.is_admin() {
                self.put_off.insert(id);
                self.retry_soon();
                return Ok(());
            }
            let answer = match connection.receive() {
                Ok((request, fds)) => match self.park(id, request, fds) {
                    Some((request, fds)) => self.answer(id, request, fds),
                    None => return Ok(()),
                },
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    Err(Refusal::failed("open more files")(error))
                }
                Err(error) => return Err(error),
            };
            self.reply(id, answer)?;
        }
        self.connections.get(&id).map_or(Ok(()), |it| it.channel.rearm())
    }

    fn reply(&mut self, id: ConnectionId, answer: Result<Answer>) -> io::Result<()> {
        // Before the reply, so that a release is complete when it is confirmed.
        self.close_dismissed();
        self.publish_changes();
        // Before the reply, so that a call's own event is on its way when the call returns.
        self.run_cm();
        self.save_state();
        self.update_standby();
        // The true answer to a question about a route comes later.
        let Some(connection) = self.connections.get_mut(&id).filter(|_| !self.routes.holds(id))
        else {
            return Ok(());
        };
        let (reply, page) = answer.unwrap_or_else(|refusal| (refusal.into(), None));
        connection.reply(&reply, page)
    }

    pub(crate) fn close_dismissed(&mut self) {
        self.devices.take_dismissed().into_iter().for_each(|id| self.disconnect(id));
    }

    pub(super) fn disconnect(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.remove(&id) else { return };
        self.surveys.forget(id);
        if connection.notices.is_some() {
            self.send_bequests(id);
        }
        for (&context, &device) in &connection.contexts {
            self.devices.close_context(device, (id, context));
        }
        self.devices.release_holds(id);
        self.leave_fabric(id);
        self.leave_cm(id);
        self.force_wire(id, false);
        if connection.notices.is_some() {
            self.endpoints.release(id);
            self.steer();
            self.endpoints.forget_deleted(&self.devices);
        }
        connection.close(&mut self.leftovers);
    }
}
