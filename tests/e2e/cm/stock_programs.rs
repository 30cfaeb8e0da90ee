//! The example programs of librdmacm, and perftest with -R. Each side has a `uhca run` of its own.

use uhca_tests::{DataPath, Output, Process, Setting, cm_pair, require};

const COUNT: u64 = 100;

/// Keeps the device of the server's host, so that a client that is early is refused at once.
fn hold_device(setting: &Setting) -> Process {
    let mut holder = setting.server(&["cat"]).spawn();
    holder.send_line("ready");
    holder.wait_for("ready");
    holder
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// `common` is the program and the options of both sides.
fn run(setting: &Setting, common: &str, server: &str, client: &str) -> [Output; 2] {
    let [server, client] = [server, client].map(|own| format!("{common} {own}"));
    let (server, client) = (words(&server), words(&client));
    require(&[server[0], client[0]]);
    let _holder = hold_device(setting);
    cm_pair(setting.server(&server), setting.client(&client)).into()
}

/// The server's address in the family of the GIDs.
fn address(setting: &Setting) -> &'static str {
    if setting.data_path == DataPath::Ipv6 { "2001:db8::1" } else { setting.server_address }
}

/// Each round is a send, a read and a write, and -V makes the client compare what comes back.
fn rping_at(setting: &Setting, options: &str, listen: &str, connect: &str) {
    let common = format!("rping -v -V -C {COUNT} -S 3000 {options}");
    let (server, client) = (format!("-s -a {listen}"), format!("-c -a {connect}"));
    for side in run(setting, &common, &server, &client) {
        assert_eq!(side.stdout.matches("ping data: rdma-ping-").count() as u64, COUNT, "{side}");
        setting.assert_carried(COUNT);
    }
}

fn rping(setting: &Setting, options: &str) {
    rping_at(setting, options, address(setting), address(setting));
}

fn rping_wildcard(setting: &Setting) {
    let wildcard = if setting.data_path == DataPath::Ipv6 { "::" } else { "0.0.0.0" };
    rping_at(setting, "", wildcard, address(setting));
}

/// ucmatose and udaddy, with messages both ways. They make one connection: of several, the first
/// could be refused and the next accepted, and neither side survives that.
fn transfers(setting: &Setting, command: &str) {
    let common = format!("{command} -C 10 -S 1000");
    let address = address(setting);
    let (server, client) = (format!("-b {address}"), format!("-s {address}"));
    for side in run(setting, &common, &server, &client) {
        side.assert_contains("data transfers complete").assert_contains("return status 0");
        assert_eq!(side.stderr, "", "{side}");
        setting.assert_carried(1);
    }
}

/// These use synchronous ids and rdma_getaddrinfo.
fn rdma_server(setting: &Setting) {
    let address = address(setting);
    let [server, client] = ["server", "client"].map(|role| format!("rdma_{role} -s {address}"));
    let [server, client] = run(setting, "", &server, &client);
    assert_eq!(server.stdout, "rdma_server: start\nrdma_server: end 0\n", "{server}");
    assert_eq!(client.stdout, "rdma_client: start\nrdma_client: end 0\n", "{client}");
    setting.assert_carried(1);
}

/// mckey sleeps for three seconds and spins only briefly, so it does not wait for the cores.
fn mckey(setting: &Setting) {
    require(&["mckey", "stdbuf"]);
    let argv = words("stdbuf -oL mckey -m 239.1.2.3 -C 10 -S 1000 -b");
    let sender = if setting.client_host.is_some() { "192.0.2.2" } else { setting.server_address };
    let mut receiver = setting.server(&argv).arg(setting.server_address).spawn();
    receiver.wait_for("joined dgid: ::ffff:239.1.2.3");
    let sender = setting.client(&argv).args([sender, "-s"]).succeed();
    for side in [sender, receiver.succeed()] {
        side.assert_contains("data transfers complete").assert_contains("return status 0");
        assert_eq!(side.stderr, "", "{side}");
    }
    setting.assert_carried(1);
}

/// `size` is the message size that the client must report.
fn perftest(setting: &Setting, command: &str, size: u64) {
    let common = format!("{command} -R -F -n {COUNT} -d {}", setting.device);
    let [_, client] = run(setting, &common, "", setting.server_address);
    client.assert_contains("rdma_cm QPs\t : ON");
    let result = [size, COUNT].map(|number| number.to_string());
    let is_result = |line: &str| line.split_whitespace().take(2).eq(&result);
    assert!(client.stdout.lines().any(is_result), "{client}");
    setting.assert_carried(1);
}

cases! {
    on [shared_memory, wire, veth_1500, veth_ipv6] {
        rping => rping(""),
    }
    on [shared_memory, veth_1500, veth_ipv6] {
        rping_wildcard,
        ucmatose => transfers("ucmatose"),
        udaddy => transfers("udaddy"),
        rdma_server,
    }
    on [shared_memory, veth_1500] {
        rping_own_qp => rping("-q"),
        mckey,
        send_lat => perftest("ib_send_lat", 2),
        write_bw => perftest("ib_write_bw", 65536),
        read_bw => perftest("ib_read_bw", 65536),
    }
    on [shared_memory] {
        rping_ipv6 => rping_at("", "::1", "::1"),
        ucmatose_migrating => transfers("ucmatose -m"),
    }
    on [veth_link_local] {
        rping_link_local => rping_at("", "fe80::1%v0", "fe80::1%v0"),
    }
}
