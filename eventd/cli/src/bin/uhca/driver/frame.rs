//! The frames of the checks. They are real packets, since a device may steer by their headers.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, bail};
use uhca_driver_host::sys::uhca_address;
use uhca_wire::{Deth, Gid, Header, Operation, Path, Psn, QpType, Qpn, frame};

use super::device::PORT;

pub type Frame = Vec<u8>;

/// The way from one port to a QP or a group.
#[derive(Clone, Copy)]
pub struct Route {
    pub path: Path,
    pub qpn: Qpn,
}

impl Route {
    pub fn address(&self) -> uhca_address {
        uhca_driver_host::address(PORT, &self.path, self.qpn)
    }

    pub fn with_qpn(self, qpn: u32) -> Self {
        Self { qpn: Qpn::new(qpn), ..self }
    }

    pub fn with_gid(mut self, gid: Gid) -> Self {
        self.path.dgid = gid;
        self
    }

    pub fn with_lid(mut self, lid: u16) -> Self {
        self.path.lrh.iter_mut().for_each(|lrh| lrh.dlid = lid);
        self
    }

    /// Makes a frame that is like no other, with its number as its PSN.
    pub fn frame(&self, payload_len: usize) -> Frame {
        static MADE: AtomicU32 = AtomicU32::new(1);
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let deth = Deth { qkey: 0x1111_1111, source: Qpn::new(1) };
        let header = Header {
            qp_type: QpType::Ud,
            operation: Operation::Datagram { deth, immediate: None },
            destination: self.qpn,
            psn: Psn::new(number),
            pkey: 0xffff,
            solicited: false,
            ack_request: false,
            migrated: false,
            srqn: Qpn::new(0),
        };
        let mut payload = vec![0; payload_len];
        fastrand::Rng::with_seed(number.into()).fill(&mut payload);
        frame::build(&self.path, &header, &payload)
    }

    pub fn frames(&self, count: usize, payload_len: usize) -> Vec<Frame> {
        (0..count).map(|_| self.frame(payload_len)).collect()
    }
}

/// Says how a frame that has arrived differs from `due[index]`.
pub fn compare(arrived: &Frame, due: &[Frame], index: usize) -> Result<()> {
    let Some(wanted) = due.get(index) else {
        bail!("a frame of {} bytes arrives, and none is due", arrived.len());
    };
    if arrived == wanted {
        return Ok(());
    }
    let (number, count) = (index + 1, due.len());
    if let Some(other) = due.iter().position(|it| it == arrived) {
        bail!("frame {} of {count} arrives where frame {number} is due", other + 1);
    }
    match arrived.iter().zip(wanted).position(|(a, b)| a != b) {
        Some(at) => bail!(
            "where frame {number} of {count} is due, with {} bytes, one arrives that differs \
             from byte {at} on",
            wanted.len()
        ),
        None => bail!("a frame of {} bytes arrives with {}", wanted.len(), arrived.len()),
    }
}
