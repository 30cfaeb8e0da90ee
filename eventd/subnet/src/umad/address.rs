//! Between the address in a message's header and that of a packet.

use uhca_control::umad::Header;
use uhca_wire::mad::Mad;
use uhca_wire::mad::attributes::port_info::{GID_PREFIX, LMC};
use uhca_wire::{Gid, Path, Qpn};

use crate::fabric::Packet;
use crate::port::Port;

/// The kernel takes no Q_Key from a program: a MAD has that of the QP that sends it.
pub fn packet(port: &Port, header: &Header, mad: Mad) -> Packet {
    let slid = port.lid() | u16::from(header.path_bits) & path_mask(port);
    let mut packet = Packet::new(slid, header.lid.get(), mad);
    packet.sl = header.sl & 0xf;
    if !packet.mad.is_smp() {
        packet.destination = Qpn::new(header.qpn.get() & 0xff_ffff);
        packet.pkey = port.pkeys().get(usize::from(header.pkey_index)).copied().unwrap_or(0);
    }
    packet.grh = (header.grh_present != 0).then(|| Path {
        sgid: gid(port, port.guids().get(usize::from(header.gid_index)).copied().unwrap_or(0)),
        dgid: Gid(header.gid),
        sgid_index: 0,
        lrh: None,
        flow_label: header.flow_label.get() & 0xf_ffff,
        traffic_class: header.traffic_class,
        hop_limit: header.hop_limit,
    });
    packet
}

/// The address names the sender, so a message written with it goes back there.
pub fn header(port: &Port, packet: &Packet) -> Header {
    let mut header = Header {
        qpn: packet.destination.get().into(),
        lid: packet.slid.into(),
        sl: packet.sl,
        path_bits: (packet.dlid & path_mask(port)) as u8,
        pkey_index: port.pkey_index(packet.pkey).unwrap_or(0) as u16,
        ..Header::default()
    };
    if let Some(grh) = packet.grh {
        let index = port.guids().into_iter().position(|guid| gid(port, guid) == grh.dgid);
        header.grh_present = 1;
        header.gid_index = index.unwrap_or(0) as u8;
        header.hop_limit = u8::MAX;
        header.traffic_class = grh.traffic_class;
        header.gid = grh.sgid.0;
        header.flow_label = grh.flow_label.into();
    }
    header
}

/// Whether a response has come to the LID that its request left from.
pub fn is_way_back(port: &Port, request: &Header, response: &Packet) -> bool {
    response.mad.is_directed()
        || (u16::from(request.path_bits) ^ response.dlid) & path_mask(port) == 0
}

fn path_mask(port: &Port) -> u16 {
    (1 << port.get(LMC)) - 1
}

fn gid(port: &Port, guid: u64) -> Gid {
    Gid((u128::from(port.get(GID_PREFIX)) << 64 | u128::from(guid)).to_be_bytes())
}
