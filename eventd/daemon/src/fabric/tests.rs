use std::time::{Duration, Instant};

use uhca_control::admin::Cause;
use uhca_control::event::EventKind;
use uhca_control::fabric::Placement;
use uhca_link::netdev::Netdevs;

use super::output::Output;
use super::service::FabricService;
use crate::caller::Caller;
use crate::devices::Devices;
use crate::peer::Scope;
use crate::state::{Changes, Persistent};

#[test]
fn a_pulled_cable_shows_as_state_and_then_an_event_and_an_unused_hca_ends() {
    let now = Instant::now();
    let dir = tempfile::tempdir().unwrap();
    let mut devices = Devices::new(dir.path(), Netdevs::default()).unwrap();
    let mut fabric = FabricService::default();
    fabric.restore(include_bytes!("version_1.jsonl"), now).unwrap();
    let caller = Caller::admin(1);
    let subnet = fabric.require().unwrap();
    let name = subnet.fabric.nodes()[1].spec.id.clone();
    let placement = Placement::Nodes(vec![name.clone()]);
    let hca = subnet.place(caller.id, &placement, &mut devices, now).unwrap()[0].device;
    let port = subnet.find_port(&name, 1).unwrap();
    subnet.pull_cable(&caller, port, Scope::Connection(caller.id), true, now).unwrap();
    assert!(matches!(fabric.take_changes(), Changes::Append(_)));

    let outputs: Vec<_> = std::iter::from_fn(|| fabric.output(&devices, now)).collect();
    let [.., Output::PortState { .. }, Output::PortEvent { device, port: 1, event }] = outputs[..]
    else {
        panic!("{outputs:?}");
    };
    assert_eq!((device, event.kind, event.cause), (hca, EventKind::PortErr, Cause::Cable));

    fabric.require().unwrap().release_connection(caller.id, false, now);
    let later = now + Duration::from_secs(2);
    fabric.expire(later);
    let last = std::iter::from_fn(|| fabric.output(&devices, later)).last();
    assert!(matches!(last, Some(Output::HcaUnused(device)) if device == hca));
}
