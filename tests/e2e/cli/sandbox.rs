//! `uhca run --sandbox`, as an ordinary user.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use uhca_tests::{
    Cmd, Output, Sandbox, Signal, all_cores, require, require_root, skip, wait_until,
};

/// `await` repeats a command until it succeeds, and `pair` runs a server and then its client.
const FUNCTIONS: &str = r#"
    await() { for try in $(seq 5000); do "$@" && return; sleep 0.01; done; return 1; }
    listens() { grep -qs ":$(printf %04X $1) [0:]* 0A " /proc/net/tcp /proc/net/tcp6; }
    pair() { $2 & await listens $1; $3; wait $!; }
"#;

/// The host on which the sandboxes are made.
#[track_caller]
fn outside(programs: &[&str]) -> Sandbox {
    require(&["unshare"]);
    let host = Sandbox::new(programs);
    let trial = host.command(["unshare", "-Urnmpf", "--mount-proc", "true"]).output();
    if !trial.status.success() {
        skip(&format!("no user namespace: {}", trial.stderr.trim()));
    }
    host
}

fn sandboxed(host: &Sandbox, options: &str, script: &str) -> Cmd {
    let options = ["--sandbox"].into_iter().chain(options.split_whitespace());
    host.run_with(options, ["sh", "-ec", &format!("{FUNCTIONS}{script}")])
}

/// Counts the processes, in any namespace, that have this text in their command line.
fn processes_with(text: &str) -> usize {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let lines = entries.filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
    lines.filter(|line| String::from_utf8_lossy(line).contains(text)).count()
}

#[track_caller]
fn assert_refused(output: &Output, remedy: &str) {
    assert!(!output.status.success() && output.stdout.is_empty(), "{output}");
    output.assert_contains(remedy);
}

#[test]
fn the_command_keeps_its_user_and_finds_active_ports_with_all_their_gids() {
    let host = outside(&["ibv_devinfo"]);
    let info = sandboxed(&host, "--devices 2 --ports 2", "ibv_devinfo -v; echo id: $(id -u)");
    let info = info.succeed();
    assert_eq!(info.field("id"), host.command(["id", "-u"]).succeed().stdout.trim());
    assert_eq!(info.field("active_mtu"), "4096 (5)");
    assert_eq!(info.stdout.matches("PORT_ACTIVE (4)").count(), 4, "{info}");
    for number in 1..=4 {
        info.assert_contains(&format!("GID[  0]:\t\t::ffff:192.0.2.{number},"));
        info.assert_contains(&format!("GID[  1]:\t\tfe80::ff:fe00:{number},"));
    }
    assert_eq!(info.stderr, "");
    assert!(!host.runtime_dir().exists(), "the caller's daemon was used");
}

#[test]
fn two_devices_reach_each_other_in_memory_and_on_the_wire() {
    let host = outside(&["ibv_rc_pingpong", "rping"]);
    let _cores = all_cores();
    let script = r#"
        ping="ibv_rc_pingpong -e -c -g 0 -n 5"
        pair 18515 "$ping -d uhca0" "$ping -d uhca1 192.0.2.1"
        rping -s -a 192.0.2.2 -C 1 &
        await rping -c -I 192.0.2.1 -a 192.0.2.2 -C 1 -v -V
        wait $!
        echo datagrams: $(awk '/^Udp: [0-9]/ { print $2 }' /proc/net/snmp)"#;
    for (option, is_on_wire) in [("", false), ("--wire", true)] {
        let output = sandboxed(&host, &format!("--devices 2 {option}"), script).succeed();
        output.assert_contains("5 iters").assert_contains("ping data: rdma-ping-0");
        assert_eq!(output.field("datagrams") != "0", is_on_wire, "{output}");
    }
}

#[test]
fn libfabric_accepts_the_addresses() {
    let host = outside(&["fi_pingpong"]);
    let _cores = all_cores();
    let script = r#"
        ping="fi_pingpong -p verbs -e msg -c -I 3 -S 4096"
        pair 47592 "$ping -d uhca1" "$ping -d uhca1 192.0.2.2"
        echo received: $(cat /sys/class/infiniband/uhca1/ports/1/hw_counters/rx_bytes)"#;
    let output = sandboxed(&host, "--devices 2", script).succeed();
    assert!(output.field("received").parse::<u64>().unwrap() >= 3 * 4096, "{output}");
}

#[test]
fn ip_takes_either_end_of_a_link_down() {
    let host = outside(&["ibv_asyncwatch", "ip"]);
    let script = "ibv_asyncwatch & while read words; do ip link set $words; done";
    let mut shell = sandboxed(&host, "--ports 2", script).spawn();
    shell.wait_for("async event FD");
    for (end, port) in [("sw0", 1), ("eth1", 2)] {
        shell.send_line(&format!("{end} down"));
        shell.wait_for(&format!("IBV_EVENT_PORT_ERR (10), port {port}"));
        shell.send_line(&format!("{end} up"));
        shell.wait_for(&format!("IBV_EVENT_PORT_ACTIVE (9), port {port}"));
    }
    shell.succeed();
}

