//! The specification's names for classes, methods, attributes and statuses.

use uhca_wire::mad::{Mad, class};

type Names = [(u16, &'static str)];

const CLASSES: &Names = &[
    (0x01, "Subn"),
    (0x81, "SubnDR"),
    (0x03, "SubnAdm"),
    (0x04, "Perf"),
    (0x05, "BM"),
    (0x06, "DevMgt"),
    (0x07, "ComMgt"),
    (0x08, "SNMP"),
    (0x21, "CC"),
];
const METHODS: &Names = &[
    (0x01, "Get"),
    (0x02, "Set"),
    (0x81, "GetResp"),
    (0x03, "Send"),
    (0x05, "Trap"),
    (0x06, "Report"),
    (0x86, "ReportResp"),
    (0x07, "TrapRepress"),
];
const SA_METHODS: &Names = &[
    (0x12, "GetTable"),
    (0x92, "GetTableResp"),
    (0x13, "GetTraceTable"),
    (0x14, "GetMulti"),
    (0x94, "GetMultiResp"),
    (0x15, "Delete"),
    (0x95, "DeleteResp"),
];
const ATTRIBUTES: &Names = &[(0x01, "ClassPortInfo"), (0x02, "Notice"), (0x03, "InformInfo")];
const SUBNET_ATTRIBUTES: &Names = &[
    (0x10, "NodeDescription"),
    (0x11, "NodeInfo"),
    (0x12, "SwitchInfo"),
    (0x14, "GUIDInfo"),
    (0x15, "PortInfo"),
    (0x16, "P_KeyTable"),
    (0x17, "SLtoVLMappingTable"),
    (0x18, "VLArbitrationTable"),
    (0x19, "LinearForwardingTable"),
    (0x1a, "RandomForwardingTable"),
    (0x1b, "MulticastForwardingTable"),
    (0x20, "SMInfo"),
    (0x30, "VendorDiag"),
    (0x31, "LedInfo"),
    (0x33, "PortInfoExtended"),
    (0xff90, "MlnxExtPortInfo"),
];
const SA_ATTRIBUTES: &Names = &[
    (0x11, "NodeRecord"),
    (0x12, "PortInfoRecord"),
    (0x13, "SLtoVLMappingTableRecord"),
    (0x14, "SwitchInfoRecord"),
    (0x15, "LinearForwardingTableRecord"),
    (0x17, "MulticastForwardingTableRecord"),
    (0x18, "SMInfoRecord"),
    (0x20, "LinkRecord"),
    (0x30, "GuidInfoRecord"),
    (0x31, "ServiceRecord"),
    (0x33, "P_KeyTableRecord"),
    (0x35, "PathRecord"),
    (0x36, "VLArbitrationTableRecord"),
    (0x38, "MCMemberRecord"),
    (0x39, "TraceRecord"),
    (0x3a, "MultiPathRecord"),
    (0x3b, "ServiceAssociationRecord"),
    (0xf3, "InformInfoRecord"),
];
const PERFORMANCE_ATTRIBUTES: &Names = &[
    (0x10, "PortSamplesControl"),
    (0x11, "PortSamplesResult"),
    (0x12, "PortCounters"),
    (0x1d, "PortCountersExtended"),
    (0x36, "PortXmitDataSL"),
    (0x37, "PortRcvDataSL"),
];
const CM_ATTRIBUTES: &Names = &[
    (0x10, "REQ"),
    (0x11, "MRA"),
    (0x12, "REJ"),
    (0x13, "REP"),
    (0x14, "RTU"),
    (0x15, "DREQ"),
    (0x16, "DREP"),
    (0x17, "SIDR_REQ"),
    (0x18, "SIDR_REP"),
    (0x19, "LAP"),
    (0x1a, "APR"),
];
const STATUSES: &Names = &[
    (0x01, "busy"),
    (0x02, "redirect"),
    (0x04, "unsupported version"),
    (0x08, "unsupported method"),
    (0x0c, "unsupported attribute"),
    (0x1c, "invalid value"),
];
const SA_STATUSES: &Names = &[
    (0x100, "no resources"),
    (0x200, "invalid request"),
    (0x300, "no records"),
    (0x400, "too many records"),
    (0x500, "invalid GID"),
    (0x600, "insufficient components"),
    (0x700, "denied"),
];
const RMPP_TYPES: &Names = &[(1, "DATA"), (2, "ACK"), (3, "STOP"), (4, "ABORT")];

pub fn class(mad: &Mad) -> String {
    name(&[CLASSES], mad.class().into())
}

pub fn method(mad: &Mad) -> String {
    name(&[METHODS, of_sa(mad, SA_METHODS)], mad.method().into())
}

pub fn attribute(mad: &Mad) -> String {
    let own = match mad.class() {
        class::SUBNET | class::SUBNET_DIRECTED => SUBNET_ATTRIBUTES,
        class::PERFORMANCE => PERFORMANCE_ATTRIBUTES,
        class::CONNECTION => CM_ATTRIBUTES,
        _ => of_sa(mad, SA_ATTRIBUTES),
    };
    name(&[ATTRIBUTES, own], mad.attribute())
}

/// `None` for success.
pub fn status(mad: &Mad) -> Option<String> {
    (mad.status() != 0).then(|| name(&[STATUSES, of_sa(mad, SA_STATUSES)], mad.status()))
}

pub fn rmpp_type(kind: u8) -> String {
    name(&[RMPP_TYPES], kind.into())
}

fn of_sa(mad: &Mad, names: &'static Names) -> &'static Names {
    if mad.class() == class::ADMINISTRATION { names } else { &[] }
}

/// The number in hex, if it has no name.
fn name(tables: &[&Names], number: u16) -> String {
    let found = tables.iter().copied().flatten().find(|it| it.0 == number);
    found.map_or_else(|| format!("{number:#04x}"), |it| it.1.to_owned())
}
