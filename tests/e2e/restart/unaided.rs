//! A daemon that dies comes back with no command from anybody, or its clients are told.

use std::io::Write;
use std::os::fd::AsRawFd;

use nix::sys::signal::kill;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType};
use uhca_ipc::location;
use uhca_tests::{Connection, Host, Sandbox, Signal, Watch, wait_until};

fn with_watch() -> (Sandbox, impl Fn(&Host) -> Watch) {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch"]);
    sandbox.veth("v0", "v1");
    (sandbox, |host: &Host| Watch::start(host, "v0", "uhca0"))
}

/// Asks nothing of `uhca`, which could start a daemon itself.
fn flap(host: &Host, watch: &mut Watch) {
    for (state, event) in [("down", Watch::ERR), ("up", Watch::ACTIVE)] {
        host.ip(&format!("link set v1 {state}"));
        watch.expect(event);
    }
}

#[test]
fn an_on_demand_daemon_comes_back_after_any_signal_and_reports_what_it_has_missed() {
    let (sandbox, watch) = with_watch();
    let mut watch = watch(&sandbox);
    for signal in [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGKILL] {
        let standby = sandbox.standby_pid().unwrap();
        kill(standby, Signal::SIGSTOP).unwrap();
        sandbox.signal_daemon_alone(signal);
        ["down", "up"].iter().for_each(|state| drop(sandbox.ip(&format!("link set v1 {state}"))));
        kill(standby, Signal::SIGCONT).unwrap();
        [Watch::ERR, Watch::ACTIVE].iter().for_each(|event| watch.expect(event));
        flap(&sandbox, &mut watch);
    }
    sandbox.uhca(["stop"]).succeed();
    watch.expect_removal();
    wait_until("all daemons to end", || sandbox.daemons().is_empty());
}

#[test]
fn a_daemon_that_was_started_by_hand_comes_back_with_its_configuration_and_gives_way() {
    let (sandbox, watch) = with_watch();
    sandbox.write("uhca.toml", "version = 1\n[[device]]\nname = 'uhca0'\nnetdevs = ['v0']\n");
    let command = sandbox.command(["uhca-eventd", "--config", "uhca.toml"]);
    let mut first = sandbox.start_daemon_by(command.clone());
    let mut watch = watch(&sandbox);
    command.clone().output().assert_contains("a daemon already runs");

    let standby = sandbox.standby_pid().unwrap();
    kill(standby, Signal::SIGKILL).unwrap();
    wait_until("another standby", || sandbox.standby_pid().is_some_and(|pid| pid != standby));
    flap(&sandbox, &mut watch);
    first.signal(Signal::SIGKILL);
    first.wait_for("takes its place");
    flap(&sandbox, &mut watch);
    kill(sandbox.daemon_pid().unwrap(), Signal::SIGHUP).unwrap();
    first.wait_for("reloaded");

    // As a supervisor would.
    let mut second = sandbox.start_daemon_by(command);
    flap(&sandbox, &mut watch);
    second.signal(Signal::SIGTERM);
    second.succeed();
    watch.expect_removal();
    assert_eq!(sandbox.daemon_pid(), None);
}

#[test]
fn a_daemon_that_nobody_misses_stays_dead() {
    let sandbox = Sandbox::new(&[]);
    let mut daemon = sandbox.command(["uhca-eventd"]).spawn();
    daemon.wait_for("listening");
    daemon.signal(Signal::SIGKILL);
    // This ends only when the standby has closed the daemon's output too.
    assert!(!daemon.finish().stderr.contains("takes its place"));
}

#[test]
fn a_daemon_that_keeps_dying_is_given_up_and_its_consumers_are_told() {
    let (sandbox, watch) = with_watch();
    let mut daemon = sandbox.start_daemon_by(sandbox.command(["uhca-eventd"]));
    let watch = watch(&sandbox);
    for _ in 0..10 {
        sandbox.signal_daemon_alone(Signal::SIGKILL);
        daemon.wait_for("takes its place");
        daemon.wait_for("listening");
    }
    sandbox.signal_daemon_alone(Signal::SIGKILL);
    daemon.wait_for("is not restarted again");
    watch.expect_removal();
}

#[test]
fn a_daemon_of_another_protocol_version_ends_the_devices() {
    let (sandbox, watch) = with_watch();
    let command = sandbox.run_with(["--netdev", "v0"], ["ibv_asyncwatch"]).env("UHCA_LOG", "warn");
    let (watch, mut logging) = (watch(&sandbox), command.spawn());
    logging.wait_for("async event FD");
    sandbox.signal_daemon(Signal::SIGKILL);
    let (dir, flags) = (sandbox.runtime_dir(), SockFlag::SOCK_CLOEXEC);
    std::fs::remove_file(dir.join(location::SOCKET)).unwrap();
    let listener = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None).unwrap();
    location::with_socket_address(&dir, |it| socket::bind(listener.as_raw_fd(), it)).unwrap();
    socket::listen(&listener, Backlog::MAXCONN).unwrap();
    let open = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    std::fs::set_permissions(dir.join(location::SOCKET), open).unwrap();
    let listener = std::os::unix::net::UnixListener::from(listener);
    let _clients = [(); 2].map(|()| {
        let (mut client, _) = listener.accept().unwrap();
        client.write_all(b"uhca\x63\0\0\0").unwrap();
        client
    });
    logging.wait_for("protocol version 99");
    watch.expect_removal();
}

#[test]
fn a_request_to_a_new_peer_waits_for_the_next_daemon() {
    let sandbox = Sandbox::new(&[]);
    let mut connection = Connection::on_loopback(&sandbox);
    sandbox.signal_daemon_alone(Signal::SIGKILL);
    connection.exchange(3, 1000);
    connection.close();
}