#[test]
fn a_static_program_sees_the_devices_also_later_ones_and_after_a_restart() {
    let host = outside(&["busybox"]);
    let script = r#"
        bare() { env -i busybox "$@"; }
        uhca link add later netdev eth0
        daemon=$(grep -lx uhca-eventd /proc/[0-9]*/comm | cut -d/ -f3)
        kill -KILL $daemon
        await test ! -e /proc/$daemon
        await uhca link show later >&2
        cd /sys/class
        echo classes: $(bare ls -d infiniband infiniband_verbs net mem)
        echo netdevs: $(bare ls net)
        echo devices: $(bare ls infiniband/)
        echo state: $(bare cat infiniband/later/ports/1/state)
        echo second: $(bare cat infiniband_verbs/uverbs1/ibdev)
        echo function: $(bare realpath infiniband/later/device)
        echo numa: $(bare cat infiniband/later/device/numa_node)
        echo nodes: $(bare stat -Lc %F /dev/infiniband/uverbs1 /dev/infiniband/rdma_cm)
        echo listed: $(uhca link show | grep -c later)"#;
    let output = sandboxed(&host, "", script).succeed();
    for (name, value) in [
        ("classes", "infiniband infiniband_verbs mem net"),
        ("state", "4: ACTIVE"),
        ("numa", "-1"),
        ("nodes", "character special file character special file"),
        ("listed", "1"),
    ] {
        assert_eq!(output.field(name), value, "{output}");
    }
    let has = |name, word| output.field(name).split(' ').any(|it| it == word);
    assert!(has("netdevs", "eth0") && has("netdevs", "sw0"), "{output}");
    assert!(has("devices", "uhca0") && has("devices", "later"), "{output}");
    assert!(output.field("function").ends_with(":02:00.0"), "{output}");
    assert_eq!(output.field("second"), "later");
}

#[test]
fn node_exporter_needs_no_option_to_report_each_port() {
    let host = outside(&["busybox", "ibv_rc_pingpong", "ip", "prometheus-node-exporter"]);
    let script = r#"
        env -i prometheus-node-exporter --web.listen-address=127.0.0.1:9100 \
            --collector.disable-defaults --collector.infiniband &
        await listens 9100
        reports() {
            busybox wget -q -Y off -O- http://127.0.0.1:9100/metrics |
                grep "^node_infiniband_$1{device=\"uhca0\",port=\"$2\"} $3"
        }
        for port in 1 2; do
            reports state_id $port 4
            reports port_data_received_bytes_total $port 0
        done
        ping="ibv_rc_pingpong -e -g 0 -n 5"
        pair 18515 "$ping -i 1" "$ping -i 2 192.0.2.1"
        for port in 1 2; do await reports port_data_received_bytes_total $port '2[0-9]\{4\}$'; done
        ip link set eth1 down
        await reports state_id 2 1
        reports state_id 1 4"#;
    let output = sandboxed(&host, "--ports 2", script).succeed();
    assert_eq!(output.stdout.matches("node_infiniband_").count(), 8, "{output}");
}

#[test]
fn the_status_is_the_commands_and_nothing_outlives_it() {
    let host = outside(&["setsid"]);
    let bin = host.product("").into_os_string().into_string().unwrap();
    let stray = format!("setsid sh -c 'trap \"\" TERM; sleep 600; :' {bin} &");
    let status = |end| sandboxed(&host, "", &format!("{stray} {end}")).output().status;
    assert_eq!(status("exit 7").code(), Some(7));
    assert_eq!(status("kill -USR2 $$").signal(), Some(Signal::SIGUSR2 as i32));
    assert_eq!(processes_with(&bin), 0);
    assert_eq!(host.run_with(["--sandbox"], ["no-such-program"]).output().status.code(), Some(127));

    let mut killed = sandboxed(&host, "", &format!("{stray} echo ready; wait")).spawn();
    killed.wait_for("ready");
    assert_eq!(host.daemons().len(), 1);
    killed.signal(Signal::SIGKILL);
    wait_until("the end of the sandbox", || processes_with(&bin) == 0);
    assert_eq!(host.daemons(), []);
    assert_eq!(fs::read_dir(host.dir()).unwrap().count(), 0);
}

#[test]
fn a_signal_arrives_once_whether_sent_to_the_process_or_its_group() {
    let host = outside(&["python3", "setsid"]);
    // A second SIGUSR1 would be passed on before the SIGTERM, and so be printed before it.
    let script = "import signal as s
wanted = {s.SIGUSR1, s.SIGTERM}
s.pthread_sigmask(s.SIG_BLOCK, wanted)
print('ready', flush=True)
while True: print(s.sigwaitinfo(wanted).si_signo, flush=True)";
    let words = ["setsid", "uhca", "run", "--sandbox", "--", "python3", "-c", script];
    let mut job = host.command(words).spawn();
    job.wait_for("ready");
    for _ in 0..10 {
        nix::sys::signal::killpg(job.pid(), Signal::SIGUSR1).unwrap();
        assert_eq!(job.next_line(), "10");
        job.signal(Signal::SIGTERM);
        assert_eq!(job.next_line(), "15");
    }
    job.signal(Signal::SIGHUP);
    assert_eq!(job.finish().status.signal(), Some(Signal::SIGHUP as i32));
}

