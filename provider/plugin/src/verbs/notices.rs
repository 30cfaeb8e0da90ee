//! What the verbs objects make of the daemon's notices.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::errno::Errno;
use uhca_control::message::Notice;

use super::{context, inventory, object_faults};
use crate::client::{Session, Subscriber};
use crate::drivers;

struct Objects(Arc<Session>);

pub fn subscribe(session: &Arc<Session>) -> Result<(), Errno> {
    // The drivers hear first, so that QPs are flushed before their channels end.
    drivers::of(session)?;
    session.subscriber(|| Objects(session.clone())).map(drop)
}

impl Subscriber for Objects {
    fn on_notice(&self, notice: &Notice, fds: &[OwnedFd]) -> io::Result<()> {
        match (notice, fds) {
            (Notice::DeviceRemoved, _) => context::end_channels_of_removed(),
            (Notice::Inventory, [socket]) => inventory::answer(&self.0, socket),
            (Notice::Inject { selector, fault, script }, [socket]) => {
                if let Err(error) =
                    object_faults::inject(&self.0, selector, *fault, *script, socket)
                {
                    log::info!("cannot answer `uhca inject`: {error}");
                }
            }
            (Notice::ScriptEnded(script), _) => {
                object_faults::end_scripts(&self.0, |it| it == *script)
            }
            // No script outlives its daemon.
            (Notice::Restarted | Notice::NoDaemon, _) => {
                object_faults::end_scripts(&self.0, |_| true)
            }
            _ => {}
        }
        Ok(())
    }
}
