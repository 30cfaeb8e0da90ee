//! The connection manager's datagrams as the frames of an Ethernet port.

use uhca_pages::device::{DEFAULT_PKEY, FULL_MEMBER};
use uhca_wire::cm::{Mad, QP1, QP1_QKEY};
use uhca_wire::{Deth, Header, Operation, Path, Psn, QpType, frame};

const DETH: Deth = Deth { qkey: QP1_QKEY, source: QP1 };

pub fn frame(path: &Path, mad: &Mad) -> Vec<u8> {
    let header = Header {
        qp_type: QpType::Ud,
        operation: Operation::Datagram { deth: DETH, immediate: None },
        destination: QP1,
        psn: Psn::new(0),
        pkey: DEFAULT_PKEY,
        solicited: false,
        ack_request: false,
        migrated: false,
        srqn: uhca_wire::Qpn::new(0),
    };
    frame::build(path, &header, &mad.emit())
}

pub fn parse(bytes: &[u8]) -> Option<(Path, Mad)> {
    let frame::Head { path, header, len, payload_len } = frame::parse(bytes, bytes.len(), false)?;
    let Operation::Datagram { deth, .. } = header.operation else { return None };
    if (header.destination, deth.qkey, header.pkey | FULL_MEMBER) != (QP1, QP1_QKEY, DEFAULT_PKEY) {
        return None;
    }
    Some((path, Mad::parse(&bytes[len..][..payload_len])?))
}
