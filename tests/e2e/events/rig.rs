//! The device uhca0, and stock ibv_asyncwatch on it.

use uhca_tests::{Host, Output, Sandbox, Watch};

pub const ERR: &str = "IBV_EVENT_PORT_ERR";
pub const ACTIVE: &str = "IBV_EVENT_PORT_ACTIVE";
pub const GID_CHANGE: &str = "IBV_EVENT_GID_CHANGE";
pub const FATAL: &str = "IBV_EVENT_DEVICE_FATAL";

/// A sandbox with the veth pair v0 and v1, and no device yet.
pub fn sandbox() -> Sandbox {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch", "ibv_devinfo"]);
    sandbox.veth("v0", "v1");
    sandbox
}

pub fn add_device(host: &Host, netdevs: &[&str]) {
    let ports = netdevs.iter().flat_map(|netdev| ["netdev", netdev]);
    host.uhca(["link", "add", "uhca0"]).args(ports).succeed();
}

pub fn delete_device(host: &Host) {
    host.uhca(["link", "delete", "uhca0"]).succeed();
}

/// The device as `uhca link show` has it.
pub fn show(host: &Host) -> serde_json::Value {
    host.uhca(["link", "show", "uhca0", "--json"]).succeed().json()[0].take()
}

pub fn devinfo(host: &Host, port: u8) -> Output {
    host.run(["ibv_devinfo", "-v", "-d", "uhca0", "-i", &port.to_string()]).succeed()
}

/// Runs the `ip` commands of `lines` in one process, as fast as the kernel takes them.
pub fn ip_batch(host: &Host, lines: &str) {
    host.admin(["ip", "-batch"]).arg(host.write("batch", lines)).succeed();
}

pub fn flaps(netdev: &str, count: usize) -> String {
    format!("link set {netdev} down\nlink set {netdev} up\n").repeat(count)
}

pub fn watch_new_device(host: &Host, netdevs: &[&str]) -> Watch {
    add_device(host, netdevs);
    Watch::open(host, "uhca0")
}
