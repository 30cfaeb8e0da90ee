use std::cell::RefCell;
use std::io::{self, Write};
use std::rc::Rc;

use tempfile::TempDir;
use uhca_control::event::{EventKind, EventRecord};
use uhca_control::message::ContextId;
use uhca_link::netdev::{Change, Netdev, Netdevs};
use zerocopy::FromBytes;

use super::service::{Devices, Output};
use super::subscribers::EventSink;
use crate::peer::{ConnectionId, Scope};
use crate::state::{Changes, Persistent};

const CLIENT: ConnectionId = ConnectionId(7);

#[derive(Clone, Default)]
struct Events(Rc<RefCell<Vec<u32>>>);

impl Write for Events {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().push(EventRecord::read_from_bytes(bytes).unwrap().kind);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl EventSink for Events {
    fn has_at_most(&self, _: usize) -> bool {
        true
    }
}

fn link(lower_up: bool) -> Netdev {
    Netdev { ifindex: 2, name: "v0".into(), admin_up: true, lower_up, ..Netdev::default() }
}

fn set_carrier(devices: &mut Devices, is_on: bool) {
    devices.follow_netdevs(|report| report(Change::Present(&link(is_on))));
}

fn with_a_netdev() -> (TempDir, Devices) {
    let dir = tempfile::tempdir().unwrap();
    let mut devices = Devices::new(dir.path(), Netdevs::default()).unwrap();
    set_carrier(&mut devices, true);
    (dir, devices)
}

fn outputs(devices: &mut Devices) -> Vec<Output> {
    std::iter::from_fn(|| devices.output()).collect()
}

#[test]
fn a_context_gets_a_loss_of_carrier_and_a_deletion() {
    let (_dir, mut devices) = with_a_netdev();
    let id = devices.add(Some("a"), &["v0".into()], Default::default()).unwrap();
    let events = Events::default();
    devices.open_context(id, (CLIENT, ContextId(1)), Box::new(events.clone()), &[]);
    assert_eq!(devices.links_in_use(), [2]);
    outputs(&mut devices);

    set_carrier(&mut devices, false);
    assert!(matches!(
        outputs(&mut devices)[..2],
        [Output::Event { ifindex: 2, .. }, Output::Changed]
    ));
    devices.delete(id);
    assert_eq!(outputs(&mut devices).last(), Some(&Output::DeviceRemoved(CLIENT)));
    assert_eq!(*events.0.borrow(), [EventKind::PortErr as u32, EventKind::DeviceFatal as u32]);
}

#[test]
fn a_connections_hold_ends_with_it_and_only_a_permanent_one_is_saved() {
    let (_dir, mut devices) = with_a_netdev();
    let id = devices.add(Some("a"), &["v0".into()], Default::default()).unwrap();
    devices.take_changes();
    devices.change(id, |device| device.hold(1, Scope::Connection(CLIENT), true)).unwrap();
    assert!(!devices.get(id).unwrap().page().is_active(1));
    devices.release_connection(CLIENT);
    assert!(devices.get(id).unwrap().page().is_active(1));
    assert_eq!(devices.take_changes(), Changes::None);
    devices.change(id, |device| device.hold(1, Scope::Permanent, true)).unwrap();
    assert!(matches!(devices.take_changes(), Changes::Append(_)));
}
