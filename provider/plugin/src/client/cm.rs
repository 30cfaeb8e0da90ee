//! What a session does for rdma_cm when the daemon changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use uhca_control::cm::{Action, CmRequest, Handle};
use uhca_control::message::Request;
use uhca_control::restart::RestartRequest;
use uhca_ipc::client::Error;

use super::Session;
use crate::process::boundary::uncancellable;

/// How long a call waits for a daemon that is being restarted, and each pause.
const RESTART_WAIT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(5);

impl Session {
    /// Names this process as an owner of rdma_cm ids. This must come before its first id is made.
    pub fn own_ids(self: &Arc<Self>) -> Result<(), Error> {
        self.with_connection(|connection| {
            if connection.replay.ids.name.is_none() {
                self.watch_for_restart(connection)?;
                // The name must differ from the parent's in a forked child, which `random` sees to.
                let name = uhca_sys::random();
                let request = RestartRequest::OwnIds { name, again: false };
                connection.client.call(&Request::Restart(request), &[])?;
                connection.replay.ids.name = Some(name);
            }
            Ok(())
        })
    }

    /// Returns when there is a daemon, or none is to be expected soon.
    pub fn await_daemon(&self) {
        let end = Instant::now() + RESTART_WAIT;
        let is_awaited = || {
            self.own_connection().is_some_and(|mut connection| {
                !self.reconnect(&mut connection) && connection.expects_daemon()
            })
        };
        uncancellable(|| {
            while is_awaited() && Instant::now() < end {
                std::thread::sleep(PAUSE);
            }
        })
    }

    /// Sends an action, or leaves it for the next daemon if this one has gone. The action must be
    /// safe to take twice.
    pub fn act_or_defer(&self, handle: Handle, action: Action) -> Result<(), Error> {
        let request = Request::Cm(CmRequest::On(handle, action));
        self.with_connection(|connection| match connection.client.call(&request, &[]) {
            Err(_) if connection.has_hung_up() => {
                connection.replay.ids.deferred.push(request);
                Ok(())
            }
            result => result.map(drop),
        })
    }
}
