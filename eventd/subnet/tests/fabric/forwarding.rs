//! Where packets get to, and what the counters say of them.

use uhca_control::fabric::PortLoss;
use uhca_subnet::counters::Counter;
use uhca_subnet::fabric::Traffic;
use uhca_wire::mad::attributes::{id, node_info, port_counters, port_info};
use uhca_wire::mad::{Mad, class, method, smp};

use crate::line::{A, B, Line, ROUTES, port};

#[test]
fn directed_routes_work_before_any_lid_and_only_over_cables() {
    let mut line = Line::new();
    let mut guid =
        |route| line.read(route, id::NODE_INFO, 0).map(|it| node_info::NODE_GUID.get(&it));
    assert_eq!(ROUTES.map(&mut guid), [0x100, 0x101, 0x102, 0x103].map(Some));
    let wrong: [&[u8]; 5] = [&[2], &[1, 3], &[1, 9], &[1, 0], &[1, 2, 2, 1]];
    assert_eq!(wrong.map(guid), [None; 5]);
}

#[test]
fn a_directed_route_may_start_at_a_lid() {
    let mut line = Line::managed();
    let mut request = line.directed(&[2], method::GET, id::NODE_INFO, 0);
    request.set(smp::DR_SLID, 1u8);
    assert_eq!(node_info::NODE_GUID.get(line.ask(3, request).unwrap().smp_data()), 0x103);
}

#[test]
fn data_follows_the_tables_over_active_links() {
    let mut line = Line::managed();
    assert_eq!([1, 4, 5].map(|lid| line.fabric.reach(A, lid)), [1, 1, 0]);
    // Back to A, back to the first switch, to a port with no cable, and to none.
    for (switch, exit) in [(1, 1), (2, 1), (2, 3), (2, 0xff)] {
        let mut line = Line::managed();
        let edition = line.fabric.edition();
        line.write(ROUTES[switch], id::LINEAR_FORWARDING, 0, &[0xff, 1, 0, 0, exit]);
        assert_eq!(line.fabric.reach(A, 4), 0);
        assert_ne!(line.fabric.edition(), edition);
    }
    line.fabric.set_cable(B, false, line.now);
    line.fabric.set_cable(B, true, line.now);
    assert_eq!(line.fabric.reach(A, 4), 0);
    assert!(line.ask(4, Mad::new(class::SUBNET, method::GET, id::NODE_INFO, 0)).is_some());
}

#[test]
fn switches_enforce_partitions_when_told_to() {
    let mut line = Line::managed();
    line.write(&[], id::PKEY_TABLE, 0, &[0xff, 0xff, 0x80, 1, 0x00, 2, 0x80, 3]);
    line.write(ROUTES[2], id::PKEY_TABLE, 2 << 16, &[0x7f, 0xff, 0x00, 1, 0x00, 2]);
    assert_eq!(line.fabric.reach(A, 4), 0b1111);
    line.change_port(ROUTES[2], 2, &[(port_info::PARTITION_ENFORCEMENT_OUTBOUND, 1)]);
    assert_eq!(line.fabric.reach(A, 4), 0b0011);
}

#[test]
fn multicast_follows_its_own_tables() {
    let mut line = Line::managed();
    line.write(ROUTES[1], id::MULTICAST_FORWARDING, 0, &[0, 0b110]);
    assert_eq!(line.fabric.receivers(A, 0xc000, 0xffff), []);
    line.write(ROUTES[2], id::MULTICAST_FORWARDING, 0, &[0, 0b110]);
    assert_eq!(line.fabric.receivers(A, 0xc000, 0xffff), [B]);
    assert_eq!(line.fabric.receivers(B, 0xc000, 0xffff), [A]);
    assert_eq!(line.fabric.receivers(A, 0xc001, 0xffff), []);
}

#[test]
fn counters_show_traffic_on_its_way_and_stop_at_their_top() {
    let mut line = Line::managed();
    let counters = |line: &mut Line, method| {
        let mut mad = Mad::new(class::PERFORMANCE, method, id::PORT_COUNTERS, 0);
        port_counters::PORT_SELECT.set(&mut mad.0[Mad::DATA..], 2u8);
        port_counters::COUNTER_SELECT.set(&mut mad.0[Mad::DATA..], 0xffffu16);
        let reply = line.ask(3, mad).unwrap();
        [port_counters::XMIT_PKTS, port_counters::XMIT_DATA].map(|it| it.get(reply.smp_data()))
    };
    assert_eq!(counters(&mut line, method::SET), [0, 0]);
    line.fabric.account(A, 4, 0xffff, Traffic { packets: 10, bytes: 4000 }, Traffic::default());
    assert_eq!(counters(&mut line, method::GET), [10, 1000]);
    line.fabric.account(A, 4, 0xffff, Traffic { packets: 1, bytes: 1 << 40 }, Traffic::default());
    assert_eq!(counters(&mut line, method::GET), [11, u32::MAX.into()]);
}

#[test]
fn two_lossy_cables_share_the_errors_by_their_chances() {
    let mut line = Line::managed();
    let lossy = [port(1, 1), B];
    for port in lossy {
        line.fabric.set_loss(port, Some(PortLoss { data: 500_000, ..PortLoss::default() }));
    }
    assert_eq!(
        [(A, 4), (B, 1)].map(|(from, lid)| line.fabric.route_loss(from, lid).chance),
        [750_000, 0]
    );
    let arrived = |line: &Line| line.fabric.port(B).counters.counted(Counter::RcvPackets);
    let before = arrived(&line);
    let traffic = |packets| Traffic { packets, bytes: 100 * packets };
    for _ in 0..100 {
        line.fabric.account(A, 4, 0xffff, traffic(4), traffic(3));
    }
    let errors = lossy.map(|port| line.fabric.port(port).counters.counted(Counter::RcvErrors));
    assert!(errors[0].abs_diff(200) <= 1 && errors[0] + errors[1] == 300, "{errors:?}");
    assert_eq!(arrived(&line) - before, 400 - errors[0]);
}