#[test]
fn a_shell_has_the_terminal_and_its_caller_gets_that_back() {
    let host = outside(&["awk", "bash", "script"]);
    let line = "uhca run --sandbox -- bash --norc; echo status $?; read line; echo got $line";
    // Tests that were started in a shell's background would pass on that SIGINT is ignored.
    let script = ["env", "--default-signal=INT", "script", "-qec", line, "/dev/null"];
    let mut terminal = host.command(script).spawn();
    // A shell could lose the interrupt between its output and its next command.
    let job = "awk 'BEGIN { print 6 * 7; fflush(); while (1); }'";
    terminal.send_line(&format!("script -qec 'test -t 0' /dev/null && {job}"));
    terminal.wait_for("42");
    terminal.send_line("\x03");
    terminal.send_line("exit 3");
    terminal.wait_for("status 3");
    terminal.send_line("back");
    terminal.wait_for("got back");
    terminal.succeed();
}

#[test]
fn sandboxes_side_by_side_and_within_each_other_share_no_port() {
    let host = outside(&["ibv_devinfo", "ip"]);
    let script = "ip link set eth0 down; echo ready; read line
        uhca run --sandbox --ports 3 -- ibv_devinfo | grep -c PORT_ACTIVE
        ibv_devinfo | grep state:";
    let mut first = sandboxed(&host, "--netdev eth0 --devices 2", script).spawn();
    first.wait_for("ready");
    assert_eq!(sandboxed(&host, "", "ibv_devinfo").succeed().field("state"), "PORT_ACTIVE (4)");
    assert_eq!(first.ask("go"), "3");
    assert_eq!(first.succeed().field("state"), "PORT_DOWN (1)");
}

#[test]
fn a_fabric_works_inside_and_its_host_does_not_reach_into_a_further_sandbox() {
    let host = outside(&["ibv_devinfo"]);
    let script = "uhca fabric generate --hcas 2 >tree.topo; uhca fabric load tree.topo
        for choice in --node --host; do
            uhca run $choice node0001 -- sh -ec 'ibv_devinfo; uhca run --sandbox -- ibv_devinfo'
        done";
    let output = sandboxed(&host, "", script).succeed();
    let layers = output.stdout.lines().filter_map(|line| line.trim().strip_prefix("link_layer:"));
    let layers: Vec<_> = layers.map(str::trim).collect();
    assert_eq!(layers, ["InfiniBand", "Ethernet"].repeat(2), "{output}");
}

#[test]
fn root_keeps_its_reach_and_leaves_no_mount_on_a_shared_tree() {
    require_root("have a sandbox with no user namespace");
    let host = Sandbox::isolated(&["mount"]);
    let script = "mount --make-rshared /; cat /proc/self/mountinfo >before
        uhca run --sandbox -- setpriv --reuid 1 cat /sys/class/net/eth0/mtu
        cmp before /proc/self/mountinfo";
    assert_eq!(host.admin(["unshare", "-m", "sh", "-ec", script]).succeed().stdout, "9000\n");
}

#[test]
fn a_host_that_forbids_it_is_named_with_the_remedy() {
    let host = outside(&["mount"]);
    let deny = host.program("deny_unshare");
    let run = "setpriv --bounding-set=-sys_admin uhca run --sandbox -- echo ran";
    for (script, remedy) in [
        (format!("echo 0 >/proc/sys/user/max_user_namespaces; {run}"), "user.max_user_namespaces="),
        (format!("mount -t tmpfs none /sys/devices; {run}"), "parts of /sys are masked"),
        (format!("mount --bind /dev/null /proc/version; {run}"), "parts of /proc are masked"),
        (format!("{deny} {run}"), "--security-opt seccomp=unconfined"),
    ] {
        let output = host.command(["unshare", "-Urm", "sh", "-ec", &script]).output();
        assert_refused(&output, remedy);
        assert_eq!(output.stderr.lines().count(), 1, "{output}");
    }
}

#[test]
fn options_that_make_no_sense_are_refused() {
    let host = outside(&[]);
    for (options, remedy) in [
        ("--devices 2", "--sandbox"),
        ("--ports 2", "--sandbox"),
        ("--sandbox --devices 0", "1..=64"),
        ("--sandbox --ports 17", "1..=16"),
        ("--sandbox --devices 64 --ports 16", "at most 64 ports"),
        ("--sandbox --node a", "a new sandbox has no fabric"),
        ("--sandbox --host a", "a new sandbox has no fabric"),
        ("--sandbox --netdev eth1", "no netdev \"eth1\""),
    ] {
        assert_refused(&host.run_with(options.split(' '), ["echo", "ran"]).output(), remedy);
    }
}
