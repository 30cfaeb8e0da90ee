//! Joining and leaving multicast groups.

use nix::errno::Errno;
use uhca_control::cm::{
    Action, Address, CmEvent, CmEventKind, ConnParam, Handle, Route, Transport, UDP_QKEY,
};
use uhca_wire::{Gid, Qpn};

use super::{EventChannel, Membership};
use crate::process::fork::lock;
use crate::verbs::context;

/// A first datagram waits for the list of its group's members. On hardware it would have gone
/// before the subnet manager could take the leaving port out of the switches' tables.
fn await_posted_sends() {
    for context in context::all_open().iter().filter(|it| !it.session.is_inherited()) {
        if let Ok(owned) = context.owned() {
            owned.adapter.drain(u32::MAX);
        }
    }
}

impl EventChannel {
    /// Returns the membership's number.
    pub(super) fn join(
        &self,
        handle: u32,
        uid: u64,
        group: Address,
        is_send_only: bool,
    ) -> Result<u32, Errno> {
        let description = self.describe(handle)?;
        let route = description.route.filter(|_| description.transport == Transport::Ud);
        let route = route.ok_or(Errno::EINVAL)?;
        let is_on_subnet = route.subnet.is_some();
        let mgid = Gid::from(group.ip);
        if !is_on_subnet && !mgid.is_multicast() {
            return Err(Errno::EINVAL);
        }
        let handle = Handle(handle);
        let mut ids = lock(&self.owner.ids);
        ids.last_membership += 1;
        let membership = ids.last_membership;
        let id = ids.all.get_mut(&handle).ok_or(Errno::ENOENT)?;
        if !is_on_subnet {
            // On Ethernet there is nobody to ask: attaching a QP is what joins the IP group.
            let event = CmEvent {
                param: ConnParam { qpn: Qpn::MULTICAST.get(), ..ConnParam::default() },
                service: Some((Route { dgid: mgid.0, ..route }, UDP_QKEY)),
                membership: Some(membership),
                ..CmEvent::new(handle, CmEventKind::MulticastJoin, 0)
            };
            id.push(event.into());
        }
        // It is entered first, since the event may come before the daemon's reply.
        ids.memberships.insert(membership, Membership { uid, handle, reported: 0, is_on_subnet });
        drop(ids);
        if is_on_subnet {
            let asked = self.act(handle.0, Action::Join { membership, group, is_send_only });
            asked.inspect_err(|_| _ = self.leave(membership))?;
        }
        Ok(membership)
    }

    /// Returns how many of the membership's events the program has got.
    pub(super) fn leave(&self, number: u32) -> Result<u32, Errno> {
        let mut ids = lock(&self.owner.ids);
        let membership = ids.memberships.remove(&number).ok_or(Errno::ENOENT)?;
        if let Some(id) = ids.all.get_mut(&membership.handle) {
            id.waiting.retain(|it| it.event.membership != Some(number));
            id.requeue(membership.handle, id.queue.clone());
        }
        drop(ids);
        if membership.is_on_subnet {
            await_posted_sends();
            // The program has left even if the daemon or the device has gone.
            let _ =
                self.session.act_or_defer(membership.handle, Action::Leave { membership: number });
        }
        Ok(membership.reported)
    }
}
