//! An RDMA adapter in user space.
