//! The verbs through the stock libibverbs: devices, objects and operations.

mod device_order;
mod devices;
mod loopback_ports;
mod migration;
mod objects;
mod operations;
mod pacing;
mod rdma_core_suite;
mod sends;
mod xrc;
