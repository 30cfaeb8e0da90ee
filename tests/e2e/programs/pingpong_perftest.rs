//! The ping-pong programs of rdma-core, and perftest. Each side has a `uhca run` of its own.

use uhca_tests::{DataPath, Setting, require};

const ITERATIONS: u64 = 100;

/// `command` is the program and its options. Both sides must report every message.
fn pingpong(setting: &Setting, command: &str, size: u64, iterations: u64) {
    let Setting { device, gid_index, mtu, .. } = setting;
    let mut line = format!("{command} -d {device} -g {gid_index} -c -s {size} -n {iterations}");
    // Left alone, they use 1024 whatever the link allows.
    if setting.client_host.is_some() && !command.starts_with("ibv_ud_") {
        line += &format!(" -m {mtu}");
    }
    let argv: Vec<_> = line.split(' ').collect();
    require(&argv[..1]);
    let (server, client) = setting.pair(&argv).succeed();
    for side in [server, client] {
        side.assert_contains(&format!("\n{} bytes in ", 2 * size * iterations));
        side.assert_contains(&format!("\n{iterations} iters in "));
        if argv.contains(&"-t") {
            side.assert_contains("Average receive completion clock cycles");
        }
        // A failed check of -c leaves the exit status at 0.
        assert!(!side.stdout.contains("invalid data") && side.stderr.is_empty(), "{side}");
    }
    setting.assert_carried(iterations * if setting.offloads { 1 } else { size.div_ceil(*mtu) });
}

/// The largest datagram is one packet.
fn ud_pingpong(setting: &Setting, command: &str) {
    pingpong(setting, command, setting.mtu, ITERATIONS);
}

/// `command` is the program and its options. `size` is the message size that it must report.
fn perftest(setting: &Setting, command: &str, size: u64) {
    let Setting { device, gid_index, .. } = setting;
    // -F: a CPU whose frequency varies is no error.
    let line = format!("{command} -d {device} -x {gid_index} -F -n {ITERATIONS}");
    let argv: Vec<_> = line.split(' ').collect();
    require(&argv[..1]);
    let (server, client) = setting.pair(&argv).succeed();
    client.assert_contains(&format!(": {}[B]\n Link type", setting.mtu));
    let result = [size, ITERATIONS].map(|number| number.to_string());
    // The servers of these two take no part, and measure nothing.
    let is_passive = matches!(argv[0], "ib_read_lat" | "ib_atomic_lat");
    for side in [Some(client), (!is_passive).then_some(server)].into_iter().flatten() {
        let is_result = |line: &str| line.split_whitespace().take(2).eq(&result);
        assert!(side.stdout.lines().any(is_result), "{side}");
    }
    // The kernel counts packets that it has joined as one.
    setting.assert_carried(if argv[0].ends_with("_lat") { ITERATIONS } else { 1 });
}

/// Nothing holds a UC sender back, so on the wire all that it sends must fit in a socket's buffer.
fn uc_bandwidth(setting: &Setting, program: &str) {
    let size = if setting.data_path == DataPath::SharedMemory { 65536 } else { 1024 };
    perftest(setting, &format!("{program} -c UC -s {size}"), size);
}

cases! {
    // Each transport, and each direction of bulk data.
    on [
        shared_memory, wire, veth_1500, veth_9000, veth_ipv6, veth_link_local, veth_without_offloads,
    ] {
        rc_pingpong_mebibyte => pingpong("ibv_rc_pingpong", 1 << 20, 20),
        uc_pingpong => pingpong("ibv_uc_pingpong", 4096, ITERATIONS),
        ud_pingpong => ud_pingpong("ibv_ud_pingpong"),
        read_bw => perftest("ib_read_bw", 65536),
    }
    // The other programs.
    on [shared_memory, wire, veth_1500, veth_9000] {
        rc_pingpong_events => pingpong("ibv_rc_pingpong -e", 4096, 1000),
        srq_pingpong => pingpong("ibv_srq_pingpong", 4096, ITERATIONS),
        send_lat => perftest("ib_send_lat", 2),
        send_bw => perftest("ib_send_bw", 65536),
        write_lat => perftest("ib_write_lat", 2),
        write_bw => perftest("ib_write_bw", 65536),
        read_lat => perftest("ib_read_lat", 2),
        atomic_lat => perftest("ib_atomic_lat", 8),
        atomic_bw => perftest("ib_atomic_bw", 8),
    }
    // Their other options.
    on [shared_memory, wire] {
        rc_pingpong => pingpong("ibv_rc_pingpong", 4096, 1000),
        rc_pingpong_mebibyte_events => pingpong("ibv_rc_pingpong -e", 1 << 20, 20),
        rc_pingpong_wr_interface => pingpong("ibv_rc_pingpong -N", 4096, ITERATIONS),
        rc_pingpong_on_demand => pingpong("ibv_rc_pingpong -o", 4096, ITERATIONS),
        rc_pingpong_implicit => pingpong("ibv_rc_pingpong -o -O", 4096, ITERATIONS),
        rc_pingpong_prefetch => pingpong("ibv_rc_pingpong -o -P", 4096, ITERATIONS),
        rc_pingpong_timestamps => pingpong("ibv_rc_pingpong -t", 4096, ITERATIONS),
        uc_pingpong_events => pingpong("ibv_uc_pingpong -e", 4096, ITERATIONS),
        ud_pingpong_events => ud_pingpong("ibv_ud_pingpong -e"),
        srq_pingpong_events => pingpong("ibv_srq_pingpong -e", 4096, ITERATIONS),

        send_lat_events => perftest("ib_send_lat -e", 2),
        send_lat_uc => perftest("ib_send_lat -c UC", 2),
        send_lat_ud => perftest("ib_send_lat -c UD", 2),
        send_lat_srq => perftest("ib_send_lat --use-srq", 2),
        send_bw_events => perftest("ib_send_bw -e", 65536),
        send_bw_uc => uc_bandwidth("ib_send_bw"),
        send_bw_ud => perftest("ib_send_bw -c UD -s 1024", 1024),
        send_bw_srq => perftest("ib_send_bw --use-srq", 65536),
        // perftest has no events for writes.
        write_lat_uc => perftest("ib_write_lat -c UC", 2),
        write_bw_uc => uc_bandwidth("ib_write_bw"),
        read_lat_events => perftest("ib_read_lat -e", 2),
        read_bw_events => perftest("ib_read_bw -e", 65536),
        atomic_lat_events => perftest("ib_atomic_lat -e", 8),
        atomic_bw_events => perftest("ib_atomic_bw -e", 8),
        atomic_bw_swap => perftest("ib_atomic_bw -A CMP_AND_SWAP", 8),
    }
}
