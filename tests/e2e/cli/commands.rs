//! The `uhca` command, and the life of the daemon behind it.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;

use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType};
use serde_json::{Value, json};
use uhca_ipc::channel::Channel;
use uhca_ipc::location::{self, RUNTIME_DIR_VAR};
use uhca_pages::version::{STAMP, VERSION};
use uhca_tests::{Cmd, Host, Sandbox, Signal, wait_until};

fn uhca(host: &Host, line: &str) -> Cmd {
    host.uhca(line.split(' '))
}

/// uhca's own devices: the host may have some of the kernel's.
fn show(host: &Host) -> Value {
    let all = uhca(host, "link show --json").succeed().json();
    all.as_array().unwrap().iter().filter(|device| device["kind"] == "uhca").cloned().collect()
}

#[track_caller]
fn assert_fails(command: Cmd, code: i32, cause: &str) {
    let output = command.output();
    output.assert_contains(cause);
    assert_eq!((output.status.code(), output.stderr.lines().count()), (Some(code), 1), "{output}");
    assert_eq!(output.stderr.matches(cause).count(), 1, "{output}");
    assert!(output.stdout.is_empty() && output.stderr.starts_with("uhca"), "{output}");
}

#[test]
fn run_passes_on_arguments_status_and_signals() {
    let sandbox = Sandbox::new(&[]);
    let echoed = sandbox.uhca(["run", "echo", "--netdev", "a  b", "--help"]).succeed();
    assert_eq!(echoed.stdout, "--netdev a  b --help\n");
    assert_eq!(sandbox.run(["sh", "-c", "exit 42"]).output().status.code(), Some(42));
    let mut cat = sandbox.run(["sh", "-c", "echo ready; exec cat"]).spawn();
    cat.wait_for("ready");
    cat.signal(Signal::SIGTERM);
    assert_eq!(cat.finish().status.signal(), Some(Signal::SIGTERM as i32));
}

#[test]
fn a_daemon_started_on_demand_lasts_as_long_as_the_command() {
    let sandbox = Sandbox::new(&[]);
    let mut command = sandbox.run(["sh", "-c", "echo ready; exec cat"]).spawn();
    command.wait_for("ready");
    let pid = sandbox.daemons()[0];
    // A daemon that became idle later has left, so this one would have too.
    let other = sandbox.dir().join("other");
    sandbox.run(["true"]).env(RUNTIME_DIR_VAR, &other).succeed();
    wait_until("the idle daemon to leave", || sandbox.daemons().len() < 2);
    assert_eq!(sandbox.daemons(), [pid]);
    assert_eq!(fs::read_dir(other).unwrap().count(), 0);
    command.succeed();
    wait_until("the daemon to leave", || sandbox.daemons().is_empty());
}

#[test]
fn the_daemon_keeps_nothing_of_its_caller() {
    let sandbox = Sandbox::new(&[]);
    // This ends only once nobody holds the output pipe, as descriptor 7 or otherwise.
    let script = "uhca link add kept netdev lo 7>&1";
    sandbox.command(["sh", "-c", script]).env("LD_PRELOAD", "libm.so.6").succeed();
    let pid = sandbox.daemon_pid().unwrap();
    assert_eq!(fs::read_link(format!("/proc/{pid}/cwd")).unwrap().to_str(), Some("/"));
    assert!(!fs::read_to_string(format!("/proc/{pid}/environ")).unwrap().contains("LD_PRELOAD"));
}

#[test]
fn twenty_at_once_share_one_daemon_even_while_another_is_leaving() {
    let sandbox = Sandbox::new(&[]);
    let start = || sandbox.run(["sh", "-c", "echo ready; exec cat"]).spawn();
    for leaving in [false, true] {
        if leaving {
            sandbox.signal_daemon(Signal::SIGSTOP);
        }
        let mut commands: Vec<_> = (0..20).map(|_| start()).collect();
        if leaving {
            // It wakes up to a signal that ends it, with connections still unanswered.
            let pid = sandbox.daemon_pid().unwrap();
            nix::sys::signal::kill(pid, Signal::SIGTERM).unwrap();
            nix::sys::signal::kill(pid, Signal::SIGCONT).unwrap();
        }
        commands.iter_mut().for_each(|command| drop(command.wait_for("ready")));
        wait_until("one daemon to be left", || sandbox.daemons().len() == 1);
        assert_eq!(show(&sandbox).as_array().unwrap().len(), 1);
        commands.into_iter().for_each(|command| drop(command.succeed()));
    }
}

