//! rxe0 in the guest's own network, a daemon beside it, and stock ibv_asyncwatch on it.

use std::cell::Cell;
use std::fs;
use std::ops::Deref;
use std::process::Command;

use uhca_tests::{Cmd, Cores, Host, Pair, Process, Sandbox, Watch, all_cores, wait_until};

use crate::rig::{RXE_MODULES, RXE_PORT, succeed};

pub const ERR: &str = "PORT_ERR";
pub const ACTIVE: &str = "PORT_ACTIVE";
pub const GID_CHANGE: &str = "GID_CHANGE";
pub const FATAL: &str = "DEVICE_FATAL";
/// Neither Soft-RoCE nor a link causes this event.
pub const MARK: &str = "SM_CHANGE";

pub const WATCH: [&str; 3] = ["/usr/bin/ibv_asyncwatch", "-d", "rxe0"];
/// rxe0's netdev, of whatever kind. A veth's peer is `far0`.
pub const NETDEV: &str = "near0";
/// The interface group of all that a test makes, by which it is deleted.
const GROUP: &str = "7";

/// There is one at a time. It dereferences to the host of the guest's own network.
pub struct Rig {
    host: Host,
    addresses: Cell<u8>,
    _sandbox: Sandbox,
    _turn: Cores,
}

impl Rig {
    /// No link or device yet.
    #[track_caller]
    pub fn empty(modules: &[&str]) -> Self {
        let turn = all_cores();
        let programs = ["rdma", "ibv_asyncwatch", "ibv_devinfo", "ibv_rc_pingpong"];
        let sandbox = crate::sandbox(&[&RXE_MODULES, modules].concat(), &programs);
        let host = sandbox.add_outer_host();
        Self { host, addresses: Cell::new(1), _sandbox: sandbox, _turn: turn }
    }

    /// rxe0 on a veth: active, and not adopted.
    #[track_caller]
    pub fn on_veth() -> Self {
        let rig = Self::empty(&[]);
        rig.add_veth(NETDEV, "far0");
        rig.add_rxe();
        rig
    }

    /// As [`Self::on_veth`], adopted by a daemon that lasts as long as the process.
    #[track_caller]
    pub fn adopted() -> (Self, Process) {
        let rig = Self::on_veth();
        let daemon = rig.adopt();
        (rig, daemon)
    }

    #[track_caller]
    pub fn adopt(&self) -> Process {
        let daemon = self.start_daemon();
        self.tell("link adopt rxe0");
        daemon
    }

    /// Makes a pair of which only `far` is up.
    #[track_caller]
    pub fn add_veth(&self, near: &str, far: &str) {
        self.ip(&format!(
            "link add {near} group {GROUP} type veth peer name {far}\nlink set {far} up"
        ));
    }

    /// Sets [`NETDEV`] up, with an address for GID 1. Without IPv6, no link change touches a GID.
    #[track_caller]
    pub fn raise(&self) {
        self.ip(&format!(
            "link set {NETDEV} group {GROUP} addrgenmode none\n\
             address add 192.0.2.1/24 dev {NETDEV}\n\
             link set {NETDEV} up"
        ));
        // A new device is not to hear of this change.
        wait_until("carrier", || read(&format!("/sys/class/net/{NETDEV}/operstate")) != "down");
    }

    #[track_caller]
    pub fn add_rxe(&self) {
        self.raise();
        rdma(&format!("link add rxe0 type rxe netdev {NETDEV}"));
        wait_until("Soft-RoCE's port", || {
            read(&format!("{RXE_PORT}/gids/1")).ends_with("c000:0201")
                && read(&format!("{RXE_PORT}/state")).ends_with("ACTIVE")
        });
    }

    /// Runs lines of `ip` commands in one process, as root.
    #[track_caller]
    pub fn ip(&self, lines: &str) {
        succeed(Command::new("ip").arg("-batch").arg(self.write("batch", format!("{lines}\n"))));
    }

    /// Runs `uhca` with these blank-separated arguments, which must succeed, for its output.
    #[track_caller]
    pub fn tell(&self, args: &str) -> String {
        self.uhca(args.split(' ')).succeed().stdout
    }

