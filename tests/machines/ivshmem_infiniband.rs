//! InfiniBand mode: stock opensm on one guest manages both, and programs run by LID.

use uhca_tests::{Output, wait_until};

use crate::events::{DEVICE_FATAL, Events, PORT_ACTIVE, PORT_ERR};
use crate::guest::{DEVICE, Guest};
use crate::rig::Rig;
use crate::shell::Job;

const A: (&str, &str) = ("a", "mode infiniband");
const B: (&str, &str) = ("b", "mode infiniband");
const PROGRAMS: [&str; 6] = ["opensm", "ibstat", "ibv_rc_pingpong", "ib_write_bw", "ip", "ping"];
/// The IPoIB addresses, over which the stock programs tell each other their LIDs and QP numbers.
const ADDRESSES: [&str; 2] = ["10.8.0.1", "10.8.0.2"];
const TCP_PORT: u16 = 18515;

/// What ibstat says of an active port.
struct Port {
    node_guid: u64,
    guid: u64,
    lid: u16,
}

#[test(alone)]
fn opensm_manages_two_guests_and_programs_run_by_lid() {
    let rig = Rig::new(&PROGRAMS);
    let [mut a, mut b] = rig.boot([A, B]);

    rig.step("before a manager");
    for guest in [&a, &b] {
        guest.wait_for_state("PORT_INIT");
        let ibstat = guest.run("ibstat");
        let fields = ["State", "Physical state", "Base lid", "Link layer"];
        let wanted = ["Initializing", "LinkUp", "0", "InfiniBand"];
        assert_eq!(fields.map(|name| ibstat.field(name)), wanted, "{ibstat}");
    }

    rig.step("opensm");
    let mut opensm = start_opensm(&a);
    opensm.wait_for("Entering MASTER state");
    opensm.wait_for("SUBNET UP");
    let (near, far) = (active_port(&a), active_port(&b));
    assert!(near.lid != far.lid && near.guid != far.guid);
    assert_eq!(states_in_log(&a, &far), ["INIT", "ARMED", "ACTIVE"]);
    let (mut on_a, mut on_b) = (Events::watch(&a), Events::watch(&b));

    rig.step("diagnostics");
    diagnostics(&b, &far, &near);
    ibping(&a, &b, &near);

    rig.step("ping over IPoIB");
    let _interfaces = [start_ipoib(&a, ADDRESSES[0]), start_ipoib(&b, ADDRESSES[1])];
    ping(&b);

    rig.step("ping-pongs");
    for program in ["ibv_rc_pingpong -s 10000", "ibv_ud_pingpong"] {
        let line = format!("{program} -c -n 20");
        check_pingpong(&pairs(&a, &b, &[&line])[0], &near, 20);
    }

    rig.step("perftest");
    for (program, size) in
        [("ib_write_bw -s 65536", 65536), ("ib_read_bw -s 65536", 65536), ("ib_atomic_lat", 8)]
    {
        let output = &pairs(&a, &b, &[&format!("{program} -F -n 50")])[0];
        output.assert_contains(&format!("remote address: LID {:#04x}", near.lid));
        let start = [size.to_string(), "50".into()];
        let is_result = |line: &str| line.split_whitespace().take(2).eq(&start);
        assert!(output.stdout.lines().any(is_result), "{output}");
    }

    rig.step("several processes sleep on the interrupt");
    let before = interrupts(&b);
    for output in pairs(&a, &b, &["ibv_rc_pingpong -e -c -n 200"; 3]) {
        check_pingpong(&output, &near, 200);
    }
    let taken = interrupts(&b) - before;
    assert!(taken >= 100, "only {taken} interrupts");

    rig.step("pause");
    on_a.expect_prompt_error(|| b.qemu.pause());
    assert_eq!(a.run("ibstat").field("State"), "Down");
    b.qemu.resume();
    on_a.expect(&[PORT_ACTIVE]);
    on_b.expect(&[PORT_ERR, PORT_ACTIVE]);
    ping(&b);
    check_pingpong(&pairs(&a, &b, &["ibv_rc_pingpong -e -c -n 20"])[0], &near, 20);
    b.assert_sound();

    rig.step("kill");
    let (mut b, mut on_b) = rig.kill_and_reboot((b, on_b), B, &mut on_a);
    let _interface = start_ipoib(&b, ADDRESSES[1]);
    ping(&b);
    check_pingpong(&pairs(&a, &b, &["ibv_rc_pingpong -e -c -n 20"])[0], &near, 20);

    rig.step("unplug under opensm and IPoIB");
    a.unplug();
    on_a.expect(&[DEVICE_FATAL]);
    on_b.expect(&[PORT_ERR]);
    on_b.expect_no_more(&b);
    a.assert_sound();
    b.assert_sound();
    rig.step("done");
}

/// With no switch to send it a trap, opensm learns of a link only by sweeping. Its log has each
/// PortInfo that it receives. The job gives the log's other lines.
fn start_opensm(guest: &Guest) -> Job {
    guest.shell.succeed("echo osm_port_info_rcv.c 0x0b >/run/modules.conf");
    let config = "log_file /run/opensm.log\\nforce_log_flush TRUE\\nsweep_interval 2\\n\
                  per_module_logging_file /run/modules.conf\\n";
    guest.shell.succeed(&format!("printf '{config}' >/run/opensm.conf"));
    guest.spawn("opensm --config /run/opensm.conf");
    guest.shell.spawn("tail -F -s 0.2 -n +1 /run/opensm.log 2>&- | grep --line-buffered -v '^\\s'")
}