#[test]
fn link_commands_make_change_and_list_devices() {
    let sandbox = Sandbox::isolated(&[]);
    assert_eq!(show(&sandbox), json!([]));
    assert!(sandbox.daemons().is_empty());
    sandbox.veth("v0", "v1");
    sandbox.add_address("v0", "2001:db8::1/64");
    sandbox.add_address("v0", "192.0.2.1/24");
    uhca(&sandbox, "link add two netdev v0 netdev lo").succeed();
    uhca(&sandbox, "link set two/2 down").succeed();
    let listed = uhca(&sandbox, "link show two/1 --json").succeed().json();
    let ifindex = &sandbox.ip("-json link show v0").json()[0]["ifindex"];
    let port = json!({
        "port": 1, "state": "ACTIVE", "physical_state": "LINK_UP", "held": false, "hold_down_ms": 0,
        "injected_speed_mbit": null,
        "packet_faults": null, "cannot_receive": null, "lid": null, "sm_lid": null,
        "netdev": "v0", "netdev_index": ifindex, "active_mtu": 1024,
        "gids": [{"index": 0, "gid": "::ffff:192.0.2.1"}, {"index": 1, "gid": "2001:db8::1"}],
    });
    let guid = &listed[0]["guid"];
    let device = json!({
        "name": "two", "guid": guid, "automatic": false, "contexts": 0, "dropped_events": 0,
        "kind": "uhca", "adopted": false, "driver": null, "gid_order": "uhca", "ports": [port],
    });
    assert_eq!(listed, json!([device]));

    sandbox.ip("link set v1 down");
    assert_eq!(
        uhca(&sandbox, "link show two").succeed().stdout,
        "link two/1 state DOWN physical_state POLLING netdev v0\n\
         link two/2 state DOWN physical_state DISABLED netdev lo held\n"
    );
    uhca(&sandbox, "link set two/2 up").succeed();
    assert_eq!(show(&sandbox)[0]["ports"][1]["state"], "ACTIVE");
    uhca(&sandbox, "link delete two").succeed();
    assert_eq!(show(&sandbox), json!([]));

    for _ in 0..2 {
        uhca(&sandbox, "stop").succeed();
        assert_eq!(sandbox.daemon_pid(), None);
    }
    uhca(&sandbox, "link add two netdev v0").succeed();
    assert_eq!(&show(&sandbox)[0]["guid"], guid);
}

#[test]
fn a_change_of_carrier_shows_at_once() {
    let sandbox = Sandbox::isolated(&[]);
    let mut tap = sandbox.tap("t0");
    uhca(&sandbox, "link add dev netdev t0").succeed();
    for (carrier, state) in [(false, "DOWN"), (true, "ACTIVE"), (false, "DOWN")] {
        tap.set_carrier(carrier);
        assert_eq!(show(&sandbox)[0]["ports"][0]["state"], state);
    }
}

#[test]
fn changes_lost_to_a_netlink_overrun_are_recovered() {
    let sandbox = Sandbox::isolated(&[]);
    sandbox.veth("v0", "v1");
    uhca(&sandbox, "link add dev netdev v0").succeed();
    let flood = "link set v0 mtu 1400\nlink set v0 mtu 1500\n".repeat(4000);
    sandbox.write("batch", flood + "address add 192.0.2.1/24 dev v0\n");
    sandbox.signal_daemon(Signal::SIGSTOP);
    sandbox.ip("-batch batch");
    let sockets = sandbox.admin(["cat", "/proc/net/netlink"]).succeed().stdout;
    let mut drops = sockets.lines().skip(1).map(|line| line.split_whitespace().nth(8).unwrap());
    assert!(drops.any(|count| count != "0"), "no overrun:\n{sockets}");
    sandbox.signal_daemon(Signal::SIGCONT);
    assert_eq!(show(&sandbox)[0]["ports"][0]["gids"][0]["gid"], "::ffff:192.0.2.1");
}

#[test]
fn netdev_options_choose_devices_in_their_order() {
    let sandbox = Sandbox::isolated(&[]);
    sandbox.veth("v0", "v1");
    uhca(&sandbox, "link add mine netdev v0").succeed();
    let chosen = uhca(&sandbox, "run --netdev v1 --netdev v0 --netdev v1 printenv UHCA_DEVICES");
    assert_eq!(chosen.succeed().stdout, "uhca0,mine\n");
}

