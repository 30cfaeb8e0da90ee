use std::time::Instant;

use uhca_pages::device::DeviceId;

use super::service::{EthernetPort, Output, Wire};
use crate::endpoints::Endpoints;
use crate::os::watch::Watcher;
use crate::peer::ConnectionId;
use crate::state::Persistent;

fn outputs(wire: &mut Wire) -> Vec<Output> {
    std::iter::from_fn(|| wire.output()).collect()
}

#[test]
fn the_wire_is_forced_from_the_first_connection_that_asks_to_the_last() {
    let mut wire = Wire::new(1, Watcher::unpolled());
    wire.set_forced(ConnectionId(1), true);
    wire.set_forced(ConnectionId(2), true);
    wire.set_forced(ConnectionId(1), false);
    assert_eq!(outputs(&mut wire), [Output::Forced(true), Output::ListenAgain]);
    wire.set_forced(ConnectionId(2), false);
    assert_eq!(outputs(&mut wire), [Output::Forced(false)]);
}

#[test]
fn no_socket_is_opened_where_those_of_the_last_daemon_are_awaited() {
    let group = |ipv6| {
        let row =
            format!(r#""ifindex":2,"ipv6":{ipv6},"udp_port":1,"device":1,"port":1,"first":9"#);
        format!("{{\"put\":{{{row},\"loans\":[]}}}}\n")
    };
    let log = format!("{{\"version\":1}}\n{}{}", group(false), group(true));
    let mut wire = Wire::new(1, Watcher::unpolled());
    wire.restore(log.as_bytes(), Instant::now()).unwrap();
    let port = EthernetPort {
        device: DeviceId(1),
        device_name: "a".into(),
        number: 1,
        ifindex: 2,
        netdev: "v0".into(),
    };
    wire.set_ports(vec![port], &Endpoints::new().unwrap());
    assert!(wire.groups.is_empty() && wire.obstacle(2).unwrap().contains("have not returned"));
    assert_eq!(outputs(&mut wire), [Output::ListenAgain]);
    assert_eq!(wire.snapshot().unwrap(), log.as_bytes());
}
