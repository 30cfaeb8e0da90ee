//! uhca and the kernel's Soft-RoCE at the two ends of a veth.
//!
//! Soft-RoCE works only in the initial network namespace on Linux 6.1, and holds RoCE's UDP port
//! there. So it stays in the guest's own network, and uhca gets the sandbox's.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::process::Command;

use uhca_tests::{Cmd, Cores, Host, Pair, Process, Sandbox, all_cores, wait_until};

pub const RXE_MODULES: [&str; 4] = ["veth", "ib_uverbs", "rdma_ucm", "rdma_rxe"];
pub const RXE_PORT: &str = "/sys/class/infiniband/rxe0/ports/1";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Side {
    Uhca,
    SoftRoce,
}

#[derive(Debug, Clone, Copy)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Uhca => Self::SoftRoce,
            Self::SoftRoce => Self::Uhca,
        }
    }

    pub fn device(self) -> &'static str {
        match self {
            Self::Uhca => "uhca0",
            Self::SoftRoce => "rxe0",
        }
    }

    pub fn address(self, family: Family) -> &'static str {
        match (self, family) {
            (Self::Uhca, Family::Ipv4) => "192.0.2.1",
            (Self::Uhca, Family::Ipv6) => "2001:db8::1",
            (Self::SoftRoce, Family::Ipv4) => "192.0.2.2",
            (Self::SoftRoce, Family::Ipv6) => "2001:db8::2",
        }
    }
}

/// There is one at a time: another test waits until this one is dropped.
pub struct Rig {
    /// Keeps uhca's device, and so its counters, from one program to the next.
    _holder: Process,
    /// uhca's host.
    pub sandbox: Sandbox,
    outer: Host,
    _turn: Cores,
}

impl Rig {
    /// Both ports are active and have both addresses.
    #[track_caller]
    pub fn new(programs: &[&str]) -> Self {
        let turn = all_cores();
        let sandbox = crate::sandbox(&RXE_MODULES, &[programs, &["rdma"]].concat());
        let set_up = |side: Side, netdev: &str| {
            format!(
                "link set {netdev} addrgenmode none\n\
                 address add {}/24 dev {netdev}\n\
                 address add {}/64 dev {netdev} nodad\n\
                 link set {netdev} up\n",
                side.address(Family::Ipv4),
                side.address(Family::Ipv6)
            )
        };
        let veth = format!("link add v0 type veth peer name v1 netns {}\n", std::process::id());
        let inner = sandbox.write("inner-batch", veth + &set_up(Side::Uhca, "v0"));
        // The kernel's RDMA core can ask for an IPv6 neighbour only from a link-local address.
        let link_local = "address add fe80::2/64 dev v1 nodad\n";
        let outer = sandbox.write("outer-batch", set_up(Side::SoftRoce, "v1") + link_local);
        sandbox.admin(["ip", "-batch"]).arg(inner).succeed();
        let mut holder = sandbox.run_with(["--netdev", "v0"], ["cat"]).spawn();
        holder.send_line("ready");
        holder.wait_for("ready");
        let rig = Self { _holder: holder, outer: sandbox.add_outer_host(), sandbox, _turn: turn };

        succeed(Command::new("ip").arg("-batch").arg(outer));
        succeed(Command::new("rdma").args("link add rxe0 type rxe netdev v1".split(' ')));
        wait_until("Soft-RoCE's GIDs", || {
            [Family::Ipv4, Family::Ipv6].into_iter().all(|family| rxe_gid_index(family).is_some())
        });
        wait_until("uhca's port", || {
            rig.command(Side::Uhca, &["ibv_devinfo", "-d", "uhca0"])
                .succeed()
                .field("state")
                .starts_with("PORT_ACTIVE")
        });
        rig
    }

    /// A command of the ordinary user. On Soft-RoCE's side nothing of uhca is loaded.
    pub fn command(&self, side: Side, argv: &[&str]) -> Cmd {
        match side {
            Side::Uhca => self.sandbox.run_with(["--netdev", "v0"], argv),
            Side::SoftRoce => self.outer.command(argv),
        }
    }

    pub fn gid_index(&self, side: Side, family: Family) -> String {
        let index = match (side, family) {
            (Side::Uhca, Family::Ipv4) => 0,
            (Side::Uhca, Family::Ipv6) => 1,
            (Side::SoftRoce, _) => rxe_gid_index(family).expect("a GID"),
        };
        index.to_string()
    }

    /// Starts a ping-pong program or perftest on both sides. `line` ends with the option that takes
    /// the GID's index. The two find each other over TCP and IPv4, whatever RoCE uses.
    #[track_caller]
    pub fn pair(&self, server: Side, family: Family, line: &str) -> Pair {
        let argv: Vec<_> = line.split(' ').collect();
        let on = |side: Side| {
            self.command(side, &argv).args([&self.gid_index(side, family), "-d", side.device()])
        };
        Pair::start(on(server), on(server.other()), server.address(Family::Ipv4))
    }

    /// One of the kernel's `hw_counters`.
    #[track_caller]
    pub fn soft_roce_counter(&self, name: &str) -> u64 {
        let text = fs::read_to_string(format!("{RXE_PORT}/hw_counters/{name}")).expect(name);
        text.trim().parse().expect("a number")
    }
}

impl Drop for Rig {
    /// The veth would go with the sandbox's network, but too late for the next rig.
    fn drop(&mut self) {
        let _ = Command::new("rdma").args(["link", "delete", "rxe0"]).status();
        let _ = Command::new("ip").args(["link", "delete", "v1"]).status();
    }
}

fn rxe_gid_index(family: Family) -> Option<u32> {
    let wanted = match Side::SoftRoce.address(family).parse().expect("an address") {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    let gid = |index| fs::read_to_string(format!("{RXE_PORT}/gids/{index}")).ok();
    (0..8).find(|&index| {
        gid(index).is_some_and(|gid| gid.trim().parse() == Ok::<Ipv6Addr, _>(wanted))
    })
}

#[track_caller]
pub fn succeed(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
