//! Get and Set of the tables, a block at a time.

use uhca_control::event::EventKind;
use uhca_wire::mad::{SmpData, Status};

use super::{Answer, Request};
use crate::node::{Effect, FIRST_MULTICAST_LID, MULTICAST_LIDS, NO_PORT};
use crate::port::{ARBITRATION_ENTRIES, HCA_PKEYS, SWITCH_PKEYS};

/// Each SL on the VL of its number, of eight.
const DEFAULT_SL_TO_VL: [u8; 8] = [0x01, 0x23, 0x45, 0x67, 0x01, 0x23, 0x45, 0x67];

fn block_of(bytes: impl IntoIterator<Item = u8>) -> SmpData {
    let mut data = [0; 64];
    data.iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = byte);
    data
}

fn start_of<const N: usize>(data: &SmpData) -> [u8; N] {
    std::array::from_fn(|index| data[index])
}

impl Request<'_> {
    pub(super) fn pkey_capacity(&self) -> usize {
        if self.node.is_switch() { SWITCH_PKEYS } else { HCA_PKEYS }
    }

    pub(super) fn guid_info(self) -> Answer {
        if self.modifier != 0 {
            return Err(Status::InvalidValue);
        }
        let number = self.end_port();
        let port = self.node.port_mut(number);
        if let Some(new) = self.new {
            let old = port.guids();
            let guids = new.as_chunks().0.iter().map(|guid| u64::from_be_bytes(*guid));
            port.tables_mut().alias_guids.iter_mut().zip(guids).for_each(|(slot, it)| *slot = it);
            if port.guids() != old {
                let event = Effect::Event(number, EventKind::GidChange);
                self.effects.extend([Effect::Changed(number), event]);
            }
        }
        Ok(block_of(port.guids().into_iter().flat_map(u64::to_be_bytes)))
    }

    pub(super) fn pkey_table(self) -> Answer {
        let number = self.port_of_switch(self.modifier >> 16)?;
        let start = usize::from(self.modifier as u16) * 32;
        let capacity = self.pkey_capacity();
        if start >= capacity {
            return Err(Status::InvalidValue);
        }
        let port = self.node.port_mut(number);
        if let Some(new) = self.new {
            let mut table = port.pkeys.to_vec();
            table.resize(capacity, 0);
            let pkeys = new.as_chunks().0.iter().map(|pkey| u16::from_be_bytes(*pkey));
            table[start..].iter_mut().zip(pkeys).for_each(|(slot, pkey)| *slot = pkey);
            table.truncate(table.iter().rposition(|&pkey| pkey != 0).map_or(0, |last| last + 1));
            if table[..] != port.pkeys[..] {
                port.pkeys = table[..].into();
                let event = Effect::Event(number, EventKind::PkeyChange);
                self.effects.extend([Effect::Rerouted, Effect::Changed(number), event]);
            }
        }
        Ok(block_of(port.pkeys.iter().skip(start).flat_map(|pkey| pkey.to_be_bytes())))
    }

    pub(super) fn sl_to_vl(self) -> Answer {
        let input = self.port_of_switch(self.modifier >> 8)?;
        let input = if self.node.is_switch() { usize::from(input) } else { 0 };
        let port = self.node.port_mut(self.port_of_switch(self.modifier & 0xff)?);
        if let Some(new) = self.new {
            let maps = &mut port.tables_mut().sl_to_vl;
            maps.resize(maps.len().max(input + 1), DEFAULT_SL_TO_VL);
            maps[input] = start_of(new);
        }
        let map = port.tables.as_ref().and_then(|tables| tables.sl_to_vl.get(input));
        Ok(block_of(*map.unwrap_or(&DEFAULT_SL_TO_VL)))
    }

    pub(super) fn vl_arbitration(self) -> Answer {
        // Blocks 2 and 4 are the second halves of tables longer than these.
        let priority = match self.modifier >> 16 {
            1 => 0,
            3 => 1,
            _ => return Err(Status::InvalidValue),
        };
        let port = self.node.port_mut(self.port_of_switch(self.modifier & 0xffff)?);
        if let Some(new) = self.new {
            port.tables_mut().arbitration[priority] = start_of::<{ 2 * ARBITRATION_ENTRIES }>(new);
        }
        Ok(block_of(port.tables.iter().flat_map(|tables| tables.arbitration[priority])))
    }

    pub(super) fn linear_forwarding(self) -> Answer {
        let table = &mut self.node.switch.as_mut().ok_or(Status::UnsupportedAttribute)?.linear;
        if self.modifier >= u32::from(FIRST_MULTICAST_LID) / 64 {
            return Err(Status::InvalidValue);
        }
        let start = self.modifier as usize * 64;
        if let Some(new) = self.new {
            table.resize(table.len().max(start + 64), NO_PORT);
            table[start..][..64].copy_from_slice(new);
            self.effects.push(Effect::Rerouted);
        }
        Ok(table.get(start..).and_then(<[u8]>::first_chunk).copied().unwrap_or([NO_PORT; 64]))
    }

    pub(super) fn multicast_forwarding(self) -> Answer {
        let ports = self.node.spec.ports;
        let table = &mut self.node.switch.as_mut().ok_or(Status::UnsupportedAttribute)?.multicast;
        let block = self.modifier as u16 & 0x1ff;
        let position = (self.modifier >> 28) as u8;
        if block >= MULTICAST_LIDS / 32 || position > ports / 16 {
            return Err(Status::InvalidValue);
        }
        if let Some(new) = self.new {
            table.insert((block, position), *new);
            self.effects.push(Effect::Rerouted);
        }
        Ok(table.get(&(block, position)).copied().unwrap_or([0; 64]))
    }
}
