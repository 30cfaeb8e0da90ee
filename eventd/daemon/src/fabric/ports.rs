//! The state of an HCA's port, as its consumers see it.

use uhca_pages::device::{PortState, SubnetState};
use uhca_subnet::port::Port;
use uhca_wire::mad::attributes::port_info::*;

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
