use std::time::Instant;

use uhca_cm::{Owner, PortView};
use uhca_control::cm::{Action, Address, CmEventKind, CmReply, CmRequest, Transport};
use uhca_control::message::Notice;
use uhca_pages::device::DeviceId;

use super::service::{Cm, Output};
use crate::caller::Caller;
use crate::state::{Changes, Persistent};

const ADDRESS: Address =
    Address::new(std::net::IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 1)), 7);

fn events(cm: &mut Cm, now: Instant) -> Vec<(u64, CmEventKind)> {
    while cm.output(None, now).is_some() {}
    let mut sent = Vec::new();
    cm.send_events(|_, notice| {
        let Notice::Cm(serial, event, _) = notice else { panic!("not an event") };
        sent.push((serial, event.kind));
        Some(0)
    });
    sent
}

#[test]
fn ids_and_the_serial_numbers_of_events_outlast_a_restart() {
    let now = Instant::now();
    let port = PortView {
        device: DeviceId(1),
        guid: 1,
        number: 1,
        ifindex: 2,
        active: true,
        mtu: 3,
        gids: vec![(0, ADDRESS.ip.into())],
        hardware: Default::default(),
        has_driver: false,
        membership: None,
    };
    let caller = Caller::admin(1);
    let mut cm = Cm::new(now);
    let mut log = cm.snapshot().unwrap();
    cm.set_devices(vec![port], |_| true, None, now);
    cm.register(&caller, Owner(9), false, None, now).unwrap();
    let create = CmRequest::Create {
        port_space: 1,
        transport: Transport::Rc,
        devices: Some(vec![DeviceId(1)]),
    };
    let Ok(CmReply::Created(id)) = cm.call(&caller, create, None, now) else { panic!("no id") };
    let resolve = Action::ResolveAddress { source: None, destination: ADDRESS, timeout_millis: 1 };
    cm.call(&caller, CmRequest::On(id, resolve), None, now).unwrap();
    assert_eq!(events(&mut cm, now), [(1, CmEventKind::AddressResolved)]);
    let Changes::Append(changes) = cm.take_changes() else { panic!("nothing to save") };
    log.extend(changes);

    // The next daemon has no such device.
    let mut next = Cm::new(now);
    next.restore(&log, now).unwrap();
    assert!(next.awaits_clients());
    next.register(&caller, Owner(9), true, None, now).unwrap();
    let expected = [(1, CmEventKind::AddressResolved), (2, CmEventKind::DeviceRemoval)];
    assert_eq!(events(&mut next, now), expected);
    next.release_connection(caller.id, None, now);
    assert!(next.is_idle());
}

#[test]
fn a_process_whose_ids_are_unknown_is_told() {
    let now = Instant::now();
    let caller = Caller::admin(1);
    let mut cm = Cm::new(now);
    cm.register(&caller, Owner(9), true, None, now).unwrap();
    assert_eq!(cm.output(None, now), Some(Output::IdsLost(caller.id)));
    assert!(cm.register(&Caller::admin(2), Owner(9), true, None, now).is_err());
}