#[test]
fn each_mistake_gets_one_line() {
    let sandbox = Sandbox::new(&[]);
    assert_fails(uhca(&sandbox, "link delete dev"), 1, "no device \"dev\"");
    assert_fails(uhca(&sandbox, "link show dev"), 1, "no device \"dev\"");
    assert_fails(uhca(&sandbox, "link release dev"), 1, "\"dev\" is not adopted");
    uhca(&sandbox, "link add dev netdev lo").succeed();
    sandbox.write("data", "");
    for (line, code, cause) in [
        ("run --netdev lo --netdev no\npe true", 1, "no netdev \"no\\npe\""),
        ("run no-such-command", 127, "command not found"),
        ("run ./data", 126, "Permission denied"),
        ("link add dev netdev lo", 1, "\"dev\" is taken"),
        ("link add ../x netdev lo", 1, "not a valid device name"),
        ("link add x netdev nope", 1, "no netdev \"nope\""),
        ("link add x netdev eth0 netdev eth0", 1, "named twice"),
        ("link add x lo", 1, "NAME netdev IF"),
        ("link delete x", 1, "no device \"x\""),
        ("link show dev/2", 1, "no port 2"),
        ("link set dev/0 down", 1, "no port 0"),
        ("link set dev down", 1, "NAME/PORT"),
        ("link adopt nope", 1, "\"nope\""),
        ("link adopt dev", 1, "dev is uhca's own device"),
        ("link adopt nope/1", 1, "leave out the port"),
        ("link release dev", 1, "not adopted"),
        ("monitor dev/x", 1, "not a port number"),
    ] {
        assert_fails(uhca(&sandbox, line), code, cause);
    }
    assert_fails(sandbox.command(["uhca-eventd"]), 1, "already runs");
    assert_eq!(show(&sandbox).as_array().unwrap().len(), 1);
}

#[test]
fn help_says_what_faults_do_to_an_adopted_device() {
    let sandbox = Sandbox::new(&[]);
    for command in ["link set", "inject", "inject event", "inject flap", "inject script"] {
        uhca(&sandbox, command).arg("--help").succeed().assert_contains("not traffic");
    }
}

#[test]
fn monitor_narrows_to_one_port_and_its_device() {
    let sandbox = Sandbox::isolated(&[]);
    sandbox.veth("v0", "v1");
    let mut monitor = uhca(&sandbox, "monitor two/2").spawn();
    monitor.wait_for("listening");
    uhca(&sandbox, "link add one netdev lo").succeed();
    uhca(&sandbox, "link add two netdev v0 netdev lo").succeed();
    for line in ["one device-fatal", "two/1 sm-change", "two/2 lid-change", "two device-fatal"] {
        assert_eq!(uhca(&sandbox, &format!("inject event {line}")).succeed().stderr, "");
    }
    assert!(monitor.next_line().ends_with(" two/2 LID_CHANGE cause injected"));
    assert!(monitor.next_line().ends_with(" two DEVICE_FATAL cause injected"));
}

#[test]
fn an_unfit_runtime_directory_is_named_and_left_alone() {
    let sandbox = Sandbox::new(&[]);
    let script = "mkdir -m 555 closed; mkdir -p used/sys; touch used/sys/precious file";
    sandbox.command(["sh", "-ec", script]).succeed();
    for dir in ["closed", "closed/below", "file", "used"] {
        let command = sandbox.run(["true"]).env(RUNTIME_DIR_VAR, dir);
        assert_fails(command, 1, &format!("runtime directory {:?}", sandbox.dir().join(dir)));
    }
    assert!(sandbox.dir().join("used/sys/precious").exists());
}

#[test]
fn a_daemon_of_another_version_is_named() {
    let sandbox = Sandbox::new(&[]);
    let (dir, flags) = (sandbox.dir(), SockFlag::SOCK_CLOEXEC);
    let mock = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None).unwrap();
    location::with_socket_address(dir, |address| socket::bind(mock.as_raw_fd(), address)).unwrap();
    fs::set_permissions(dir.join(location::SOCKET), fs::Permissions::from_mode(0o666)).unwrap();
    socket::listen(&mock, Backlog::MAXCONN).unwrap();
    let server = std::thread::spawn(move || {
        let (stream, _) = UnixListener::from(mock).accept().unwrap();
        let channel = Channel::from(std::os::fd::OwnedFd::from(stream));
        channel.receive::<u64>().unwrap();
        channel.send(&(STAMP + (1 << 32)), &[]).unwrap();
    });
    let command = sandbox.run(["true"]).env(RUNTIME_DIR_VAR, dir);
    assert_fails(command, 1, &format!("protocol version {}", VERSION + 1));
    server.join().unwrap();
}

