//! The verbs through the stock libibverbs: devices, objects and operations.

mod device_order;
mod devices;
mod loopback_ports;
mod objects;
mod operations;
mod rdma_core_suite;
mod sends;
