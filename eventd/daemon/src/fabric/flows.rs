//! Enters the traffic between processes into the counters of the ports on its way.

use uhca_control::counters::CounterPage;
use uhca_control::flows::Totals;
use uhca_subnet::fabric::{Fabric, Traffic};

use crate::connection::ConnectionId;
use crate::devices::Devices;
use crate::server::Daemon;

impl Daemon {
    /// Call it when a connection has got an HCA or an endpoint.
    pub(crate) fn follow_flows_of(&mut self, id: ConnectionId) {
        let connection = self.connection(id);
        let may_send = connection.node.is_some() && connection.notices.is_some();
        if let Some(subnet) = self.fabric.as_mut().filter(|_| may_send) {
            self.endpoints
                .of(id)
                .for_each(|endpoint| _ = subnet.flows.entry(endpoint).or_default());
        }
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

/// `entered` has the totals of the page's flows as of the last time.
fn account(fabric: &mut Fabric, devices: &Devices, page: CounterPage, entered: &mut Vec<Totals>) {
    for (place, (flow, now)) in page.flows().iter().enumerate() {
        if place == entered.len() {
            entered.push(Totals::default());
        }
        let before = std::mem::replace(&mut entered[place], now);
        if now == before {
            continue;
        }
        let row = page.rows().nth(flow.row.into());
        let from = row.and_then(|(device, port, _)| devices.get(device)?.fabric_port(port));
        let traffic = Traffic {
            packets: now.packets.saturating_sub(before.packets),
            bytes: now.bytes.saturating_sub(before.bytes),
        };
        from.into_iter().for_each(|from| fabric.account(from, flow.dlid, flow.pkey, traffic));
    }
}
