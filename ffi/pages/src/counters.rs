//! The page in which an endpoint counts its traffic, port by port.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::device::{DeviceId, DevicePort};
use crate::flows::FlowTable;
use crate::pending_acks::PendingAcks;

macro_rules! counters {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// What is counted for each port.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Counter { $($(#[$doc])* $variant,)* }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name that users see.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

counters! {
    TxPackets = "tx_packets",
    /// Payload only, as is `RxBytes`.
    TxBytes = "tx_bytes",
    RxPackets = "rx_packets",
    RxBytes = "rx_bytes",
    /// Times that a requester went back to send packets again, for any reason.
    Retries = "retries",
    AckTimeouts = "ack_timeouts",
    DuplicateRequests = "duplicate_requests",
    OutOfSequence = "out_of_sequence",
    SequenceNaksReceived = "sequence_naks_received",
    RnrNaksSent = "rnr_naks_sent",
    RnrNaksReceived = "rnr_naks_received",
    RetryExceeded = "retry_exceeded",
    RnrRetryExceeded = "rnr_retry_exceeded",
    /// A local scatter-gather entry or a window bind failed its check.
    LocalProtectionErrors = "local_protection_errors",
    LocalLengthErrors = "local_length_errors",
    /// This side refused a peer's access to memory.
    RemoteAccessErrors = "remote_access_errors",
    /// This side refused a peer's request as malformed or not allowed.
    InvalidRequests = "invalid_requests",
    /// A peer refused a request of this side, or answered it wrongly.
    RequestsRefused = "requests_refused",
    CqOverruns = "cq_overruns",
    DroppedPortDown = "dropped_port_down",
    DroppedNoRoute = "dropped_no_route",
    /// An unreliable message found no receive request.
    DroppedNoReceive = "dropped_no_receive",
    /// No such QP, or one whose state or type does not take the packet.
    DroppedUnknownQp = "dropped_unknown_qp",
    DroppedWrongAddress = "dropped_wrong_address",
    DroppedBadPkey = "dropped_bad_pkey",
    DroppedBadQkey = "dropped_bad_qkey",
    DroppedMalformed = "dropped_malformed",
    DroppedBadIcrc = "dropped_bad_icrc",
    /// Packets that `uhca inject packets` dropped, sent twice, held back and damaged.
    InjectedLosses = "injected_losses",
    InjectedDuplicates = "injected_duplicates",
    InjectedReorders = "injected_reorders",
    InjectedCorruptions = "injected_corruptions",
    /// Congestion notification packets. They change no rate.
    CnpsIgnored = "rp_cnp_ignored",
}

pub const ROW_WORDS: usize = 64;
const _: () = assert!(Counter::ALL.len() < ROW_WORDS);

/// A view of an endpoint's counters. The endpoint writes them and the daemon reads.
#[derive(Clone, Copy)]
pub struct CounterPage<'a>(pub &'a [AtomicU64]);

impl<'a> CounterPage<'a> {
    /// How many ports one endpoint can use.
    pub const ROWS: usize = 1023;
    const FLOWS: usize = (1 + Self::ROWS) * ROW_WORDS;
    const PENDING_ACKS: usize = Self::FLOWS + FlowTable::WORDS;
    pub const WORDS: usize = Self::PENDING_ACKS + PendingAcks::WORDS;

    #[inline]
    pub fn flows(self) -> FlowTable<'a> {
        FlowTable(&self.0[Self::FLOWS..Self::PENDING_ACKS])
    }

    #[inline]
    pub fn pending_acks(self) -> PendingAcks<'a> {
        PendingAcks(&self.0[Self::PENDING_ACKS..Self::WORDS])
    }

    #[inline(always)]
    pub fn row(self, index: usize) -> CounterRow<'a> {
        CounterRow(&self.0.as_chunks().0[1 + index])
    }

    /// The rows in use, which are the first ones, each with its device and port.
    pub fn rows(self) -> impl Iterator<Item = (DeviceId, u8, CounterRow<'a>)> {
        (0..Self::ROWS).map(move |index| self.row(index)).map_while(|row| {
            let label = row.0[0].load(Ordering::Acquire);
            (label != 0).then_some((row.port().device, label as u8, row))
        })
    }
}

/// The counters of one port.
#[derive(Clone, Copy)]
pub struct CounterRow<'a>(pub &'a [AtomicU64; ROW_WORDS]);

impl CounterRow<'_> {
    pub fn label(self, port: DevicePort) {
        self.0[0].store(port.to_word(), Ordering::Release);
    }

    pub fn port(self) -> DevicePort {
        DevicePort::from_word(self.0[0].load(Ordering::Relaxed))
    }

    /// A row has one writer at a time, so this needs no locked instruction.
    #[inline]
    pub fn add(self, counter: Counter, amount: u64) {
        let word = &self.0[1 + counter as usize];
        word.store(word.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Relaxed);
    }

    pub fn get(self, counter: Counter) -> u64 {
        self.0[1 + counter as usize].load(Ordering::Relaxed)
    }
}
