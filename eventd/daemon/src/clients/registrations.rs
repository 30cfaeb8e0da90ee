//! Tells those who follow RDMA netlink of the devices and netdevs that come and go.

use std::collections::{BTreeMap, BTreeSet};

use uhca_control::admin::Registration;
use uhca_control::message::Notice;
use uhca_pages::device::{DeviceId, DeviceInfo};

use super::table::Clients;
use crate::devices::Devices;
use crate::peer::ConnectionId;

/// Each device has the index and name of each port's netdev. The index is 0 while there is none.
type Snapshot = BTreeMap<DeviceId, (DeviceInfo, Vec<(u32, String)>)>;

#[derive(Default)]
pub struct Registrations {
    monitors: BTreeSet<ConnectionId>,
    /// This is kept up to date only while there are monitors.
    announced: Snapshot,
}

impl Registrations {
    pub fn add_monitor(&mut self, id: ConnectionId, devices: &Devices, clients: &mut Clients) {
        self.announce(devices, clients);
        self.announced = snapshot(devices);
        self.monitors.insert(id);
    }

    pub fn announce(&mut self, devices: &Devices, clients: &mut Clients) {
        self.monitors.retain(|id| clients.get(*id).is_some());
        if self.monitors.is_empty() {
            return;
        }
        let old = std::mem::replace(&mut self.announced, snapshot(devices));
        for (device, change) in differences(&old, &self.announced) {
            for id in &self.monitors {
                clients.notify(*id, Notice::Registration(device.clone(), change.clone()));
            }
        }
    }
}

fn snapshot(devices: &Devices) -> Snapshot {
    let entries = devices.own().map(|device| {
        let ports = device.ports().iter();
        let netdevs = ports.map(|port| (port.state().ifindex, port.netdev_name().to_owned()));
        (device.info.id, (device.info.clone(), netdevs.collect()))
    });
    entries.collect()
}

fn differences<'a>(old: &'a Snapshot, new: &'a Snapshot) -> Vec<(&'a DeviceInfo, Registration)> {
    let gone = old.iter().filter(|(id, _)| !new.contains_key(id));
    let mut changes: Vec<_> = gone.map(|(_, it)| (&it.0, Registration::Unregister)).collect();
    for (id, (device, netdevs)) in new {
        let before = old.get(id).map(|it| &it.1);
        if before.is_none() {
            changes.push((device, Registration::Register));
        }
        for (port, (ifindex, netdev)) in (1..).zip(netdevs.iter().cloned()) {
            let (old_index, old_name) =
                before.map(|it| it[usize::from(port - 1)].clone()).unwrap_or_default();
            if old_index != 0 && old_index != ifindex {
                changes.push((device, Registration::NetdevDetach { port }));
            }
            if ifindex != 0 && ifindex != old_index {
                changes.push((device, Registration::NetdevAttach { port, ifindex, netdev }));
            } else if ifindex != 0 && netdev != old_name {
                changes.push((device, Registration::NetdevRename { port, ifindex, netdev }));
            }
        }
    }
    changes
}
