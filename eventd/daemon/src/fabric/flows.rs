//! Enters the traffic between processes into the counters of the ports on its way.

use std::collections::HashMap;
use std::rc::Rc;

use uhca_control::fabric::PortId;
use uhca_pages::counters::{Counter, CounterPage};
use uhca_pages::directory::EndpointId;
use uhca_pages::flows::Totals;
use uhca_pages::shared::Page;
use uhca_subnet::fabric::{Fabric, Traffic, is_multicast};
use uhca_wire::mad::attributes::port_info::{P_KEY_VIOLATIONS, Q_KEY_VIOLATIONS};

use super::hcas::Hcas;
use crate::peer::ConnectionId;

/// What has been entered of an endpoint's counter page.
#[derive(Default)]
struct Entered {
    flows: Vec<Totals>,
    lost: Vec<Totals>,
    /// Each row has a count of packets with a wrong P_Key, and one of those with a wrong Q_Key.
    violations: Vec<[u64; 2]>,
}

#[derive(Default)]
pub struct Flows(HashMap<(ConnectionId, EndpointId), (Rc<Page>, Entered)>);

impl Flows {
    pub fn add(&mut self, owner: ConnectionId, endpoint: EndpointId, page: &Rc<Page>) {
        self.0.entry((owner, endpoint)).or_insert_with(|| (page.clone(), Entered::default()));
    }

    pub fn remove(&mut self, connection: ConnectionId) {
        self.0.retain(|(owner, _), _| *owner != connection);
    }

    pub fn account(&mut self, fabric: &mut Fabric, hcas: &Hcas) {
        for (page, entered) in self.0.values_mut() {
            account(fabric, hcas, CounterPage(page), entered);
        }
    }
}

fn account(fabric: &mut Fabric, hcas: &Hcas, page: CounterPage, entered: &mut Entered) {
    let port_of = |fabric: &Fabric, device, number| {
        fabric.check_port(PortId { node: hcas.node_of(device)?, number }).ok()
    };
    for (slot, (flow, now)) in page.flows().iter().enumerate() {
        let before = replace_at(&mut entered.flows, slot, now);
        if now == before {
            continue;
        }
        let row = page.rows().nth(flow.row.into());
        let own = row.and_then(|(device, port, _)| port_of(fabric, device, port));
        let Some(own) = own else { continue };
        let traffic = between(before, now);
        let lost = page.flows().lost(slot);
        let corrupted = between(replace_at(&mut entered.lost, slot, lost), lost);
        if fabric.is_external() {
            fabric.count_at(own, flow.inbound, is_multicast(flow.dlid), traffic);
        } else if !flow.inbound {
            fabric.account(own, flow.dlid, flow.pkey, traffic, corrupted);
        } else if let [peer] = fabric.receivers(own, flow.dlid, flow.pkey)[..] {
            let far = fabric.port(peer);
            let pkey = far.pkey_index(flow.pkey).map_or(flow.pkey, |index| far.pkeys()[index]);
            fabric.account(peer, fabric.port(own).lid(), pkey, traffic, Traffic::default());
        }
    }
    for (slot, (device, number, row)) in page.rows().enumerate() {
        let now = [Counter::DroppedBadPkey, Counter::DroppedBadQkey].map(|it| row.get(it));
        let before = replace_at(&mut entered.violations, slot, now);
        let Some(port) = port_of(fabric, device, number) else {
            continue;
        };
        for (index, field) in [P_KEY_VIOLATIONS, Q_KEY_VIOLATIONS].into_iter().enumerate() {
            fabric.port_mut(port).count(field, now[index].saturating_sub(before[index]));
        }
    }
}

fn between(before: Totals, now: Totals) -> Traffic {
    Traffic {
        packets: now.packets.saturating_sub(before.packets),
        bytes: now.bytes.saturating_sub(before.bytes),
    }
}

/// Notes a value, and returns the last one at its slot.
fn replace_at<T: Default>(known: &mut Vec<T>, slot: usize, now: T) -> T {
    known.resize_with(known.len().max(slot + 1), T::default);
    std::mem::replace(&mut known[slot], now)
}
