//! The rdma-core provider plugin: all of uhca that a verbs program calls.
//!
//! [`loader`] gets the provider into libibverbs and stands in for the kernel where libibverbs goes
//! round its providers. [`verbs`] holds the entry points of the ops table.

mod adopted;
mod boundary;
mod cm;
mod datapath;
mod events;
mod fork;
mod loader;
mod logging;
mod mappings;
mod next;
mod paths;
mod pinning;
mod sanitizers;
mod session;
mod thread;
mod umad;
mod verbs;

#[global_allocator]
static HEAP: uhca_hal::heap::Heap = uhca_hal::heap::Heap;
