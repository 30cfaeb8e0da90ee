//! Turns the daemon's notices into the events of ids.

use std::io;
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use uhca_control::cm::{Action, CmEvent, CmEventKind, CmRequest, Description, Handle};
use uhca_control::message::Notice;

use super::{Id, Owner, call};
use crate::client::Subscriber;
use crate::process::fork::lock;

impl Subscriber for Owner {
    fn on_notice(&self, notice: &Notice, _: &[OwnedFd]) -> io::Result<()> {
        match notice {
            Notice::Cm(serial, event, description) => {
                deliver(self, *serial, event.clone(), description.clone())
            }
            Notice::CmLost => remove_unknown(self),
            // To the program, the driver has been unloaded.
            Notice::NoDaemon => lock(&self.ids).all.iter_mut().for_each(|(&it, id)| remove(it, id)),
            _ => {}
        }
        Ok(())
    }
}

fn deliver(owner: &Owner, serial: u64, event: CmEvent, mut description: Option<Box<Description>>) {
    let mut ids = lock(&owner.ids);
    if serial <= ids.last_serial {
        return;
    }
    ids.last_serial = serial;
    // The program may have left the group while the event was on its way.
    if event.membership.is_some_and(|number| !ids.memberships.contains_key(&number)) {
        return;
    }
    let Some(id) = ids.all.get_mut(&event.handle) else {
        drop(ids);
        // The listener was destroyed while the request was on its way.
        if let Some(new) = event.new_handle {
            let _ = owner.session.act_or_defer(new, Action::Destroy);
        }
        return;
    };
    let new = event.new_handle.map(|handle| {
        let mut new = Id::new(0, id.transport, id.queue.clone());
        new.description.replace(description.take());
        (handle, new)
    });
    id.tell(event, description);
    ids.all.extend(new);
}

fn remove(handle: Handle, id: &mut Id) {
    id.tell(CmEvent::new(handle, CmEventKind::DeviceRemoval, 0), None);
}

/// The new daemon has not got the ids of the last. To the program, their device has gone.
fn remove_unknown(owner: &Owner) {
    let mut ids = lock(&owner.ids);
    ids.last_serial = 0;
    let handles: Vec<_> = ids.all.keys().copied().collect();
    drop(ids);
    for handle in handles {
        // The id may have been made in the new daemon.
        if call(&owner.session, CmRequest::On(handle, Action::Describe)) == Err(Errno::ENOENT)
            && let Some(id) = lock(&owner.ids).all.get_mut(&handle)
        {
            remove(handle, id);
        }
    }
}
