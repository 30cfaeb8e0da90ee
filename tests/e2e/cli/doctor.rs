//! `uhca doctor` on the installation, the daemon, the host and a program. Each fault is provoked.

use std::fs;
use std::os::unix::fs::symlink;

use uhca_ipc::location;
use uhca_pages::version::{STAMP, VERSION};
use uhca_tests::{Cmd, Sandbox, require_root};

const RELEASE: &str = env!("CARGO_PKG_VERSION");

fn doctor(sandbox: &Sandbox) -> Cmd {
    sandbox.uhca(["doctor", "--json"])
}

/// Checks the status of "AREA NAME", and that its finding or remedy has each of `texts`.
#[track_caller]
fn assert_check(doctor: Cmd, which: &str, status: &str, texts: &[&str]) {
    let output = doctor.output();
    let checks = output.json().as_array().unwrap().clone();
    let has_failed = checks.iter().any(|check| check["status"] == "failure");
    assert_eq!(output.status.code(), Some(has_failed.into()), "{output}");
    let (area, name) = which.split_once(' ').unwrap();
    let check = checks.iter().find(|check| check["area"] == area && check["name"] == name);
    let check = check.unwrap_or_else(|| panic!("no check {which} in {output}"));
    assert_eq!(check["status"], status, "{check}");
    assert_eq!(check["remedy"].is_null(), status == "ok", "{check}");
    for text in texts {
        assert!(check.to_string().contains(text), "no {text:?} in {check}");
    }
}

#[test]
fn a_sound_installation_passes_and_is_left_as_it_was() {
    let sandbox = Sandbox::new(&[]);
    let output = sandbox.uhca(["doctor"]).succeed();
    output.assert_contains("ok      install libibverbs: rdma-core ");
    output.assert_contains("its layout is known").assert_contains("daemon version: none runs");
    assert_eq!(fs::read_dir(sandbox.dir()).unwrap().count(), 0);
    uhca_tests::wait_until("the trial's daemon to end", || sandbox.daemons().is_empty());
}

#[test]
fn a_missing_part_or_one_of_another_release_is_named() {
    let sandbox = Sandbox::new(&[]);
    let daemon = sandbox.product("uhca-eventd");
    fs::remove_file(&daemon).unwrap();
    assert_check(doctor(&sandbox), "install files", "failure", &["cannot find uhca-eventd"]);
    let script = sandbox.write("script", "#!/bin/sh\necho uhca-eventd 0.0.1\n");
    sandbox.command(["install"]).arg(script).arg("older").succeed();
    symlink(sandbox.dir().join("older"), daemon).unwrap();
    assert_check(doctor(&sandbox), "install files", "failure", &["0.0.1", RELEASE]);
}

#[test]
fn a_libibverbs_that_is_broken_or_of_an_unknown_layout_fails() {
    let sandbox = Sandbox::new(&[]);
    let future = doctor(&sandbox).env("LD_PRELOAD", sandbox.program("libibverbs_future"));
    let future = future.env("CHANGED_OP", "1");
    assert_check(future, "install libibverbs", "failure", &["its reg_mr", "use rdma-core 39 to"]);
    sandbox.write("libibverbs.so.1", "");
    let broken = doctor(&sandbox).env("LD_LIBRARY_PATH", sandbox.dir());
    assert_check(broken, "install libibverbs", "failure", &["cannot load", "libibverbs1"]);
}

#[test]
fn the_plugin_is_followed_from_its_registration_to_its_file() {
    let sandbox = Sandbox::isolated(&["mount"]);
    sandbox.command(["mkdir", "drivers"]).succeed();
    let doctor = || doctor(&sandbox).with_mounts("mount --bind drivers /etc/libibverbs.d");
    let plugin = |status, text| assert_check(doctor(), "install plugin", status, &[text]);
    plugin("warning", "not registered");
    let driver = sandbox.dir().join("libuhca");
    assert_check(doctor().env("RDMAV_DRIVERS", &driver), "install plugin", "failure", &["RDMAV"]);
    sandbox.write("drivers/uhca.driver", format!("# ours\n driver\t{}\n", driver.display()));
    plugin("failure", "is missing");
    for abi in [34, 57, 59, 64, 65] {
        symlink("copy", sandbox.dir().join(format!("libuhca-rdmav{abi}.so"))).unwrap();
    }
    sandbox.write("copy", "another build");
    plugin("warning", "differs from");
    sandbox.write("copy", fs::read(sandbox.product("libuhca.so")).unwrap());
    plugin("ok", "uhca.driver");
}

#[test]
fn the_daemon_is_asked_for_its_version() {
    let sandbox = Sandbox::new(&[]);
    let daemon = sandbox.start_daemon();
    assert_check(doctor(&sandbox), "daemon version", "ok", &[&format!("release {RELEASE}")]);
    assert_eq!(sandbox.uhca(["link", "show"]).succeed().stdout.matches("uhca0").count(), 0);
    sandbox.uhca(["stop"]).succeed();
    daemon.succeed();

    let mock = sandbox.command([sandbox.program("mock_daemon")]).current_dir(sandbox.runtime_dir());
    let mut mock = mock.args([location::SOCKET, &(STAMP + (1 << 32)).to_string()]).spawn();
    mock.wait_for("ready");
    let theirs = format!("version {}", VERSION + 1);
    assert_check(doctor(&sandbox), "daemon version", "failure", &[&theirs, "systemctl restart"]);
}

