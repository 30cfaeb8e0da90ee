//! RC sends between two processes, each under a `uhca run` of its own.

use uhca_tests::{Connection, Output, Pair, Sandbox, Signal, skip, wait_until};

const PINGPONG: [&str; 6] = ["ibv_rc_pingpong", "-d", "uhca0", "-g", "0", "-c"];

/// The total in the summary that `strace -c -U calls,name` printed.
fn system_calls(output: &Output) -> u64 {
    let total =
        output.stderr.lines().find_map(|line| line.strip_suffix("total")?.trim().parse().ok());
    total.unwrap_or_else(|| panic!("no total in {output}"))
}

#[test(alone)]
fn polling_makes_no_system_call_per_message() {
    const FEW: u64 = 100;
    const MORE: u64 = 5000;
    let sandbox = Sandbox::new(&["ibv_rc_pingpong", "strace"]);
    if std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() < 2) {
        skip("both sides can poll at once only on two CPUs");
    }
    // Without -f, strace follows only the thread that posts and polls.
    let trace = |iterations: u64| {
        let strace = sandbox.run(["strace", "-c", "-U", "calls,name"]);
        let side = strace.args(PINGPONG).args(["-s", "64", "-n", &iterations.to_string()]);
        <[Output; 2]>::from(Pair::start(side.clone(), side, "127.0.0.1").succeed())
    };
    // A side whose peer has lost its CPU yields to it or wakes it, so other work on the machine
    // adds calls. It never takes any away: one run with next to none proves the point.
    let mut seen = String::new();
    for _ in 0..5 {
        let runs: Vec<_> = trace(FEW).into_iter().zip(trace(FEW + MORE)).collect();
        if runs.iter().all(|(short, long)| system_calls(long) < system_calls(short) + MORE / 20) {
            return;
        }
        seen = runs.iter().map(|(short, long)| format!("{short}\n{long}\n")).collect();
    }
    panic!("system calls grow with the messages, or two CPUs were never free:\n{seen}");
}

#[test]
fn every_byte_arrives_at_sizes_around_the_mtu() {
    let sandbox = Sandbox::new(&[]);
    let mut connection = Connection::on_loopback(&sandbox);
    for size in [0, 1, 3, 1023, 1024, 1025, 2048, 4097, 65_537, 1 << 20, (4 << 20) - 1] {
        connection.exchange(3, size);
    }
    connection.close();
}

#[test]
fn a_send_waits_for_a_late_receive() {
    let sandbox = Sandbox::new(&[]);
    let mut connection = Connection::on_loopback(&sandbox);
    let [from, to] = &mut connection.ends;
    assert_eq!(sandbox.counter("rnr_naks_received"), 0);
    from.send_line("send 1 3000");
    // A second NAK shows that the sender has waited and tried again.
    wait_until("two RNR NAKs", || sandbox.counter("rnr_naks_received") >= 2);
    to.send_line("recv 1 3000");
    assert_eq!([to.next_line(), from.next_line()], ["status success"; 2]);
    connection.close();
}

#[test]
fn traffic_goes_on_while_the_daemon_is_stopped() {
    let sandbox = Sandbox::new(&[]);
    let mut connection = Connection::on_loopback(&sandbox);
    connection.exchange(1, 64);
    sandbox.signal_daemon(Signal::SIGSTOP);
    connection.exchange(200, 64);
    connection.exchange(2, 1 << 20);
    sandbox.signal_daemon(Signal::SIGCONT);
    connection.close();
}

#[test]
fn a_send_on_a_held_port_exceeds_its_retries_and_a_new_qp_works_afterwards() {
    let sandbox = Sandbox::new(&[]);
    let mut connection = Connection::on_loopback(&sandbox);
    connection.exchange(1, 64);
    sandbox.uhca(["link", "set", "uhca0/1", "down"]).succeed();
    connection.expect_sends_to_fail();
    sandbox.uhca(["link", "set", "uhca0/1", "up"]).succeed();
    Connection::on_loopback(&sandbox).exchange(1, 64);
    connection.close();
}

#[test]
fn a_send_between_devices_exceeds_its_retries_when_one_loses_its_link() {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch"]);
    let program = sandbox.program("transfer");
    let [a, b] = [0, 1].map(|n| {
        let netdev = format!("v{n}");
        sandbox.veth(&netdev, &format!("peer{n}"));
        sandbox.add_address(&netdev, &format!("192.0.2.{}/24", n + 1));
        sandbox.uhca(["link", "add", &format!("uhca{n}"), "netdev", &netdev]).succeed();
        sandbox.run_with(["--netdev", &netdev], [&program])
    });
    let mut connection = Connection::open(a, b);
    connection.exchange(1, 5000);

    let mut watch = sandbox.run(["ibv_asyncwatch", "-d", "uhca0"]).spawn();
    watch.wait_for("async event FD");
    sandbox.ip("link set peer0 down");
    watch.wait_for("IBV_EVENT_PORT_ERR");
    connection.expect_sends_to_fail();
    connection.close();
}

#[test]
fn moving_data_is_no_cancellation_point() {
    let sandbox = Sandbox::isolated(&[]);
    let (program, file) = (sandbox.program("cancel"), sandbox.dir().join("all.pcap"));
    for options in [&[][..], &["--capture", file.to_str().unwrap()], &["--wire"]] {
        sandbox.uhca(["run"]).args(options).args(["--", &program]).succeed();
    }
}
