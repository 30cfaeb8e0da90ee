//! Where the two sides of a test run, and what carries their traffic.

use crate::command::Cmd;
use crate::host::Host;
use crate::pair::Pair;
use crate::sandbox::Sandbox;

/// What carries the packets of a [`Setting`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DataPath {
    SharedMemory,
    Ipv4,
    Ipv6,
}

/// A test that is written as a function of a setting runs over any back end.
pub struct Setting {
    /// The server's host.
    pub sandbox: Sandbox,
    /// The client's host, unless it is the server's.
    pub client_host: Option<Host>,
    /// The options of `uhca run`, on both sides.
    pub run_options: &'static [&'static str],
    /// Where the client finds the server.
    pub server_address: &'static str,
    /// The device and the index of its GID, on both sides.
    pub device: &'static str,
    pub gid_index: &'static str,
    pub data_path: DataPath,
    /// The port's active MTU, in bytes.
    pub mtu: u64,
    /// Whether the kernel may cut up and join datagrams.
    pub offloads: bool,
}

impl Setting {
    /// Both sides on one host, with the default device.
    #[track_caller]
    pub fn shared_memory(programs: &[&str]) -> Self {
        Self::within(Sandbox::new(programs))
    }

    /// As [`Self::shared_memory`], always in a private network.
    #[track_caller]
    pub fn isolated_shared_memory(programs: &[&str]) -> Self {
        Self::within(Sandbox::isolated(programs))
    }

    /// Both sides on one host, whose only device is on `v0`, one end of a veth.
    #[track_caller]
    pub fn shared_memory_on_veth(programs: &[&str]) -> Self {
        let local = Self::isolated_shared_memory(programs);
        local.sandbox.veth("v0", "v1");
        local.sandbox.add_address("v0", "192.0.2.1/24");
        Self { run_options: &["--netdev", "v0"], mtu: 1024, ..local }
    }

    /// Both sides on one host, by RoCE. The network is private, since lo has only one port 4791.
    #[track_caller]
    pub fn wire(programs: &[&str]) -> Self {
        let local = Self::isolated_shared_memory(programs);
        Self { run_options: &["--wire"], data_path: DataPath::Ipv4, ..local }
    }

    /// Two hosts, each with a device on its end of a veth, which is `v0` on both.
    #[track_caller]
    pub fn veth_1500(programs: &[&str]) -> Self {
        let local = Self::isolated_shared_memory(programs);
        let client = local.sandbox.add_host();
        local.sandbox.veth_to("v0", &client, "v0");
        local.sandbox.add_address("v0", "192.0.2.1/24");
        client.add_address("v0", "192.0.2.2/24");
        Self {
            client_host: Some(client),
            run_options: &["--netdev", "v0"],
            server_address: "192.0.2.1",
            data_path: DataPath::Ipv4,
            mtu: 1024,
            ..local
        }
    }

    /// As [`Self::veth_1500`], with jumbo frames.
    #[track_caller]
    pub fn veth_9000(programs: &[&str]) -> Self {
        let setting = Self::veth_1500(programs);
        for host in setting.hosts() {
            host.ip("link set v0 mtu 9000");
        }
        Self { mtu: 4096, ..setting }
    }

    /// As [`Self::veth_1500`], with one datagram for each packet.
    #[track_caller]
    pub fn veth_without_offloads(programs: &[&str]) -> Self {
        Self { offloads: false, ..Self::veth_1500(programs) }
    }

    /// As [`Self::veth_1500`], with global IPv6 addresses as GIDs.
    #[track_caller]
    pub fn veth_ipv6(programs: &[&str]) -> Self {
        Self::veth_1500(programs).with_ipv6("2001:db8::")
    }

    /// As [`Self::veth_1500`], with link-local addresses as GIDs.
    #[track_caller]
    pub fn veth_link_local(programs: &[&str]) -> Self {
        Self::veth_1500(programs).with_ipv6("fe80::")
    }

    fn within(sandbox: Sandbox) -> Self {
        Self {
            sandbox,
            client_host: None,
            run_options: &[],
            server_address: "127.0.0.1",
            device: "uhca0",
            gid_index: "0",
            data_path: DataPath::SharedMemory,
            mtu: 4096,
            offloads: true,
        }
    }

    /// The sides still meet by TCP over IPv4, which is all that some stock programs listen on.
    #[track_caller]
    fn with_ipv6(self, prefix: &str) -> Self {
        for (number, host) in (1..).zip(self.hosts()) {
            host.add_address("v0", &format!("{prefix}{number}/64"));
        }
        Self { gid_index: "1", data_path: DataPath::Ipv6, ..self }
    }

    /// The server's host, then the client's if that is another.
    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        std::iter::once(&*self.sandbox).chain(&self.client_host)
    }

    /// `uhca run -- ARGV` on the server's host.
    pub fn server(&self, argv: &[&str]) -> Cmd {
        self.run(&self.sandbox, argv)
    }

    /// `uhca run -- ARGV` on the client's host.
    pub fn client(&self, argv: &[&str]) -> Cmd {
        self.run(self.client_host.as_ref().unwrap_or(&self.sandbox), argv)
    }

    fn run(&self, host: &Host, argv: &[&str]) -> Cmd {
        let command = host.run_with(self.run_options, argv);
        if self.offloads { command } else { command.env(uhca_ipc::location::OFFLOAD_VAR, "0") }
    }

    /// Starts a program as server and as client.
    #[track_caller]
    pub fn pair(&self, argv: &[&str]) -> Pair {
        Pair::start(self.server(argv), self.client(argv), self.server_address)
    }

    /// Checks with the kernel that the server's host has read at least `datagrams` by the data path,
    /// and none by another. A network that is not private has others' datagrams too, and passes.
    #[track_caller]
    pub fn assert_carried(&self, datagrams: u64) {
        for (data_path, count) in self.datagrams_read().into_iter().flatten() {
            let expected = if data_path == self.data_path { datagrams..=u64::MAX } else { 0..=0 };
            assert!(expected.contains(&count), "{count} by {data_path:?}, outside {expected:?}");
        }
    }

    fn datagrams_read(&self) -> Option<[(DataPath, u64); 2]> {
        let pid = self.sandbox.namespace.as_ref()?.holder.pid();
        // The last such line, since IPv4's table has a heading. A kernel may lack IPv6's.
        let count = |file: &str, label: &str| {
            let text = std::fs::read_to_string(format!("/proc/{pid}/net/{file}")).ok()?;
            let row = text.lines().rev().find_map(|line| line.strip_prefix(label))?;
            row.split_whitespace().next()?.parse().ok()
        };
        Some([
            (DataPath::Ipv4, count("snmp", "Udp:").expect("the kernel's UDP counters")),
            (DataPath::Ipv6, count("snmp6", "Udp6InDatagrams").unwrap_or(0)),
        ])
    }
}
