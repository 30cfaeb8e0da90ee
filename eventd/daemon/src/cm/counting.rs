//! Counts ids against their user's share, and gives their memory back.

use nix::errno::Errno;
use uhca_cm::Owner;
use uhca_control::cm::{Action, CmEvent, CmReply, CmRequest};

use crate::connection::ConnectionId;
use crate::devices::MAX_DEVICES;
use crate::process;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;
use crate::shares::Resource;

impl Daemon {
    pub(crate) fn call_cm_within_share(
        &mut self,
        id: ConnectionId,
        request: CmRequest,
    ) -> Result<CmReply> {
        let connection = self.connection(id);
        let claim = match &request {
            // An HCA may come on top of the devices on netdevs.
            CmRequest::Create { devices, .. } if devices.len() > MAX_DEVICES + 1 => {
                return Err(Refusal::new(
                    Errno::EINVAL,
                    "the id names more devices than there are",
                ));
            }
            CmRequest::On(handle, action) => {
                if *action == Action::Destroy {
                    connection.cm_ids.remove(handle);
                }
                None
            }
            _ => Some(connection.account.claim(Resource::CmIds, 1)?),
        };
        let reply = self.call_cm(id, request)?;
        if let (CmReply::Created(handle), Some(claim)) = (&reply, claim) {
            self.connection(id).cm_ids.insert(*handle, claim);
        }
        Ok(reply)
    }

    /// A peer's request makes an id too. Without room for it the request is rejected, and not told.
    pub(super) fn tell_within_share(&mut self, owner: Owner, event: CmEvent) {
        if let Some((handle, id)) = event.new_handle.zip(self.cm.clients.connection(owner))
            && let Some(connection) = self.connections.get_mut(&id)
        {
            let Ok(claim) = connection.account.claim(Resource::CmIds, 1) else {
                return drop(self.call_cm(id, CmRequest::On(handle, Action::Destroy)));
            };
            connection.cm_ids.insert(handle, claim);
        }
        self.cm.tell(owner, event);
    }

    pub(crate) fn shrink_cm(&mut self) {
        let managers = self.cm.hosts.values_mut().map(|host| &mut host.manager);
        if managers.chain([&mut self.cm.manager]).fold(false, |any, it| it.shrink() | any) {
            self.connections.values_mut().for_each(|it| it.cm_ids.shrink_to_fit());
            process::return_free_memory();
        }
    }
}
