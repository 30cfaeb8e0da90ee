//! The rdma-core provider plugin.
