//! The ACKs that an endpoint which has ended did not get to send.

use uhca_pages::counters::CounterPage;
use uhca_pages::device::DevicePort;
use uhca_wire::{Aeth, Gid, Header, Lrh, Operation, Path, Psn, QpType, Qpn, Syndrome};

/// Gives each with the port that it is to leave by.
pub fn last_acks(page: CounterPage<'_>) -> impl Iterator<Item = (DevicePort, Path, Header)> {
    let list = page.pending_acks();
    (0..list.count()).map(move |index| {
        let pending = list.get(index);
        let [slid, dlid] = pending.lids;
        let is_global = pending.dgid != [0; 16];
        let lrh = (dlid != 0).then_some(Lrh { slid, dlid, sl: pending.sl & 0xf, is_global });
        let path =
            Path { sgid: Gid(pending.sgid), dgid: Gid(pending.dgid), lrh, ..Path::default() };
        let header = Header {
            qp_type: if pending.is_xrc { QpType::XrcRecv } else { QpType::Rc },
            operation: Operation::Acknowledge(Aeth { syndrome: Syndrome::ACK, msn: 0 }),
            destination: Qpn::new(pending.destination),
            psn: Psn::new(pending.psn),
            pkey: pending.pkey,
            solicited: false,
            ack_request: false,
            migrated: false,
            srqn: Qpn::new(0),
        };
        (pending.port, path, header)
    })
}
