//! The events that only the process itself can give, when no daemon has its ids.

use nix::errno::Errno;
use uhca_control::cm::{Action, CmEvent, CmEventKind, CmRequest, Handle};

use super::{Id, call};
use crate::datapath::Adapter;
use crate::fork::lock;

impl Id {
    fn lose_device(&mut self, handle: Handle) {
        self.tell(CmEvent::new(handle, CmEventKind::DeviceRemoval, 0));
    }
}

/// No daemon will take over. To the program, the driver has been unloaded.
pub fn bury_all(adapter: &Adapter) {
    lock(&adapter.cm).all.iter_mut().for_each(|(&handle, id)| id.lose_device(handle));
}

/// The new daemon has not got the ids of the last. To the program, their device has gone.
pub fn bury_lost(adapter: &Adapter) {
    let mut ids = lock(&adapter.cm);
    ids.last_serial = 0;
    let handles: Vec<_> = ids.all.keys().copied().collect();
    drop(ids);
    for handle in handles {
        // It may have been made since.
        if call(adapter, CmRequest::On(handle, Action::Describe)) == Err(Errno::ENOENT)
            && let Some(id) = lock(&adapter.cm).all.get_mut(&handle)
        {
            id.lose_device(handle);
        }
    }
}
