//! The rdma-core provider plugin: all of uhca that runs inside a program.
//!
//! Each layer uses only those that are listed before it:
//!
//! 1. [`process`] makes the library a good guest: threads, forks, panics and pinned memory.
//! 2. [`client`] is the connection to the daemon.
//! 3. [`runtime`] joins engines to a driver's queues, and keeps them moving.
//! 4. [`drivers`] has the built-in drivers.
//! 5. [`verbs`] is the ops table.
//! 6. [`shim`] stands in for the kernel where libibverbs, librdmacm and libibumad call it.

#![deny(unsafe_code)]

mod client;
mod drivers;
mod process;
mod runtime;
mod shim;
mod verbs;

#[global_allocator]
static HEAP: uhca_sys::heap::Heap = uhca_sys::heap::Heap;
