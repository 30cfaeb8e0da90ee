//! Stand-ins for the kernel.

mod adopted;
mod cm;
mod libc_calls;
mod loader;
mod netlink;
mod paths;
mod umad;
mod visible;
