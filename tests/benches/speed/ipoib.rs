//! TCP over `uhca ipoib`, beside a veth that has the same MTU and no offloads.

use uhca_tests::Sandbox;
use uhca_tests::ipoib::Rig;

use crate::comparison::{Comparisons, Peer, Unit, row_name};
use crate::probe::{KIB, Probe};
use crate::report::Report;

const SIZE: usize = 128 * KIB;
const SERVER: &str = "10.0.0.3";
const NO_OFFLOADS: &str = "ethtool -K v0 tso off gso off gro off sg off tx off rx off";

pub fn run(report: &mut Report) {
    let rig = Rig::new(&["iperf3", "ethtool"]);
    let [(server, far), (client, near)] = [3, 2].map(|number| rig.host(number));
    client.reach(SERVER);
    let mtu = &client.show("ib0")["mtu"];

    let sandbox = Sandbox::isolated(&[]);
    let hosts = [&*sandbox, &sandbox.add_host()];
    sandbox.veth_to("v0", hosts[1], "v0");
    for (host, address) in hosts.into_iter().zip([SERVER, "10.0.0.2"]) {
        host.ip(&format!("link set v0 mtu {mtu}"));
        host.admin(NO_OFFLOADS.split(' ')).succeed();
        host.add_address("v0", &format!("{address}/24"));
    }

    let ours = Probe::iperf3([&server, &client].map(|node| node.command("")), SERVER, SIZE);
    let veth = Probe::iperf3(hosts.map(|host| host.command([""; 0])), SERVER, SIZE);
    Comparisons::new(report, "IP over InfiniBand").compare(
        Unit::GibPerSecond(SIZE),
        [(row_name(&format!("mtu{mtu}"), "iperf3", SIZE), ours)],
        [Peer::new("veth, no offloads", veth).must(0.3)],
    );
    rig.finish([near, far]);
}
