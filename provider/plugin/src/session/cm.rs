//! What a session does for rdma_cm when the daemon changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use uhca_control::cm::{Action, CmRequest, Handle};
use uhca_control::message::Request;
use uhca_control::restart::RestartRequest;
use uhca_ipc::client::{Client, Error};

use super::Session;
use super::standing::allowing_refusal;
use crate::boundary::uncancellable;

/// How long a call waits for a daemon that is being restarted, and each pause.
const PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(5);

/// The daemon keeps the ids, under the name of their owner.
#[derive(Default)]
pub struct Ownership {
    name: Option<u64>,
    /// What no daemon was there to hear.
    deferred: Vec<Request>,
}

impl Ownership {
    pub fn renew(&mut self, client: &mut Client) -> Result<(), Error> {
        let Some(name) = self.name else { return Ok(()) };
        let introduction = Request::Restart(RestartRequest::OwnIds { name, again: true });
        for request in [&introduction].into_iter().chain(&self.deferred) {
            allowing_refusal(client.call(request, &[]))?;
        }
        self.deferred.clear();
        Ok(())
    }
}

impl Session {
    /// Comes before the first id.
    pub fn own_ids(self: &Arc<Self>) -> Result<(), Error> {
        self.on_line(|line| {
            if line.standing.ids.name.is_none() {
                self.keep_watch(line)?;
                // A forked child has its parent's keys.
                let name = uhca_hal::random();
                let request = RestartRequest::OwnIds { name, again: false };
                line.client.call(&Request::Restart(request), &[])?;
                line.standing.ids.name = Some(name);
            }
            Ok(())
        })
    }

    /// Returns when there is a daemon, or none is to be expected soon.
    pub fn await_daemon(&self) {
        let end = Instant::now() + PATIENCE;
        let is_awaited = || {
            self.own_line().is_some_and(|mut line| !self.mend(&mut line) && line.expects_daemon())
        };
        uncancellable(|| {
            while is_awaited() && Instant::now() < end {
                std::thread::sleep(PAUSE);
            }
        })
    }

    /// For an action that may be taken twice: the next daemon gets it if this one has gone.
    pub fn act_or_defer(&self, handle: Handle, action: Action) -> Result<(), Error> {
        let request = Request::Cm(CmRequest::On(handle, action));
        self.on_line(|line| match line.client.call(&request, &[]) {
            Err(_) if line.has_hung_up() => {
                line.standing.ids.deferred.push(request);
                Ok(())
            }
            result => result.map(drop),
        })
    }
}
