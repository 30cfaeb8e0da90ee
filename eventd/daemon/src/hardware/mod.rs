//! The devices of loaded drivers. Each has a thread for its driver, which may block.

mod calls;
mod messages;
mod node;
mod opened;
mod qp1;
mod saved;
mod service;
mod spec;
mod thread;

pub use calls::Output;
pub use node::node_spec;
pub use service::Hardware;
pub use spec::check as check_spec;
