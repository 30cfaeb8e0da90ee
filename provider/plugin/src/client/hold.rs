//! Who needs the session. With the last [`Hold`] its threads end and its files are closed.

use std::ops::Deref;
use std::sync::{Arc, Weak};

use uhca_ipc::client::Error;
use uhca_ipc::location;

use super::Session;
use crate::process::boundary::uncancellable;
use crate::process::fork::Global;

static CURRENT: Global<Weak<Held>> = Global::new(Weak::new());

struct Held(Arc<Session>);

impl Drop for Held {
    fn drop(&mut self) {
        uncancellable(|| self.0.end());
    }
}

/// Keeps the session open. Each context, event channel and umad file has a hold, and so has a
/// listing while it lasts. The library's own threads never have one, since dropping the last hold
/// joins them.
#[derive(Clone)]
pub struct Hold(Arc<Held>);

impl Deref for Hold {
    type Target = Arc<Session>;

    fn deref(&self) -> &Arc<Session> {
        &self.0.0
    }
}

impl Session {
    /// The connection to the daemon that the environment names. A new one is made if none is held,
    /// in a forked child, and after the daemon has gone with no successor.
    pub fn current() -> Result<Hold, Error> {
        uncancellable(|| {
            let dir = location::provider_dir().ok_or(Error::NoDaemon)?;
            let placement = location::placement();
            loop {
                let known = CURRENT.with(|current| current.clone());
                if let Some(held) = known.upgrade().filter(|held| held.0.serves(&dir, &placement)) {
                    return Ok(Hold(held));
                }
                let held = Arc::new(Held(Arc::new(Self::connect(dir.clone(), placement.clone())?)));
                // Of two threads that connect at once, the second takes the first one's session.
                let is_first = CURRENT.with(|current| {
                    let is_first = current.ptr_eq(&known);
                    if is_first {
                        *current = Arc::downgrade(&held);
                    }
                    is_first
                });
                if is_first {
                    return Ok(Hold(held));
                }
            }
        })
    }
}
