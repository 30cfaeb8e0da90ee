//! Injected failures of connections. Which ids meet them is for the manager's caller to say.

use std::time::Duration;

use uhca_control::cm::{Action, Address, CmReply, CmRequest, Handle, Route};
use uhca_control::object_fault::AttemptFault;

use crate::ib_cm::{IbCmId, State};
use crate::id::{IdState, Owner};
use crate::{Error, Manager};

/// One end of a connection, or of an attempt to make one.
#[derive(Debug, Clone, Copy)]
pub struct End {
    pub handle: Handle,
    pub owner: Owner,
    pub route: Route,
    pub qpn: u32,
    pub peer: Address,
}

impl Manager {
    fn end(&self, handle: Handle, qpn: u32) -> Option<End> {
        let id = self.ids.get(&handle)?;
        Some(End { handle, owner: id.owner, route: id.route?, qpn, peer: id.destination? })
    }

    fn cm_id_of(&self, handle: Handle) -> Option<&IbCmId> {
        let IdState::Connecting(local_id) = self.ids.get(&handle)?.state else { return None };
        self.cm_ids.get(&local_id)
    }

    /// Describes a request that would send a REQ, a SIDR_REQ or a REP.
    pub fn attempt(&self, request: &CmRequest) -> Option<End> {
        match request {
            CmRequest::On(handle, Action::Connect(param)) => self.end(*handle, param.qpn),
            CmRequest::On(handle, Action::Accept(Some(param)))
                if self.cm_id_of(*handle)?.state == State::ReqReceived =>
            {
                self.end(*handle, param.qpn)
            }
            _ => None,
        }
    }

    /// As [`Self::call`], but with a fault the [attempt](Self::attempt) loses its message and fails.
    pub fn call_with_fault(
        &mut self,
        owner: Owner,
        request: CmRequest,
        fault: Option<AttemptFault>,
        now: Duration,
    ) -> Result<CmReply, Error> {
        let Some(fault) = fault else { return self.call(owner, request, now) };
        let attempt = self.attempt(&request);
        self.loses_datagrams = true;
        let reply = self.call(owner, request, now);
        self.loses_datagrams = false;
        let reply = reply?;
        if let Some(cm_id) = attempt.and_then(|end| self.cm_id_of(end.handle)) {
            self.with_cm_id(cm_id.local_id, |cm_id| cm_id.fail_attempt(fault, now));
        }
        Ok(reply)
    }

    /// Lists the ends of established connections.
    pub fn established(&self) -> impl Iterator<Item = End> {
        let established = self.cm_ids.values().filter(|it| it.state == State::Established);
        established.filter_map(|cm_id| self.end(cm_id.handle?, cm_id.local_qpn))
    }

    /// Has both ends of an established connection see the other disconnect.
    pub fn cut(&mut self, handle: Handle, now: Duration) {
        self.now = now;
        if let Some(cm_id) = self.cm_id_of(handle).filter(|it| it.state == State::Established) {
            self.with_cm_id(cm_id.local_id, |cm_id| cm_id.cut(now));
        }
    }

    /// Gives this end's communication id and the peer's.
    pub fn communication_ids(&self, handle: Handle) -> Option<(u32, u32)> {
        self.cm_id_of(handle).map(|cm_id| (cm_id.local_id, cm_id.remote_id))
    }
}
