//! The ids of rdma_cm.

use std::time::Instant;

use nix::errno::Errno;
use uhca_tests::{Cmd, DEADLINE, Host, Process, Setting, Signal, all_cores};

/// tests/programs/cm_driven.c.
struct Peer(Process);

impl Peer {
    fn server(setting: &Setting) -> Self {
        Self(
            setting
                .server(&[&setting.sandbox.program("cm_driven"), setting.server_address])
                .spawn(),
        )
    }

    fn listener(setting: &Setting) -> Self {
        let mut server = Self::server(setting);
        server.perform("listen");
        server
    }

    fn client(setting: &Setting) -> Self {
        Self(
            setting
                .client(&[&setting.sandbox.program("cm_driven"), setting.server_address])
                .spawn(),
        )
    }

    #[track_caller]
    fn perform(&mut self, lines: &str) {
        lines.split(' ').for_each(|line| assert_eq!(self.0.ask(line), "0", "{line}"));
    }

    #[track_caller]
    fn expect(&mut self, event: &str) {
        assert_eq!(self.0.ask("event"), event);
    }

    #[track_caller]
    fn connect(&mut self, server: &mut Self) {
        self.perform("dial connect");
        server.expect("CONNECT_REQUEST 0");
        server.perform("accept");
        [self, server].into_iter().for_each(|side| side.expect("ESTABLISHED 0"));
    }

    fn kill(mut self) {
        self.0.signal(Signal::SIGKILL);
        self.0.finish();
    }
}

/// The daemons of all hosts.
pub struct Daemons<'a>(&'a Setting, Vec<Process>);

impl<'a> Daemons<'a> {
    pub fn start(setting: &'a Setting) -> Self {
        Self(setting, setting.hosts().map(Host::start_daemon).collect())
    }

    /// Ends them, and starts others after `meanwhile`.
    pub fn restart(&mut self, signal: Signal, meanwhile: impl FnOnce()) {
        for mut daemon in self.1.drain(..) {
            daemon.signal(signal);
            daemon.finish();
        }
        meanwhile();
        *self = Self::start(self.0);
    }
}

/// A stock client that has printed `text`. One that comes before its server is started again.
#[track_caller]
pub fn stock_client(command: Cmd, text: &str) -> Process {
    let (end, mut client) = (Instant::now() + DEADLINE, command.clone().spawn());
    loop {
        let line = client.next_line();
        if line.contains(text) {
            return client;
        }
        if line.contains("REJECTED, error 8") || line.contains("Unexpected CM event bl blka 8") {
            assert!(Instant::now() < end, "nothing listens");
            client = command.clone().spawn();
        }
    }
}

fn local_and_remote(programs: &[&str]) -> impl Iterator<Item = Setting> {
    [Setting::shared_memory, Setting::veth_1500].into_iter().map(|new| new(programs))
}

#[test]
fn listeners_and_connections_go_on_and_either_side_can_end_them() {
    for setting in local_and_remote(&[]) {
        let mut daemons = Daemons::start(&setting);
        let (mut server, mut client) = (Peer::listener(&setting), Peer::client(&setting));
        for (signal, first) in [(Signal::SIGKILL, 0), (Signal::SIGTERM, 1)] {
            client.connect(&mut server);
            daemons.restart(signal, || ());
            daemons.restart(signal, || ());
            let mut sides = [&mut server, &mut client];
            sides.rotate_left(first);
            sides[0].perform("quiet disconnect");
            sides[1].expect("DISCONNECTED 0");
            sides[1].perform("disconnect");
            sides[0].expect("DISCONNECTED 0");
            sides.into_iter().for_each(|side| side.perform("quiet destroy"));
        }
        client.connect(&mut server);
        daemons.restart(Signal::SIGKILL, || ());
        client.kill();
        server.expect("DISCONNECTED 0");
    }
}

#[test]
fn what_ends_while_there_is_no_daemon_is_told_by_the_next() {
    for setting in local_and_remote(&[]) {
        let mut daemons = Daemons::start(&setting);
        let (mut server, mut client) = (Peer::listener(&setting), Peer::client(&setting));
        for ending in ["disconnect", "destroy"] {
            client.connect(&mut server);
            daemons.restart(Signal::SIGKILL, || client.perform(ending));
            server.expect("DISCONNECTED 0");
            server.perform("destroy");
            if ending == "disconnect" {
                client.expect("DISCONNECTED 0");
            }
        }
        client.connect(&mut server);
        daemons.restart(Signal::SIGKILL, || client.kill());
        server.expect("DISCONNECTED 0");
        server.perform("quiet");
    }
}

