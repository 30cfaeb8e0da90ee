//! Netlink in, port state and events out.
