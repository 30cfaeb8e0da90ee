//! The built-in drivers, and the choice of one for a device.

mod soft;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::errno::Errno;
use uhca_control::message::Notice;
use uhca_hal::Capabilities;
use uhca_pages::device::DeviceInfo;

use crate::client::{Session, Subscriber};
use crate::runtime::Runtime;

/// A device goes to the first driver whose `probe` takes it. Making a driver must cost nothing.
const DRIVERS: &[fn(&Arc<Session>) -> Runtime] =
    &[|session| Runtime::new(session, soft::Soft::new(session))];

/// The drivers of one session.
pub struct Drivers(Vec<Arc<Runtime>>);

impl Subscriber for Drivers {
    fn on_notice(&self, notice: &Notice, _: &[OwnedFd]) -> io::Result<()> {
        if *notice == Notice::DeviceRemoved {
            for runtime in &self.0 {
                runtime.fail_removed();
            }
        }
        Ok(())
    }

    #[allow(unsafe_code)]
    fn on_end(&self) {
        for runtime in &self.0 {
            // SAFETY: the session is ending.
            unsafe { runtime.end() };
        }
    }
}

pub fn load(session: &Arc<Session>) -> Result<Arc<Drivers>, Errno> {
    session.subscriber(|| Drivers(DRIVERS.iter().map(|make| Arc::new(make(session))).collect()))
}

impl Drivers {
    pub fn probe(&self, device: &DeviceInfo) -> Option<(Arc<Runtime>, Capabilities)> {
        self.0.iter().find_map(|runtime| Some((runtime.clone(), runtime.driver.probe(device)?)))
    }
}
