//! Shows the ports of the HCAs in use to their consumers.

use uhca_control::device::{DeviceId, PortState, SubnetState};
use uhca_control::event::EventKind;
use uhca_control::fabric::PortId;
use uhca_link::port::Event;
use uhca_subnet::port::Port;
use uhca_wire::mad::attributes::port_info::*;

use crate::server::Daemon;

pub fn state_of(port: &Port) -> PortState {
    let mut subnet = SubnetState {
        lid: port.lid(),
        lmc: port.get(LMC) as u8,
        sm_sl: port.get(MASTER_SM_SL) as u8,
        sm_lid: port.get(MASTER_SM_LID) as u16,
        subnet_timeout: port.get(SUBNET_TIMEOUT) as u8,
        vl_cap: port.get(VL_CAP) as u8,
        capability_mask: port.get(CAPABILITY_MASK) as u32,
        capability_mask2: port.get(CAPABILITY_MASK_2) as u16,
        width: port.get(LINK_WIDTH_ACTIVE) as u8,
        speed: match port.get(LINK_SPEED_EXT_ACTIVE) as u8 {
            0 if port.is_fdr10() => 8,
            0 => port.get(LINK_SPEED_ACTIVE) as u8,
            extended => extended << 4,
        },
        bad_pkeys: port.get(P_KEY_VIOLATIONS) as u32,
        bad_qkeys: port.get(Q_KEY_VIOLATIONS) as u32,
        ..SubnetState::default()
    };
    subnet.pkeys.iter_mut().zip(port.pkeys()).for_each(|(slot, pkey)| *slot = *pkey);
    let mut state = PortState {
        state: port.state() as u8,
        phys_state: port.get(PORT_PHYSICAL_STATE) as u8,
        active_mtu: port.get(NEIGHBOR_MTU) as u8,
        link_layer: PortState::INFINIBAND,
        subnet,
        ..PortState::default()
    };
    for (slot, guid) in state.gids.iter_mut().zip(port.guids()).filter(|(_, guid)| *guid != 0) {
        *slot = (u128::from(port.get(GID_PREFIX)) << 64 | u128::from(guid)).to_be_bytes();
    }
    state
}

impl Daemon {
    /// What the port reaches comes first: whoever sees it Active can send at once.
    pub(super) fn show_port(&mut self, port: PortId) {
        let Some(subnet) = &self.fabric else { return };
        let Some(device) = subnet.device_of(port.node) else { return };
        let state = state_of(subnet.fabric.port(port));
        self.update_reach();
        self.devices.set_hca_port(device, port.number, state);
        // Ends the grants that were made under the port's earlier LID or P_Keys.
        self.endpoints.directory().advance_generation();
    }

    /// Shows also what changes without notice, such as the counts of violations.
    pub(crate) fn refresh_hca(&mut self, device: DeviceId) {
        self.account_flows();
        let Some(hca) = self.devices.get(device).and_then(|it| it.hca.as_ref()) else { return };
        let (node, ports) = (hca.node, hca.spec.ports);
        (1..=ports).for_each(|number| self.show_port(PortId { node, number }));
    }

    pub(super) fn announce(&mut self, port: PortId, kind: EventKind) {
        let Some(subnet) = &self.fabric else { return };
        let Some(device) = subnet.device_of(port.node) else { return };
        let event = Event { kind, cause: subnet.cause };
        self.update_reach();
        self.devices.tell_of_hca_port(device, port.number, event);
        self.has_chores = true;
    }
}
