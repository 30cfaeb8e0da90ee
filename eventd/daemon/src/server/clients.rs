//! The coming and going of clients, and what they are told unasked.

use std::io;

use uhca_control::admin::EventReport;
use uhca_control::message::Notice;

use super::Daemon;
use crate::connection::{Connection, ConnectionId};

/// Connections that are taken before those who have one get a turn.
const TURN: usize = 64;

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

    pub(crate) fn close_dismissed(&mut self) {
        self.devices.take_dismissed().into_iter().for_each(|id| self.disconnect(id));
    }

    pub(super) fn disconnect(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.remove(&id) else { return };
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
