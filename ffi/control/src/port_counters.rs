//! The counters of a port's performance agent, by the names that the tools give them.

use borsh::{BorshDeserialize, BorshSerialize};
use serde::{Deserialize, Serialize};

macro_rules! counters {
    ($($variant:ident = $attribute:literal, $field:literal, $bits:literal, $file:expr;)*) => {
        /// The names of the variants are a part of the saved state.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(BorshSerialize, BorshDeserialize, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Counter { $($variant,)* }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Gives the attribute that has the whole counter.
            pub const fn attribute(self) -> &'static str {
                match self { $(Self::$variant => $attribute,)* }
            }

            /// Gives the name that perfquery prints.
            pub const fn field(self) -> &'static str {
                match self { $(Self::$variant => $field,)* }
            }

            /// Gives the value at which the counter stops.
            pub const fn limit(self) -> u64 {
                match self { $(Self::$variant => u64::MAX >> (64 - $bits),)* }
            }

            /// Gives its name in sysfs, if the kernel shows it.
            pub const fn file(self) -> Option<&'static str> {
                match self { $(Self::$variant => $file,)* }
            }
        }
    };
}

counters! {
    XmitData = "PortCountersExtended", "PortXmitData", 64, Some("port_xmit_data");
    RcvData = "PortCountersExtended", "PortRcvData", 64, Some("port_rcv_data");
    XmitPackets = "PortCountersExtended", "PortXmitPkts", 64, Some("port_xmit_packets");
    RcvPackets = "PortCountersExtended", "PortRcvPkts", 64, Some("port_rcv_packets");
    UnicastXmitPackets = "PortCountersExtended", "PortUnicastXmitPkts", 64, Some("unicast_xmit_packets");
    UnicastRcvPackets = "PortCountersExtended", "PortUnicastRcvPkts", 64, Some("unicast_rcv_packets");
    MulticastXmitPackets = "PortCountersExtended", "PortMulticastXmitPkts", 64, Some("multicast_xmit_packets");
    MulticastRcvPackets = "PortCountersExtended", "PortMulticastRcvPkts", 64, Some("multicast_rcv_packets");
    SymbolErrors = "PortCounters", "SymbolErrorCounter", 16, Some("symbol_error");
    LinkErrorRecoveries = "PortCounters", "LinkErrorRecoveryCounter", 8, Some("link_error_recovery");
    LinkDowned = "PortCounters", "LinkDownedCounter", 8, Some("link_downed");
    RcvErrors = "PortCounters", "PortRcvErrors", 16, Some("port_rcv_errors");
    RemotePhysicalErrors = "PortCounters", "PortRcvRemotePhysicalErrors", 16, Some("port_rcv_remote_physical_errors");
    RelayErrors = "PortCounters", "PortRcvSwitchRelayErrors", 16, Some("port_rcv_switch_relay_errors");
    XmitDiscards = "PortCounters", "PortXmitDiscards", 16, Some("port_xmit_discards");
    XmitConstraintErrors = "PortCounters", "PortXmitConstraintErrors", 8, Some("port_xmit_constraint_errors");
    RcvConstraintErrors = "PortCounters", "PortRcvConstraintErrors", 8, Some("port_rcv_constraint_errors");
    LinkIntegrityErrors = "PortCounters", "LocalLinkIntegrityErrors", 4, Some("local_link_integrity_errors");
    ExcessiveBufferOverruns = "PortCounters", "ExcessiveBufferOverrunErrors", 4, Some("excessive_buffer_overrun_errors");
    Vl15Dropped = "PortCounters", "VL15Dropped", 16, Some("VL15_dropped");
    XmitWait = "PortCounters", "PortXmitWait", 32, Some("port_xmit_wait");
    LocalPhysicalErrors = "PortRcvErrorDetails", "PortLocalPhysicalErrors", 16, None;
    MalformedPackets = "PortRcvErrorDetails", "PortMalformedPacketErrors", 16, None;
    BufferOverruns = "PortRcvErrorDetails", "PortBufferOverrunErrors", 16, None;
    DlidMappingErrors = "PortRcvErrorDetails", "PortDLIDMappingErrors", 16, None;
    VlMappingErrors = "PortRcvErrorDetails", "PortVLMappingErrors", 16, None;
    LoopingErrors = "PortRcvErrorDetails", "PortLoopingErrors", 16, None;
    InactiveDiscards = "PortXmitDiscardDetails", "PortInactiveDiscards", 16, None;
    NeighborMtuDiscards = "PortXmitDiscardDetails", "PortNeighborMTUDiscards", 16, None;
    SwitchLifetimeDiscards = "PortXmitDiscardDetails", "PortSwLifetimeLimitDiscards", 16, None;
    HoqLifetimeDiscards = "PortXmitDiscardDetails", "PortSwHOQLifetimeLimitDiscards", 16, None;
}

impl Counter {
    /// Finds a counter by its name in sysfs or in perfquery, in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        let is_it = |known: &str| known.eq_ignore_ascii_case(name);
        Self::ALL.iter().copied().find(|it| is_it(it.field()) || it.file().is_some_and(is_it))
    }

    /// Whether an Ethernet port shows it.
    pub fn is_on_ethernet(self) -> bool {
        let is_by_kind = (Self::UnicastXmitPackets..=Self::MulticastRcvPackets).contains(&self);
        self.file().is_some() && !is_by_kind
    }
}

/// What is injected into a counter. What really happens still adds to it.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize, Serialize, Deserialize,
)]
pub struct CounterFault {
    /// With `None` the counter goes on from its present value.
    pub start: Option<u64>,
    pub per_hour: u64,
}
