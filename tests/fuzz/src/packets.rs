//! RoCE packets, their transport headers and the CM's messages. What parses is emitted the same.

mod ipoib;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_wire::cm::{IpHeader, Mad};
use uhca_wire::roce::{Envelope, UDP_PORT, Verifier};
use uhca_wire::{Header, Lrh, Path, frame, ip, native};

use crate::steps;

#[derive(BorshSerialize, BorshDeserialize)]
enum Step {
    /// A UDP payload. A fuzzer does not guess an ICRC, so it may ask for the right one.
    Roce {
        is_ipv6: bool,
        sealed_with: Option<u16>,
    },
    Ipoib(ipoib::Step),
    /// What a driver has received.
    Frame {
        is_infiniband: bool,
    },
}

pub fn run(input: &[u8]) {
    let (mut verifier, mut interface) = (Verifier::default(), None);
    for (step, bytes) in steps::decode(input) {
        match step {
            Step::Roce { is_ipv6, sealed_with } => roce(&mut verifier, is_ipv6, sealed_with, bytes),
            Step::Ipoib(step) => interface.get_or_insert_with(ipoib::Node::new).take(step, bytes),
            Step::Frame { is_infiniband } => driver_frame(is_infiniband, bytes),
        }
    }
}

fn driver_frame(is_infiniband: bool, bytes: &[u8]) {
    let Some(head) = frame::parse(bytes, bytes.len(), is_infiniband) else { return };
    let again = frame::build(&head.path, &head.header, &bytes[head.len..][..head.payload_len]);
    assert_eq!(frame::parse(&again, again.len(), is_infiniband), Some(head));
}

fn roce(verifier: &mut Verifier, is_ipv6: bool, identification: Option<u16>, bytes: &[u8]) {
    let ip: IpAddr = if is_ipv6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
    let path = &Path { sgid: ip.into(), dgid: ip.into(), ..Path::default() };
    let envelope = Envelope { path, source_port: 1, destination_port: UDP_PORT, identification: 0 };
    let mut packet = bytes.to_vec();
    if let Some(identification) = identification.filter(|_| packet.len() >= 12 + ip::ICRC_LEN) {
        Envelope { identification, ..envelope }.seal(&mut packet);
    }
    if let Ok(parsed) = Header::parse(bytes) {
        let extensions = native::xrceth_len(&parsed.header) + native::extension_len(&parsed.header);
        assert_eq!(parsed.len, 12 + extensions);
    }
    let Ok((header, payload)) = verifier.open(&envelope, &packet) else { return };
    assert_eq!(verifier.open(&envelope, &envelope.packet(&header, payload)), Ok((header, payload)));
    let lrh = Lrh { is_global: is_ipv6, ..Lrh::default() };
    native::packet(path, &lrh, &header, &payload[..payload.len().min(8)]);
    if let Some(mad) = Mad::parse(payload) {
        assert_eq!(Mad::parse(&mad.emit()), Some(mad));
    }
    if let Some((header, rest)) = IpHeader::parse(payload) {
        assert_eq!(IpHeader::parse(&header.emit(rest)), Some((header, rest)));
    }
}

/// The UDP payloads of each of Soft-RoCE's captures.
pub fn captures() -> Vec<Vec<Vec<u8>>> {
    let payloads = |(_, file): (_, Vec<u8>)| {
        let (mut rest, mut payloads) = (&file[24..], Vec::new());
        while let Some((&[.., a, b, c, d], frames)) = rest.split_first_chunk::<16>() {
            let frame;
            (frame, rest) = frames.split_at(u32::from_le_bytes([a, b, c, d]) as usize);
            let network = if frame[14] >> 4 == 4 { 20 } else { 40 };
            payloads.push(frame[14 + network + ip::UDP_LEN..].to_vec());
        }
        payloads
    };
    crate::files("ffi/wire/tests/captures", "pcap").into_iter().map(payloads).collect()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let roce = captures().into_iter().flatten().zip(0..).map(|(packet, index)| {
        steps::encode([(Step::Roce { is_ipv6: index % 2 == 0, sealed_with: Some(index) }, packet)])
    });
    let ipoib = ipoib::seeds().into_iter().map(|steps| {
        steps::encode(steps.into_iter().map(|(step, bytes)| (Step::Ipoib(step), bytes)))
    });
    roce.chain(ipoib).collect()
}
