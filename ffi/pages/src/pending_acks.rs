//! The ACKs that the daemon sends, on the wire or by a driver, for an endpoint whose process has ended.
//!
//! An RDMA write must land before its ACK leaves, and the program may see it and exit in between.
//! So the endpoint notes the ACK here first, and removes it once it has sent it itself.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::device::DevicePort;

const ENTRY_WORDS: usize = 7;

/// An ACK of an RC QP, or of an XRC receive QP.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PendingAck {
    pub port: DevicePort,
    /// The SLID and the DLID are 0 on Ethernet, as the GIDs are on InfiniBand without a GRH.
    pub lids: [u16; 2],
    pub sl: u8,
    pub pkey: u16,
    pub sgid: [u8; 16],
    pub dgid: [u8; 16],
    pub destination: u32,
    pub psn: u32,
    pub is_xrc: bool,
}

/// A view of an endpoint's list. The endpoint writes it and the daemon reads.
#[derive(Clone, Copy)]
pub struct PendingAcks<'a>(pub &'a [AtomicU64]);

impl PendingAcks<'_> {
    /// The list has room for an ACK to every packet in one batch from a socket.
    pub const MOST: usize = 1024;
    pub const WORDS: usize = 1 + Self::MOST * ENTRY_WORDS;

    #[inline]
    pub fn count(self) -> usize {
        (self.0[0].load(Ordering::Acquire) as usize).min(Self::MOST)
    }

    #[inline]
    pub fn truncate(self, count: usize) {
        self.0[0].store(count as u64, Ordering::Release);
    }

    /// Adds an ACK, unless the list is full.
    pub fn push(self, ack: PendingAck) {
        let PendingAck { port, lids, sl, pkey, sgid, dgid, destination, psn, is_xrc } = ack;
        let index = self.count();
        if index == Self::MOST {
            return;
        }
        let [sgid, dgid] = [sgid, dgid].map(u128::from_be_bytes);
        let values = [
            port.to_word(),
            u64::from(is_xrc) << 63 | u64::from(destination) << 32 | u64::from(psn),
            (sgid >> 64) as u64,
            sgid as u64,
            (dgid >> 64) as u64,
            dgid as u64,
            [lids[0], lids[1], sl.into(), pkey]
                .into_iter()
                .fold(0, |all, it| all << 16 | u64::from(it)),
        ];
        for (word, value) in self.0[1 + index * ENTRY_WORDS..].iter().zip(values) {
            word.store(value, Ordering::Relaxed);
        }
        self.truncate(index + 1);
    }

    pub fn get(self, index: usize) -> PendingAck {
        let word = |at: usize| self.0[1 + index * ENTRY_WORDS + at].load(Ordering::Relaxed);
        let gid = |at| (u128::from(word(at)) << 64 | u128::from(word(at + 1))).to_be_bytes();
        let [slid, dlid, sl, pkey] = [48, 32, 16, 0].map(|shift| (word(6) >> shift) as u16);
        PendingAck {
            port: DevicePort::from_word(word(0)),
            lids: [slid, dlid],
            sl: sl as u8,
            pkey,
            destination: (word(1) >> 32) as u32 & 0xff_ffff,
            is_xrc: word(1) >> 63 != 0,
            psn: word(1) as u32,
            sgid: gid(2),
            dgid: gid(4),
        }
    }
}
