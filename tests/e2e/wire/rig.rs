//! Two hosts and the link between them.

use uhca_tests::{Cmd, Connection, Host, Process, Sandbox};

/// Both hosts' name for their end of the link.
pub const NETDEV: &str = "v0";
pub const IPV4: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
pub const IPV6: [&str; 2] = ["2001:db8::1", "2001:db8::2"];

pub struct Rig {
    pub b: Host,
    pub a: Sandbox,
}

impl Rig {
    #[track_caller]
    pub fn new(programs: &[&str], addresses: [&str; 2]) -> Self {
        let a = Sandbox::isolated(programs);
        let rig = Self { b: a.add_host(), a };
        rig.link(NETDEV, addresses);
        rig
    }

    pub fn hosts(&self) -> [&Host; 2] {
        [&self.a, &self.b]
    }

    pub fn link(&self, netdev: &str, addresses: [&str; 2]) {
        self.a.veth_to(netdev, &self.b, netdev);
        self.add_addresses(netdev, addresses);
    }

    pub fn add_addresses(&self, netdev: &str, addresses: [&str; 2]) {
        for (host, address) in self.hosts().into_iter().zip(addresses) {
            add_address(host, netdev, address);
        }
    }

    pub fn connect(&self, addresses: [&str; 2]) -> Connection {
        self.connect_with(addresses, |end| end)
    }

    pub fn connect_with(&self, [a, b]: [&str; 2], adjust: impl Fn(Cmd) -> Cmd) -> Connection {
        let end = |host, address| adjust(peer(host, NETDEV, "rc", address));
        Connection::open(end(&self.a, a), end(&self.b, b))
    }
}

pub fn add_address(host: &Host, netdev: &str, address: &str) {
    let prefix = if address.contains(':') { 64 } else { 24 };
    host.add_address(netdev, &format!("{address}/{prefix}"));
}

/// tests/programs/wire_peer.c.
pub fn peer(host: &Host, netdev: &str, service: &str, address: &str) -> Cmd {
    host.run_with(["--netdev", netdev], [&host.program("wire_peer"), service, address])
}

/// tests/programs/udp_socket.c, once it has its port.
pub fn udp_socket(host: &Host, address: &str, port: u16) -> Process {
    let mut socket =
        host.command([&host.program("udp_socket"), address, &port.to_string()]).spawn();
    socket.wait_for("bound");
    socket
}

/// The two sides of tests/programs/wire_crowd.c: the crowd on host `a`, and the hub on `b`.
pub struct Crowd([Process; 2]);

impl Crowd {
    pub fn connect(rig: &Rig, count: usize) -> Self {
        let program = rig.a.program("wire_crowd");
        let mut sides = [(&*rig.a, "crowd"), (&rig.b, "hub")].map(|(host, role)| {
            host.run_with(["--netdev", NETDEV], [&program, role, &count.to_string()]).spawn()
        });
        for _ in 0..count {
            let [member, hub] = sides.each_mut().map(|side| side.wait_for("address"));
            sides[0].send_line(&hub);
            sides[1].send_line(&member);
        }
        sides.iter_mut().for_each(|side| drop(side.wait_for("connected")));
        Self(sides)
    }

    pub fn exchange(&mut self) {
        self.0.iter_mut().for_each(|side| side.send_line("go"));
        self.0.iter_mut().for_each(|side| assert_eq!(side.next_line(), "exchanged"));
    }

    pub fn close(self) {
        for mut side in self.0 {
            side.send_line("end");
            assert_eq!(side.succeed().stderr, "");
        }
    }
}