#[test]
fn a_killed_daemon_is_replaced_and_an_unreachable_one_is_stopped() {
    let sandbox = Sandbox::new(&[]);
    uhca(&sandbox, "link add old netdev lo").succeed();
    sandbox.signal_daemon(Signal::SIGKILL);
    let daemon = sandbox.start_daemon();
    let tree = location::sysfs_root(&sandbox.runtime_dir());
    assert!(location::sysfs_device(&tree, "old").exists());
    fs::remove_file(sandbox.runtime_dir().join(location::SOCKET)).unwrap();
    uhca(&sandbox, "stop").succeed();
    daemon.succeed();
}

#[test]
fn env_survives_a_shell_and_awkward_paths() {
    let sandbox = Sandbox::isolated(&["ibv_devices"]);
    let prefix = sandbox.dir().join("my prefix:1");
    let install =
        r#"mkdir -p "$1/bin" "$1/lib/uhca"; cp "$2" "$3" "$1/bin"; cp "$4" "$1/lib/uhca""#;
    let product = ["uhca", "uhca-eventd", "libuhca.so"].map(|name| sandbox.product(name));
    sandbox.command(["sh", "-ec", install, "sh"]).arg(&prefix).args(product).succeed();

    let dir = sandbox.dir().join(format!("it's $HOME; `x` {}", "long".repeat(30)));
    let script = r#"eval "$("$1/bin/uhca" env)"
        alias=${LD_PRELOAD#libm.so.6:}
        echo "dir: $UHCA_DAEMON_DIR"
        ibv_devices
        test -L "$alias"; unset LD_PRELOAD; rm "$alias"; rmdir "${alias%/*}"; uhca stop"#;
    let command = sandbox.command(["sh", "-ec", script, "sh"]).arg(&prefix);
    let output = command.env(RUNTIME_DIR_VAR, &dir).env("LD_PRELOAD", "libm.so.6").succeed();
    assert_eq!(output.assert_contains("uhca0").field("dir"), dir.to_str().unwrap());

    let (library, dir) = (sandbox.product("libuhca.so"), sandbox.runtime_dir());
    let variables = uhca(&sandbox, "env --json --netdev lo").succeed().json();
    let hold = variables["UHCA_HOLD"].as_str().unwrap();
    assert_eq!(
        variables,
        json!({"UHCA_HOLD": hold, "LD_PRELOAD": library, "UHCA_DAEMON_DIR": dir, "UHCA_DEVICES": "uhca0",
            "ASAN_OPTIONS": "verify_asan_link_order=0", "TSAN_OPTIONS": "die_after_fork=0"})
    );
    let plain = format!(
        "ASAN_OPTIONS=verify_asan_link_order=0\nLD_PRELOAD={}\n\
         TSAN_OPTIONS=die_after_fork=0\nUHCA_DAEMON_DIR={}\nUHCA_HOLD={hold}\n",
        library.display(),
        dir.display()
    );
    assert_eq!(uhca(&sandbox, "env --plain").env("UHCA_HOLD", hold).succeed().stdout, plain);
}

#[test]
fn each_network_namespace_has_its_own_daemon() {
    let sandbox = Sandbox::isolated(&[]);
    let other = sandbox.add_host();
    let dirs = [&*sandbox, &*sandbox, &other].map(|host| {
        host.run(["printenv", "UHCA_DAEMON_DIR"]).env_remove(RUNTIME_DIR_VAR).succeed().stdout
    });
    assert!(dirs[0] == dirs[1] && dirs[0] != dirs[2], "{dirs:?}");
    for host in [&*sandbox, &other] {
        uhca(host, "stop").env_remove(RUNTIME_DIR_VAR).succeed();
    }
    assert!(dirs.iter().all(|dir| !fs::exists(dir.trim_end()).unwrap()));
}

#[test]
fn output_that_nobody_reads_is_no_error_but_lost_output_is() {
    let sandbox = Sandbox::new(&[]);
    let unread = "mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; uhca link show --json >&4";
    assert_eq!(sandbox.command(["sh", "-ec", unread]).succeed().stderr, "");
    assert_fails(sandbox.command(["sh", "-c", "uhca link show --json >/dev/full"]), 1, "No space");
}
