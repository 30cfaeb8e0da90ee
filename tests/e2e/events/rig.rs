//! The device uhca0, and stock ibv_asyncwatch on it.

use uhca_tests::{Host, Output, Process, Sandbox};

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

pub struct Events(pub Process);

impl Events {
    pub fn open(host: &Host) -> Self {
        let mut process = host.run(["ibv_asyncwatch", "-d", "uhca0"]).spawn();
        process.wait_for("async event FD");
        Self(process)
    }

    pub fn of_new_device(host: &Host, netdevs: &[&str]) -> Self {
        add_device(host, netdevs);
        Self::open(host)
    }

    /// The next event's name and port.
    #[track_caller]
    pub fn read(&mut self) -> (String, u8) {
        let line = self.0.next_line();
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["event_type", name, _, "port", port] => (name.to_owned(), port.parse().unwrap()),
            _ => panic!("not an event: {line}"),
        }
    }

    #[track_caller]
    pub fn expect(&mut self, name: &str, port: u8) {
        assert_eq!(self.read(), (name.to_owned(), port));
    }

    #[track_caller]
    pub fn expect_flaps(&mut self, count: usize) {
        for _ in 0..count {
            self.expect(ERR, 1);
            self.expect(ACTIVE, 1);
        }
    }

    /// Reads events of port 1 that alternate from PORT_ERR on, up to `end`, and counts them.
    #[track_caller]
    pub fn count_alternating_until(&mut self, end: &str) -> usize {
        let mut count = 0;
        loop {
            let (name, port) = self.read();
            if name == end {
                return count;
            }
            assert_eq!((&*name, port), ([ERR, ACTIVE][count % 2], 1), "after {count} events");
            count += 1;
        }
    }

    /// Deletes the device, to show that no other event was left.
    #[track_caller]
    pub fn expect_no_more(mut self, host: &Host) {
        delete_device(host);
        self.expect(FATAL, 0);
    }
}
