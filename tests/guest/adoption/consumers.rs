//! The ways in which a program loads the plugin, talks to the kernel and reads its events.

use std::process::{Child, Command, Stdio};

use uhca_tests::{Cmd, wait_until};

use super::rig::{ACTIVE, ERR, Events, Rig, WATCH};

const CASES: [&str; 3] = ["order", "destroy", "race"];

#[track_caller]
fn check_object_events(rig: &Rig, start: impl Fn(&[&str]) -> Cmd) {
    let program = rig.program("soft_roce_events");
    for case in CASES {
        let mut process = start(&[&program, case]).spawn();
        process.wait_for("done");
        rig.change_gid();
        process.send_line("");
        process.succeed();
    }
}

/// A hold shows that the context is served: the kernel knows nothing of it.
#[track_caller]
fn check_port_events(rig: &Rig, events: &mut Events) {
    rig.ip("link set near0 down\nlink set near0 up");
    events.expect(&[ERR, ACTIVE]);
    rig.tell("inject flap rxe0/1 --down 1ms --up 0");
    events.expect(&[ERR, ACTIVE]);
    rig.expect_no_more(events);
}

#[test]
fn events_of_objects_are_as_without_the_plugin() {
    let (rig, _daemon) = Rig::adopted();
    check_object_events(&rig, |argv| rig.command(argv));
    check_object_events(&rig, |argv| rig.run(argv));
}

#[test]
fn async_fd_works_blocking_nonblocking_and_under_epoll() {
    let (rig, _daemon) = Rig::adopted();
    let program = rig.program("async_fd");
    let mut readers =
        ["blocking", "nonblocking", "epoll"].map(|mode| rig.run([&program, mode, "rxe0"]).spawn());
    let mut round = |change: &dyn Fn(), report: &str| {
        readers.iter_mut().for_each(|reader| assert_eq!(reader.next_line(), "waiting"));
        change();
        for reader in &mut readers {
            (0..3).for_each(|_context| assert_eq!(reader.next_line(), report));
        }
    };
    round(&|| rig.ip("link set near0 down"), "port error on port 1, which is down");
    round(&|| rig.ip("link set near0 up"), "port active on port 1, which is up");
    round(&|| rig.change_gid(), "GID table change on port 1, which is up");
    round(&|| drop(rig.tell("inject event rxe0 device-fatal")), "local catastrophic error");
    for reader in readers {
        reader.succeed();
    }
}

#[test]
fn commands_by_write_are_served_too() {
    let (rig, _daemon) = Rig::adopted();
    let shim = rig.program("no_verbs_ioctl");
    let start = |argv: &[&str]| rig.run(argv).env("LD_PRELOAD", &shim);
    let mut events = Events(start(&WATCH).spawn());
    assert_eq!(events.0.next_line(), "refused the verbs ioctl");
    events.0.wait_for("async event FD");
    check_port_events(&rig, &mut events);
    check_object_events(&rig, start);
    rig.ping_pong(start);
    rig.tell("link set rxe0/1 down");
    assert_eq!(start(&["ibv_devinfo", "-d", "rxe0"]).succeed().field("state"), "PORT_DOWN (1)");
}

/// Root's daemon, in /run/uhca.
struct SystemDaemon(Child);

impl Drop for SystemDaemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn an_installed_plugin_needs_no_environment() {
    let rig = Rig::on_veth();
    let start = |argv: &[&str]| rig.installed(argv);
    let config = rig.write("uhca.toml", "version = 1\nadopt = [\"rxe0\"]\n");
    let as_root = |program| {
        let mut command = Command::new(rig.product(program));
        command.env_clear();
        command
    };
    let mut daemon = as_root("uhca-eventd");
    daemon.args(["--system", "--config"]).arg(config).stderr(Stdio::null());
    let _daemon = SystemDaemon(daemon.spawn().expect("uhca-eventd"));
    wait_until("the adoption", || {
        let show = rig.uhca(["link", "show"]).env_remove("UHCA_RUNTIME_DIR");
        show.succeed().stdout.contains(" adopted")
    });

    let mut events = Events::start(start(&WATCH));
    rig.ip("link set near0 down\nlink set near0 up");
    events.expect(&[ERR, ACTIVE]);
    for (hold, event, state) in [("down", ERR, "PORT_DOWN (1)"), ("up", ACTIVE, "PORT_ACTIVE (4)")]
    {
        crate::rig::succeed(as_root("uhca").args(["link", "set", "rxe0/1", hold]));
        events.expect(&[event]);
        assert_eq!(start(&["/usr/bin/ibv_devinfo", "-d", "rxe0"]).succeed().field("state"), state);
    }
    rig.change_gid();
    assert_eq!(events.until_gid_change(), [""; 0]);
    check_object_events(&rig, start);
    rig.ping_pong(start);
}