/// The states through which opensm has seen a port go, in that port's own answers.
fn states_in_log(manager: &Guest, port: &Port) -> Vec<String> {
    let log = manager.shell.succeed("grep -E '^\\s+port_(guid|state)' /run/opensm.log");
    let values: Vec<_> = log.stdout.lines().filter_map(|line| line.rsplit('.').next()).collect();
    let guid = format!("{:#018x}", port.guid);
    let dumps = values.chunks_exact(2).filter(|dump| dump[0] == guid);
    let mut states: Vec<_> = dumps.map(|dump| dump[1].to_owned()).collect();
    states.dedup();
    states
}

#[track_caller]
fn active_port(guest: &Guest) -> Port {
    let ibstat = guest.run("ibstat");
    assert_eq!(ibstat.field("State"), "Active", "{ibstat}");
    let guid = |name| u64::from_str_radix(&ibstat.field(name)[2..], 16).unwrap();
    let lid = ibstat.field("Base lid").parse().unwrap();
    assert_ne!(lid, 0);
    Port { node_guid: guid("Node GUID"), guid: guid("Port GUID"), lid }
}

/// These run on the guest without the manager, so their answers have crossed the device.
fn diagnostics(guest: &Guest, own: &Port, manager: &Port) {
    assert_eq!(guest.run("ibstat").field("SM lid"), manager.lid.to_string());
    let sminfo = guest.run("sminfo");
    sminfo.assert_contains(&format!("sm lid {} sm guid {:#x},", manager.lid, manager.guid));
    sminfo.assert_contains("state 3 SMINFO_MASTER");

    let topology = guest.run("ibnetdiscover");
    let is_node = |line: &&str| line.starts_with("Ca\t") || line.starts_with("Switch\t");
    assert_eq!(topology.stdout.lines().filter(is_node).count(), 2, "{topology}");
    for (from, to) in [(own, manager), (manager, own)] {
        let start = format!("[1]({:x})", from.guid);
        let cable = topology.stdout.lines().find(|line| line.starts_with(&start));
        let cable = cable.unwrap_or_else(|| panic!("no {start} in {topology}"));
        assert!(cable.contains(&format!("\"H-{:016x}\"[1]", to.node_guid)), "{cable}");
        assert!(cable.contains(&format!("# lid {} lmc 0", from.lid)), "{cable}");
        assert!(cable.contains(&format!("\" lid {} ", to.lid)), "{cable}");
    }
}

fn ibping(server: &Guest, client: &Guest, port: &Port) {
    let ping = |count: u8, timeout_ms: u32| {
        client.spawn(&format!("ibping --flood -t {timeout_ms} -c {count} {}", port.lid)).finish()
    };
    let serving = server.spawn("ibping --Server");
    wait_until("ibping's server", || ping(1, 500).stdout.contains(" 1 received"));
    ping(20, 10_000).assert_contains("20 packets transmitted, 20 received");
    server.shell.terminate(serving);
}

fn start_ipoib(guest: &Guest, address: &str) -> Job {
    let mut interface = guest.shell.spawn(&format!("exec uhca ipoib --node {DEVICE} --json ib0"));
    interface.wait_for(r#""event":"up""#);
    guest.shell.succeed(&format!("ip address add {address}/24 dev ib0"));
    interface
}

/// Pings the first guest, at last with fragments whose bytes ping compares.
#[track_caller]
fn ping(guest: &Guest) {
    let ping = |options| guest.shell.spawn(&format!("ping -n {options} {}", ADDRESSES[0])).finish();
    wait_until("an answer to ping", || ping("-c 1 -W 1").status.success());
    let output = ping("-c 5 -i 0.1 -W 30 -s 8000 -p 0123456789abcd");
    output.assert_contains("5 packets transmitted, 5 received");
    assert!(!output.stdout.contains("wrong data"), "{output}");
}

/// Runs these lines all at once, each as a server on the first guest and as its client. Returns
/// the clients' output.
#[track_caller]
fn pairs(server: &Guest, client: &Guest, lines: &[&str]) -> Vec<Output> {
    let ports = (TCP_PORT..).take(lines.len());
    let lines = lines.iter().zip(ports.clone()).map(|(line, port)| format!("{line} -p {port}"));
    let servers: Vec<_> = lines.clone().map(|line| server.spawn(&line)).collect();
    ports.for_each(|port| server.wait_listening(port));
    let clients: Vec<_> =
        lines.map(|line| client.spawn(&format!("{line} {}", ADDRESSES[0]))).collect();
    let outputs = clients.into_iter().map(Job::succeed).collect();
    for server in servers {
        let output = server.succeed();
        // With -c it is the server of a ping-pong that looks at the bytes.
        assert!(!output.stdout.contains("invalid data"), "{output}");
    }
    outputs
}

#[track_caller]
fn check_pingpong(client: &Output, server: &Port, iterations: u32) {
    client.assert_contains(&format!("remote address: LID {:#06x}", server.lid));
    client.assert_contains(&format!("\n{iterations} iters in"));
}

/// How many interrupts the guest's kernel has passed on through VFIO.
fn interrupts(guest: &Guest) -> u64 {
    let vectors = guest.shell.succeed("grep vfio-msix /proc/interrupts");
    let count = |line: &str| line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap();
    vectors.stdout.lines().map(count).sum()
}
