//! Which devices are near the caller. Programs tend to take the first that is listed.

use std::fs;
use std::path::Path;

use uhca_control::admin::{AdminReply, AdminRequest};
use uhca_control::message::{Reply, Request};
use uhca_pages::device::DeviceInfo;

use crate::client::Session;

/// Moves the devices with a netdev on the calling thread's NUMA node to the front, in their order.
pub fn near_first(session: &Session, devices: &mut [DeviceInfo]) {
    let near = if devices.len() > 1 { near_netdevs() } else { Vec::new() };
    if near.is_empty() {
        return;
    }
    devices.sort_by_cached_key(|device| {
        let request = Request::Admin(AdminRequest::DescribeDevice { name: device.name.clone() });
        match session.call(&request, &[]) {
            Ok((Reply::Admin(AdminReply::Device(report)), _)) => {
                !report.ports.iter().any(|port| near.contains(&port.netdev))
            }
            _ => true,
        }
    });
}

fn near_netdevs() -> Vec<String> {
    let Ok(cpu) = nix::sched::sched_getcpu() else { return Vec::new() };
    // A netdev that belongs to no node has no such file, or -1 in it.
    let is_near = |netdev: &Path| {
        fs::read_to_string(netdev.join("device/numa_node")).is_ok_and(|node| {
            Path::new(&format!("/sys/devices/system/cpu/cpu{cpu}/node{}", node.trim())).exists()
        })
    };
    let netdevs = fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
    let near = netdevs.filter(|entry| is_near(&entry.path()));
    near.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}