#[test]
fn a_taken_port_is_found_with_and_without_a_daemon() {
    let sandbox = Sandbox::isolated(&[]);
    let port = |status, text| assert_check(doctor(&sandbox), "daemon udp_port", status, &[text]);
    port("ok", "4791 is available");
    let holder = sandbox.command([&sandbox.program("udp_socket"), "127.0.0.1", "4791"]);
    let mut holder = holder.spawn();
    holder.wait_for("bound");
    port("warning", "UHCA_UDP_PORT");
    let add = || sandbox.uhca(["link", "add", "uhca0", "netdev", "lo"]);
    add().succeed();
    port("warning", "4791 is taken");
    sandbox.uhca(["stop"]).succeed();
    add().env("UHCA_UDP_PORT", "4792").succeed();
    port("ok", "4792 is available");
}

#[test]
fn small_socket_buffers_and_denied_memory_access_are_warnings() {
    let sandbox = Sandbox::new(&[]);
    let small = doctor(&sandbox).env("LD_PRELOAD", sandbox.program("small_buffers"));
    assert_check(small, "host socket_buffers", "warning", &["gets 32 to receive", "rmem_max"]);
    let denied = sandbox.command([&sandbox.program("deny_process_vm"), "uhca", "doctor", "--json"]);
    assert_check(denied, "host memory_access", "warning", &["process_vm_readv fails", "seccomp"]);
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let status = if matches!(scope.trim(), "" | "0") { "ok" } else { "warning" };
    assert_check(doctor(&sandbox), "host memory_access", status, &[]);
}

#[test]
fn a_small_dev_shm_is_a_warning_and_uhca_needs_none() {
    let sandbox = Sandbox::isolated(&["mount", "ibv_rc_pingpong"]);
    let shm = |options: &str| format!("mount -t tmpfs -o {options} none /dev/shm");
    for (options, status, text) in [
        ("size=1g", "ok", "1024 of 1024 MiB"),
        ("size=64m", "warning", "--shm-size"),
        ("ro", "warning", "read-only"),
    ] {
        let doctor = doctor(&sandbox).with_mounts(&shm(options));
        assert_check(doctor, "host dev_shm", status, &[text, "memfds"]);
    }
    let side =
        sandbox.run(["ibv_rc_pingpong", "-g", "0", "-e", "-n", "10"]).with_mounts(&shm("ro"));
    uhca_tests::Pair::start(side.clone(), side, "127.0.0.1").succeed();
}

#[test]
fn a_static_program_is_found_also_behind_a_script() {
    let sandbox = Sandbox::new(&["ibv_devices"]);
    let program = |name: &str, which, status, text| {
        assert_check(doctor(&sandbox).arg(name), which, status, &[text]);
    };
    program("ibv_devices", "program linking", "ok", "dynamically linked");
    sandbox.write("empty.c", "int main(void) { return 0; }\n");
    sandbox.write("text", "#! ./static -x\n");
    let make = "cc -static -o static empty.c && install text script && install empty.c junk";
    sandbox.command(["sh", "-c", make]).succeed();
    program("./static", "program linking", "failure", "statically linked");
    program("./script", "program linking", "failure", "statically linked");
    program("./junk", "program linking", "warning", "not a valid ELF file");
    program("./text", "program file", "failure", "cannot execute");
    program("/", "program file", "failure", "not a regular file");
    program("no-such-program", "program file", "failure", "not in PATH");
}

#[test]
fn the_verdict_on_a_privileged_program_agrees_with_the_loader() {
    let sandbox = Sandbox::isolated(&["ibv_devices", "setcap", "mount"]);
    require_root("make a program that another user owns");
    sandbox.command(["mkdir", "own"]).succeed();
    for (options, marking, status, text) in [
        ("suid", "chmod 755", "ok", "gains none"),
        ("suid", "chmod u+s", "failure", "is setuid"),
        ("suid", "chmod g+s", "failure", "is setgid"),
        ("suid", "setcap cap_ipc_lock=ep", "failure", "has file capabilities"),
        ("suid", "chown --reference=. own/list; chmod u+s", "warning", "not for all"),
        ("nosuid", "chmod u+s", "ok", "gains none"),
    ] {
        // The marked copy exists only in the command's own mount namespace.
        let setup = format!(
            "mount -t tmpfs -o {options} none own
             install -o 1 -g 1 /usr/bin/ibv_devices own/list
             {marking} own/list"
        );
        let doctor = doctor(&sandbox).arg("own/list").with_mounts(&setup);
        assert_check(doctor, "program privileges", status, &[text]);
        let list = sandbox.run(["own/list"]).with_mounts(&setup).output();
        assert_eq!(list.stdout.contains("uhca0"), status != "failure", "{marking}: {list}");
    }
}
