//! The host, with the ivshmem server that joins the machines.

use std::path::PathBuf;
use std::time::Instant;

use uhca_tests::{Cores, Process, Sandbox, all_cores, require};

use crate::events::{Events, PORT_ACTIVE};
use crate::guest::Guest;
use crate::qemu::{Qemu, VECTORS};

pub struct Rig {
    _server: Process,
    pub socket: PathBuf,
    pub host: Sandbox,
    started: Instant,
    _cores: Cores,
}

impl Rig {
    /// The guests see the host's files, and so these programs.
    #[track_caller]
    pub fn new(programs: &[&str]) -> Self {
        require(&["qemu-system-x86_64", "busybox", "cpio", "ibv_devinfo", "ibv_asyncwatch"]);
        let _cores = all_cores();
        let host = Sandbox::new(programs);
        let socket = host.dir().join("ivshmem.sock");
        let server = host.serve_ivshmem(&socket, &format!("--vectors {VECTORS}"));
        Self { _server: server, socket, host, started: Instant::now(), _cores }
    }

    /// Boots guests side by side. Each has a name, and further options for `uhca link add`.
    pub fn boot<const N: usize>(&self, guests: [(&'static str, &str); N]) -> [Guest; N] {
        let uhca = self.host.product("uhca");
        let bin = uhca.parent().unwrap();
        let booting = guests.map(|guest| (guest, Qemu::start(&self.socket, bin)));
        booting.map(|((name, options), qemu)| Guest::set_up(name, qemu, options))
    }

    /// Kills a guest and boots its successor, and checks that the peer sees the link go and return.
    #[track_caller]
    pub fn kill_and_reboot(
        &self,
        (mut guest, mut on_guest): (Guest, Events),
        successor: (&'static str, &str),
        on_peer: &mut Events,
    ) -> (Guest, Events) {
        on_guest.expect_none_yet();
        on_peer.expect_prompt_error(|| guest.qemu.kill());
        drop(guest);
        let [guest] = self.boot([successor]);
        on_peer.expect(&[PORT_ACTIVE]);
        guest.wait_for_state("PORT_ACTIVE");
        let on_guest = Events::watch(&guest);
        (guest, on_guest)
    }

    /// Notes in the test's output how far it has come.
    pub fn step(&self, name: &str) {
        println!("{:5.1} s: {name}", self.started.elapsed().as_secs_f32());
    }
}
