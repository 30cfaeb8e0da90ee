//! Device memory, null regions, and regions on a descriptor.
