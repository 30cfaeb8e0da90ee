//! uhca's connection manager against the kernel's, over Soft-RoCE.

use uhca_tests::cm_pair;

use crate::rig::{Family, Rig, Side};

const COUNT: usize = 10;

/// -V makes the client compare what the server has read and written back.
fn rping(server: Side) {
    let rig = Rig::new(&["rping"]);
    // A port each, since the kernel may hold on to the first for a while.
    for (family, port) in [(Family::Ipv4, 7174), (Family::Ipv6, 7175)] {
        let line =
            format!("rping -v -V -C {COUNT} -S 3000 -p {port} -a {}", server.address(family));
        let argv: Vec<_> = line.split(' ').collect();
        let on = |side, role| rig.command(side, &argv).arg(role);
        let (server, client) = cm_pair(on(server, "-s"), on(server.other(), "-c"));
        for side in [&server, &client] {
            assert_eq!(side.stdout.matches("ping data: rdma-ping-").count(), COUNT, "{side}");
        }
        server.assert_contains("server DISCONNECT EVENT");
    }
    let uhca = rig.sandbox.counters();
    assert!(uhca["rx_packets"] > 0 && rig.soft_roce_counter("rcvd_pkts") > 0, "{uhca:?}");
    for name in ["dropped_bad_icrc", "dropped_malformed", "invalid_requests"] {
        assert_eq!(uhca[name], 0, "uhca's {name}");
    }
}

#[test]
fn uhca_listens() {
    rping(Side::Uhca);
}

#[test]
fn uhca_connects() {
    rping(Side::SoftRoce);
}
