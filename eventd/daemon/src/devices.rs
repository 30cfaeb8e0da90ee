//! The set of devices, kept in step with the network interfaces.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::Path;

use nix::errno::Errno;
use uhca_control::device::{DeviceId, DeviceInfo};
use uhca_control::message::ContextId;
use uhca_link::netdev::Netdev;
use uhca_link::port::Port;
use uhca_link::queue::EventQueue;
use uhca_link::source::Source;

use crate::connection::ConnectionId;
use crate::device::{Contexts, Device};
use crate::identity;
use crate::refusal::{Refusal, Result};
use crate::sysfs::Sysfs;
use crate::watch::Watched;

/// With these limits the list of devices, and the report on any one, fit a message.
const MAX_DEVICES: usize = 256;
const MAX_PORTS: usize = 16;

pub struct Devices {
    all: BTreeMap<DeviceId, Device>,
    next_id: u32,
    /// The contexts of deleted devices, until they are closed.
    orphans: Contexts,
    source: Watched<Source>,
    sysfs: Sysfs,
    /// Whether a device has come, gone or changed since [`Self::take_changed`].
    changed: bool,
}

impl Devices {
    pub fn new(source: Watched<Source>, sysfs: Sysfs) -> Self {
        let (all, orphans) = Default::default();
        Self { all, next_id: 1, orphans, source, sysfs, changed: false }
    }

    /// In the order of their making.
    pub fn iter(&self) -> impl Iterator<Item = &Device> {
        self.all.values()
    }

    pub fn get_mut(&mut self, id: DeviceId) -> Result<&mut Device> {
        let deleted = || Refusal::new(Errno::ENODEV, "the device has been deleted");
        self.all.get_mut(&id).ok_or_else(deleted)
    }

    pub fn find(&self, name: &str) -> Result<DeviceId> {
        self.iter().find(|device| device.info.name == name).map(|it| it.info.id).ok_or_else(|| {
            let reason = format!("there is no device {name:?}; `uhca link show` lists them");
            Refusal::new(Errno::ENODEV, reason)
        })
    }

    /// The first device with a port on that netdev.
    pub fn on_netdev(&self, netdev: &str) -> Option<&Device> {
        self.iter().find(|device| device.ports().iter().any(|port| port.netdev_name() == netdev))
    }

    pub fn netdev(&self, name: &str) -> Result<&Netdev> {
        self.source.netdevs().by_name(name).ok_or_else(|| {
            let reason = format!(
                "there is no netdev {name:?} in the daemon's network namespace; \
                 `ip link` lists them"
            );
            Refusal::new(Errno::ENODEV, reason)
        })
    }

    /// Makes a device. Without a name it is an automatic one, and gets the first free `uhcaN`.
    pub fn add(&mut self, name: Option<&str>, netdevs: &[String]) -> Result<&Device> {
        let automatic = name.is_none();
        let name = name.map_or_else(|| self.free_name(), str::to_owned);
        self.check_new(&name, netdevs)?;
        let netdevs = netdevs.iter().map(|name| self.netdev(name)).collect::<Result<Vec<_>>>()?;
        let guid = identity::guid(&name, &netdevs[0].mac, |guid| {
            self.iter().any(|device| device.info.guid == guid)
        });
        let id = DeviceId(self.next_id);
        let info = DeviceInfo { id, name, guid, ports: netdevs.len() as u8 };
        let device = Device::new(info, netdevs.into_iter().map(Port::new).collect(), automatic)
            .map_err(Refusal::failed("make the device's page"))?;
        self.sysfs.add(&device).map_err(Refusal::failed("write to its runtime directory"))?;
        tracing::info!("{}: added", device.info.name);
        self.next_id += 1;
        self.changed = true;
        Ok(self.all.entry(id).or_insert(device))
    }

    pub fn delete(&mut self, id: DeviceId) {
        let Some(device) = self.all.remove(&id) else { return };
        let info = device.info.clone();
        self.orphans.append(&mut device.remove());
        self.changed = true;
        tracing::info!("{}: deleted", info.name);
        if let Err(error) = self.sysfs.remove(&info) {
            tracing::warn!("{}: cannot remove its files: {error}", info.name);
        }
    }

    pub fn hold(&mut self, id: DeviceId, port: u8, held: bool) -> Result<()> {
        self.get_mut(id)?.hold(port, held)?;
        self.after_change(id);
        Ok(())
    }

    /// Takes in all that the kernel has announced.
    pub fn follow_links(&mut self) -> io::Result<()> {
        let mut touched = BTreeSet::new();
        let result = self.source.drain(&mut |change| {
            for (id, device) in &mut self.all {
                if device.observe(change) {
                    touched.insert(*id);
                }
            }
        });
        // Files are slow, so they wait until every event is out.
        touched.into_iter().for_each(|id| self.after_change(id));
        result
    }

    /// Asks the kernel about a device's links, so that [`Self::follow_links`] also finds a change
    /// of carrier that has not been announced yet.
    pub fn ask_about(&self, id: DeviceId) -> io::Result<()> {
        let ports = self.all.get(&id).into_iter().flat_map(Device::ports);
        let mut links = ports.map(|port| port.state().ifindex).filter(|&ifindex| ifindex != 0);
        links.try_for_each(|ifindex| self.source.ask(ifindex))
    }

    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn queue(
        &mut self,
        device: DeviceId,
        key: (ConnectionId, ContextId),
    ) -> Option<&mut EventQueue<Watched<File>>> {
        self.contexts(device).get_mut(&key)
    }

    pub fn close_context(&mut self, device: DeviceId, key: (ConnectionId, ContextId)) {
        let dropped = self.contexts(device).remove(&key).map_or(0, |queue| queue.dropped());
        if dropped > 0 {
            tracing::warn!("a context that did not read its events missed {dropped} of them");
        }
    }

    fn contexts(&mut self, device: DeviceId) -> &mut Contexts {
        self.all.get_mut(&device).map_or(&mut self.orphans, |device| &mut device.contexts)
    }

    fn after_change(&mut self, id: DeviceId) {
        let device = &self.all[&id];
        match self.sysfs.update(device) {
            Ok(changed) => self.changed |= changed,
            Err(error) => {
                self.changed = true;
                tracing::warn!("{}: cannot update its files: {error}", device.info.name);
            }
        }
    }

    fn is_taken(&self, name: &str) -> bool {
        self.find(name).is_ok() || Path::new("/sys/class/infiniband").join(name).exists()
    }

    fn free_name(&self) -> String {
        (0..).map(|n| format!("uhca{n}")).find(|name| !self.is_taken(name)).unwrap_or_default()
    }

    fn check_new(&self, name: &str, netdevs: &[String]) -> Result<()> {
        identity::check_name(name)?;
        let (errno, reason) = if self.is_taken(name) {
            (Errno::EEXIST, format!("the name {name:?} is taken; choose another"))
        } else if self.all.len() >= MAX_DEVICES {
            (Errno::ENOSPC, format!("there are {MAX_DEVICES} devices already; delete one"))
        } else if !(1..=MAX_PORTS).contains(&netdevs.len()) {
            (Errno::EINVAL, format!("a device has 1 to {MAX_PORTS} ports, one for each netdev"))
        } else if netdevs.iter().collect::<BTreeSet<_>>().len() < netdevs.len() {
            (Errno::EINVAL, "a netdev is named twice; each port needs its own".to_owned())
        } else {
            return Ok(());
        };
        Err(Refusal::new(errno, reason))
    }
}
