//! The faults of `uhca inject qp`, `cq` and `connection`, and what chooses their objects.

use std::net::IpAddr;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_pages::device::DeviceId;

use crate::failure::Call;

/// An object must match all that is given.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Selector {
    pub device: DeviceId,
    pub port: Option<u8>,
    pub pid: Option<u32>,
    /// The kernel keeps so much of a command's name. It is padded with zeros.
    pub comm: Option<[u8; 15]>,
    pub qpn: Option<u32>,
    /// A GID is given as an IPv6 address.
    pub peer: Option<IpAddr>,
    /// The most objects, or attempts to connect, that the fault is for.
    pub count: u32,
}

impl Selector {
    /// Cuts a command's name short as the kernel does.
    pub fn comm_of(name: &[u8]) -> [u8; 15] {
        std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
    }

    /// `comm` is called only if the selector has a name.
    pub fn has_process(&self, pid: u32, comm: impl FnOnce() -> Vec<u8>) -> bool {
        self.pid.is_none_or(|wanted| wanted == pid)
            && self.comm.is_none_or(|wanted| wanted == Self::comm_of(&comm()))
    }

    /// Whether a QP or a connection on the device matches. Its peer may have several addresses.
    pub fn has_end(&self, port: Option<u8>, qpn: u32, peer: &[IpAddr]) -> bool {
        let is_peer = |it: IpAddr| peer.iter().any(|own| own.to_canonical() == it.to_canonical());
        (self.port.is_none() || self.port == port)
            && self.qpn.is_none_or(|wanted| wanted == qpn)
            && self.peer.is_none_or(is_peer)
    }
}

/// What a process does to its own objects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum ObjectFault {
    QpError,
    /// The fields are those of [`PacketFaults`](uhca_pages::faults::PacketFaults). No loss and no
    /// delay clear the faults.
    QpPackets {
        loss: u32,
        delay_micros: u32,
        seed: u64,
    },
    /// Without a handle it is for the CQs of the QPs that match, or for all if the selector names
    /// only processes.
    CqOverrun {
        handle: Option<u32>,
    },
    /// The process's `nth` such call from now fails.
    Call {
        call: Call,
        errno: i32,
        nth: u64,
    },
    /// Its `nth` send request from now ends with the [`SendStatus`](crate::failure::SendStatus) of
    /// this number.
    Completion {
        status: Option<u8>,
        nth: u64,
    },
}

/// The objects of one process that an [`ObjectFault`] is for.
#[derive(Debug, Clone, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Affected {
    pub count: u32,
    /// These are the numbers of the first [`Self::MAX_NAMED`] QPs or CQs.
    pub numbers: Vec<u32>,
}

impl Affected {
    pub const MAX_NAMED: usize = 8;

    pub fn of(mut numbers: Vec<u32>) -> Self {
        let count = numbers.len() as u32;
        numbers.truncate(Self::MAX_NAMED);
        Self { count, numbers }
    }
}

/// How an `rdma_connect` or an `rdma_accept` ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum AttemptFault {
    /// The number is the REJ's reason.
    Reject(u16),
    Timeout,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum ConnectionFault {
    /// The next attempts that match fail.
    Arm(AttemptFault),
    /// Ends the armed faults on the selector's device or port.
    Clear,
    /// Ends established connections.
    Cut,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all() -> Selector {
        let device = DeviceId(1);
        Selector { device, port: None, pid: None, comm: None, qpn: None, peer: None, count: 1 }
    }

    #[test]
    fn a_long_name_matches_what_the_kernel_keeps_of_it() {
        let selector = Selector { comm: Some(Selector::comm_of(b"ibv_srq_pingpong")), ..all() };
        assert!(selector.has_process(1, || b"ibv_srq_pingpon".into()));
        assert!(!selector.has_process(1, || b"ibv_srq".into()));
    }

    #[test]
    fn an_ipv4_address_matches_its_gid() {
        let selector = Selector { peer: "192.0.2.1".parse().ok(), ..all() };
        let has = |gid: &str| selector.has_end(None, 2, &[gid.parse().unwrap()]);
        assert!(has("::ffff:192.0.2.1") && !has("::ffff:192.0.2.2"));
        assert!(!selector.has_end(None, 2, &[]));
    }
}