    /// A command with an empty environment, for which the plugin is in /etc/libibverbs.d.
    pub fn installed(&self, argv: &[&str]) -> Cmd {
        let setup = r#"[ -d drivers ] || {
                cp -r /etc/libibverbs.d drivers
                echo "driver $PWD/libuhca" >drivers/uhca.driver
                for rxe in /usr/lib/*/libibverbs/librxe-*.so; do
                    ln -s ../bin/libuhca.so "libuhca-${rxe##*-}"
                done
            }
            mount --bind drivers /etc/libibverbs.d"#;
        self.command(["env", "-i"]).args(argv).with_mounts(setup)
    }

    /// ibv_asyncwatch under `uhca run`.
    #[track_caller]
    pub fn watch(&self) -> Events {
        Events::start(self.run(WATCH))
    }

    /// ibv_asyncwatch with nothing of uhca.
    #[track_caller]
    pub fn watch_kernel(&self) -> Events {
        Events::start(self.command(WATCH))
    }

    /// Adds an address, for which the kernel queues one GID_CHANGE behind its other events.
    #[track_caller]
    pub fn change_gid(&self) {
        self.addresses.set(self.addresses.get() + 1);
        self.ip(&format!("address add 192.0.2.{}/32 dev {NETDEV}", self.addresses.get()));
    }

    /// Shows that neither the kernel nor the daemon has another event for an adopted context.
    #[track_caller]
    pub fn expect_no_more(&self, events: &mut Events) {
        self.change_gid();
        events.expect(&[GID_CHANGE]);
        self.tell("inject event rxe0/1 sm-change");
        events.expect(&[MARK]);
    }

    /// `state` as ibv_devinfo has it under `uhca run`.
    #[track_caller]
    pub fn state(&self, device: &str) -> String {
        let info = self.run(["ibv_devinfo", "-d", device]).succeed();
        info.field("state").split(' ').next().expect("a state").to_owned()
    }

    /// Runs ibv_rc_pingpong on rxe0, with both sides started by `start`.
    #[track_caller]
    pub fn ping_pong(&self, start: impl Fn(&[&str]) -> Cmd) {
        let argv = ["/usr/bin/ibv_rc_pingpong", "-d", "rxe0", "-g", "1", "-n", "20", "-e", "-c"];
        let (_, client) = Pair::start(start(&argv), start(&argv), "127.0.0.1").succeed();
        client.assert_contains("20 iters in");
    }
}

impl Deref for Rig {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        for device in fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten() {
            let _ = Command::new("rdma").args(["link", "delete"]).arg(device.file_name()).output();
        }
        let _ = Command::new("ip").args(["link", "delete", "group", GROUP]).output();
    }
}

#[track_caller]
pub fn rdma(args: &str) {
    succeed(Command::new("rdma").args(args.split(' ')));
}

/// A file of sysfs; empty if it cannot be read.
pub fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// ibv_asyncwatch, with its device open.
pub struct Events(pub Process);

impl Events {
    /// Nothing may be printed ahead of the program's own first line.
    #[track_caller]
    pub fn start(command: Cmd) -> Self {
        let mut process = command.spawn();
        let first = process.next_line();
        assert!(first.contains("async event FD"), "{first}");
        Self(process)
    }

    /// The next event's name, without `IBV_EVENT_`.
    #[track_caller]
    pub fn next(&mut self) -> String {
        let (event, port) = Watch::parse(&self.0.next_line());
        assert!(port == 1 || event.ends_with(FATAL), "{event} on port {port}");
        event.trim_start_matches("IBV_EVENT_").to_owned()
    }

    #[track_caller]
    pub fn next_but_gids(&mut self) -> String {
        std::iter::repeat_with(|| self.next()).find(|event| event != GID_CHANGE).expect("an event")
    }

    /// Checks the very next events.
    #[track_caller]
    pub fn expect(&mut self, events: &[&str]) {
        for (index, event) in events.iter().enumerate() {
            assert_eq!(self.next(), *event, "event {index} of {}", events.len());
        }
    }

    /// The events ahead of the next GID_CHANGE.
    #[track_caller]
    pub fn until_gid_change(&mut self) -> Vec<String> {
        std::iter::repeat_with(|| self.next()).take_while(|event| event != GID_CHANGE).collect()
    }

    pub fn threads(&self) -> usize {
        fs::read_dir(format!("/proc/{}/task", self.0.pid())).expect("a running program").count()
    }
}
