//! Links in and between the private networks of hosts.

use crate::host::Host;
use crate::process::{Output, Process};

impl Host {
    /// Runs `ip` with these blank-separated arguments, which must succeed.
    #[track_caller]
    pub fn ip(&self, args: &str) -> Output {
        self.admin(["ip"]).args(args.split_whitespace()).succeed()
    }

    /// Makes a veth pair with both ends here, up and without addresses. Taking one end down is
    /// carrier loss for the other.
    #[track_caller]
    pub fn veth(&self, name: &str, peer: &str) {
        self.veth_to(name, self, peer);
    }

    /// As [`Self::veth`], with the end `peer` on another host.
    #[track_caller]
    pub fn veth_to(&self, name: &str, other: &Host, peer: &str) {
        let target = other.namespace().holder.pid();
        self.ip(&format!("link add {name} type veth peer name {peer} netns {target}"));
        self.set_up(name);
        other.set_up(peer);
    }

    /// Makes a tap, up and with carrier. Unlike a veth's, its carrier loss is announced late.
    #[track_caller]
    pub fn tap(&self, name: &str) -> Tap {
        let mut holder = self.admin([&self.program("tap"), name]).spawn();
        holder.wait_for("ready");
        self.set_up(name);
        Tap(holder)
    }

    /// Adds an address such as `192.0.2.1/24` or `2001:db8::1/64`, usable at once.
    #[track_caller]
    pub fn add_address(&self, netdev: &str, address: &str) {
        let flags = if address.contains(':') { "nodad" } else { "" };
        self.ip(&format!("address add {address} dev {netdev} {flags}"));
    }

    /// An automatic link-local address would change the GID table at a moment of its own choosing.
    fn set_up(&self, netdev: &str) {
        // This fails only on a kernel without IPv6, which makes no such address.
        self.admin(["ip", "link", "set", netdev, "addrgenmode", "none"]).output();
        self.ip(&format!("link set {netdev} up"));
    }
}

/// A tap, which exists until this is dropped.
pub struct Tap(Process);

impl Tap {
    #[track_caller]
    pub fn set_carrier(&mut self, on: bool) {
        self.0.send_line(if on { "on" } else { "off" });
        self.0.wait_for("done");
    }
}
