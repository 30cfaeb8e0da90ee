//! What packets carry, as completions and captures show it, and what befalls them.

use uhca_tests::{Fabric, Pair};

use super::traffic::{DEFAULT_PARTITION, connect};
use super::values::number;

#[test]
fn datagrams_keep_their_addresses_and_tshark_decodes_them() {
    let fabric = Fabric::new("two-spine", &["tshark"]);
    let _manager = fabric.manage("lmc 2");
    let program = fabric.sandbox.program("lid_addresses");
    let options = ["--node", "node0002", "--capture", "ib.pcap"];
    let lid: u16 =
        fabric.sandbox.run_with(options, [program]).succeed().field("lid").parse().unwrap();

    let fields = [
        "erf.flags.cap",
        "infiniband.lrh.slid",
        "infiniband.lrh.dlid",
        "infiniband.lrh.sl",
        "infiniband.grh.nxthdr",
        "ip.dst",
        "icmp.type",
        "_ws.malformed",
    ];
    let tshark = fabric.sandbox.command(["tshark", "-n", "-r", "ib.pcap", "-Tfields"]);
    let output = tshark.args(fields.map(|field| format!("-e{field}"))).succeed();
    let mut expected = Vec::new();
    for (direction, grh) in [(0, ""), (0, "27"), (1, ""), (1, "27")] {
        for (from, to) in [(lid + 1, lid + 3), (lid + 3, lid + 1)].repeat(2) {
            expected.push(format!("{direction}\t{from}\t{to}\t5\t{grh}\t192.0.2.2\t8\t"));
        }
    }
    let mut found: Vec<_> = output.stdout.lines().collect();
    found.sort_unstable();
    expected.sort();
    assert_eq!(found, expected);
}

#[test]
fn reads_under_a_grant_are_counted_on_their_way_back() {
    const BYTES: u64 = 1000 * 4096;
    let fabric = Fabric::new("two-spine", &["ib_read_lat", "perfquery"]);
    let _manager = fabric.manage("");
    let [server, client] =
        ["node0004", "node0002"].map(|node| fabric.on(node, "ib_read_lat -F -n 1000 -s 4096"));
    Pair::start(server, client, "127.0.0.1").succeed();
    let [leaf] = fabric.lids(["leaf01"]);
    let output = fabric.query(&format!("perfquery --extended {leaf} 2"));
    let [down, up] = ["PortXmitData", "PortRcvData"].map(|name| 4 * number(&output, name));
    assert!((BYTES..BYTES * 11 / 10).contains(&down) && up < BYTES / 10, "{output}");
}

#[test]
fn a_transfer_outlasts_packet_faults() {
    let fabric = Fabric::new("two-spine", &[]);
    let _manager = fabric.manage("");
    let mut connection =
        connect(&fabric, ["node0002", "node0004"].map(|node| (node, DEFAULT_PARTITION)), 16);
    let uhca = |line: &str| fabric.sandbox.uhca(line.split(' ')).succeed();
    uhca("inject packets uhca_ib1/1 --loss 5% --duplicate 5% --reorder 5%");
    connection.exchange(4, 100_000);
    let counters = uhca("statistic show link uhca_ib1").stdout;
    let count = counters.split_whitespace().skip_while(|word| *word != "injected_losses").nth(1);
    assert!(count.is_some_and(|count| count != "0"), "{counters}");
    connection.close();
}
