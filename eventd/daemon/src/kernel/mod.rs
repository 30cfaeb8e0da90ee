//! The daemon's questions to the kernel's networking, and the announcements that it follows.

mod interfaces;
mod links;
mod queries;
mod reports;
mod routes;

pub use interfaces::ForeignInterfaces;
pub use links::LinkMonitor;
pub use queries::{Queries, QueryResult};
pub use routes::{Output as RouteOutput, Routes};
