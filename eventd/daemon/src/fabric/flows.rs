//! Enters the traffic between processes into the counters of the ports on its way.

use uhca_control::counters::{Counter, CounterPage};
use uhca_control::device::DeviceId;
use uhca_control::flows::Totals;
use uhca_subnet::fabric::{Fabric, Traffic};
use uhca_subnet::pma::Counters;
use uhca_wire::mad::attributes::port_info::{P_KEY_VIOLATIONS, Q_KEY_VIOLATIONS};

use crate::connection::ConnectionId;
use crate::devices::Devices;
use crate::server::Daemon;

/// What has been entered of an endpoint's counter page.
#[derive(Default)]
pub struct Entered {
    flows: Vec<Totals>,
    /// For each row, the packets with a wrong P_Key and those with a wrong Q_Key.
    violations: Vec<[u64; 2]>,
}

impl Daemon {
    /// Call it when a connection has got an HCA or an endpoint.
    pub(crate) fn follow_flows_of(&mut self, id: ConnectionId) {
        // The fabric's counters are everybody's, and a process can write any number.
        let (is_trusted, connection) = (self.is_trusted(id), self.connection(id));
        let may_send = is_trusted && connection.node.is_some() && connection.notices.is_some();
        if let Some(subnet) = self.fabric.as_mut().filter(|_| may_send) {
            self.endpoints
                .of(id)
                .for_each(|endpoint| _ = subnet.flows.entry(endpoint).or_default());
        }
    }

    /// What the performance agent reports of each port of a device, if that is an HCA.
    pub(crate) fn agent_counters(&mut self, device: DeviceId) -> Vec<Counters> {
        self.account_flows();
        let ports = (1..).map_while(|number| self.fabric_port(device, number));
        ports
            .filter_map(|port| Some(self.fabric.as_ref()?.fabric.port(port).counters.clone()))
            .collect()
    }

    /// Call it before the counters are read or the ways change, as by a batch of MADs.
    pub(crate) fn account_flows(&mut self) {
        let Some(subnet) = &mut self.fabric else { return };
        subnet.flows.retain(|&endpoint, entered| {
            let page = self.endpoints.counters(endpoint);
            page.inspect(|&page| account(&mut subnet.fabric, &self.devices, page, entered))
                .is_some()
        });
    }
}

fn account(fabric: &mut Fabric, devices: &Devices, page: CounterPage, entered: &mut Entered) {
    for (place, (flow, now)) in page.flows().iter().enumerate() {
        let before = exchange(&mut entered.flows, place, now);
        if now == before {
            continue;
        }
        let row = page.rows().nth(flow.row.into());
        let own = row.and_then(|(device, port, _)| devices.get(device)?.fabric_port(port));
        let Some(own) = own else { continue };
        let traffic = Traffic {
            packets: now.packets.saturating_sub(before.packets),
            bytes: now.bytes.saturating_sub(before.bytes),
        };
        if !flow.inbound {
            fabric.account(own, flow.dlid, flow.pkey, traffic);
        } else if let [peer] = fabric.receivers(own, flow.dlid, flow.pkey)[..] {
            let far = fabric.port(peer);
            let pkey = far.pkey_index(flow.pkey).map_or(flow.pkey, |index| far.pkeys()[index]);
            fabric.account(peer, fabric.port(own).lid(), pkey, traffic);
        }
    }
    for (place, (device, number, row)) in page.rows().enumerate() {
        let now = [Counter::DroppedBadPkey, Counter::DroppedBadQkey].map(|it| row.get(it));
        let before = exchange(&mut entered.violations, place, now);
        let Some(port) = devices.get(device).and_then(|it| it.fabric_port(number)) else {
            continue;
        };
        for (index, field) in [P_KEY_VIOLATIONS, Q_KEY_VIOLATIONS].into_iter().enumerate() {
            fabric.port_mut(port).count(field, now[index].saturating_sub(before[index]));
        }
    }
}

/// Notes a value, and returns the last one at its place.
fn exchange<T: Default>(known: &mut Vec<T>, place: usize, now: T) -> T {
    known.resize_with(known.len().max(place + 1), T::default);
    std::mem::replace(&mut known[place], now)
}