#[test]
fn a_handshake_outlasts_a_restart_at_each_step_and_a_stopped_listener_keeps_its_port() {
    let setting = Setting::shared_memory(&[]);
    let mut daemons = Daemons::start(&setting);
    let (mut server, mut client) = (Peer::listener(&setting), Peer::client(&setting));
    client.perform("dial");
    server.0.signal(Signal::SIGSTOP);
    daemons.restart(Signal::SIGKILL, || ());
    assert_eq!(Peer::server(&setting).0.ask("listen"), (Errno::EADDRNOTAVAIL as i32).to_string());
    client.perform("connect");
    daemons.restart(Signal::SIGKILL, || ());
    server.0.signal(Signal::SIGCONT);
    server.expect("CONNECT_REQUEST 0");
    daemons.restart(Signal::SIGTERM, || ());
    server.perform("accept");
    daemons.restart(Signal::SIGKILL, || ());
    for side in [&mut client, &mut server] {
        side.expect("ESTABLISHED 0");
        side.perform("quiet");
    }
    daemons.restart(Signal::SIGKILL, || server.perform("unlisten"));
    server.perform("listen quiet");
}

#[test]
fn nothing_waits_for_ever_for_a_daemon_that_stays_away() {
    let setting = Setting::shared_memory(&[]);
    let mut daemons = Daemons::start(&setting);
    let mut server = Peer::listener(&setting);
    let [mut connected, mut calling, mut late] = [(); 3].map(|()| Peer::client(&setting));
    connected.connect(&mut server);
    calling.perform("dial connect");
    late.perform("dial");
    daemons.restart(Signal::SIGKILL, || {
        assert_eq!(late.0.ask("connect"), (Errno::EIO as i32).to_string());
        for peer in [&mut calling, &mut connected, &mut late] {
            peer.expect("DEVICE_REMOVAL 0");
            peer.perform("quiet destroy");
        }
        server.expect("DEVICE_REMOVAL 0");
    });
}

#[test]
fn a_daemon_that_is_stopped_takes_the_device_of_every_id() {
    let setting = Setting::shared_memory(&[]);
    let (mut server, mut client) = (Peer::listener(&setting), Peer::client(&setting));
    client.connect(&mut server);
    setting.sandbox.uhca(["stop"]).succeed();
    client.expect("DEVICE_REMOVAL 0");
    (0..2).for_each(|_| server.expect("DEVICE_REMOVAL 0"));
    [client, server].iter_mut().for_each(|peer| peer.perform("quiet destroy"));
}

#[test]
fn a_stock_server_hears_of_its_clients_end_after_daemons_have_come_back_unaided() {
    for setting in local_and_remote(&["rping", "stdbuf"]) {
        let _cores = all_cores();
        let rping = |role| ["stdbuf", "-oL", "rping", role, "-V", "-a", setting.server_address];
        let mut server = setting.server(&rping("-s")).arg("-d").spawn();
        server.wait_for("rdma_listen");
        let mut client = stock_client(setting.client(&rping("-c")).arg("-v"), "rdma-ping-0:");
        setting.hosts().for_each(|host| host.signal_daemon_alone(Signal::SIGKILL));
        client.signal(Signal::SIGKILL);
        server.finish().assert_contains("RDMA_CM_EVENT_DISCONNECTED");
    }
}

#[test]
fn ids_that_the_next_daemon_has_not_got_lose_their_device() {
    let setting = Setting::shared_memory(&[]);
    let mut daemons = Daemons::start(&setting);
    let mut server = Peer::listener(&setting);
    let journal = setting.sandbox.runtime_dir().join("cm.journal");
    daemons.restart(Signal::SIGKILL, || std::fs::remove_file(journal).unwrap());
    server.expect("DEVICE_REMOVAL 0");
    server.perform("quiet unlisten listen");
    Peer::client(&setting).connect(&mut server);
}

#[test]
fn rping_goes_on_through_restarts_and_its_server_sees_the_client_die() {
    for setting in local_and_remote(&["rping", "stdbuf"]) {
        let (_cores, mut daemons) = (all_cores(), Daemons::start(&setting));
        let rping = |role| ["stdbuf", "-oL", "rping", role, "-V", "-a", setting.server_address];
        let mut server = setting.server(&rping("-s")).arg("-d").spawn();
        server.wait_for("rdma_listen");
        let mut client = stock_client(setting.client(&rping("-c")).arg("-v"), "rdma-ping-0:");
        let mut pings = 0;
        let mut go_on = |client: &mut Process| {
            pings += 300;
            client.wait_for(&format!("rdma-ping-{pings}:"));
        };
        for signal in [Signal::SIGKILL, Signal::SIGTERM] {
            go_on(&mut client);
            daemons.restart(signal, || go_on(&mut client));
        }
        go_on(&mut client);
        client.signal(Signal::SIGKILL);
        assert!(!client.finish().stderr.contains("mismatch"));
        server.finish().assert_contains("RDMA_CM_EVENT_DISCONNECTED");
    }
}
