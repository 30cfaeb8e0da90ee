//! What a daemon leaves for the next.
//!
//! Each service has a log in the runtime directory: a snapshot, and the changes since. A service
//! joins by implementing [`Persistent`]. The [`Store`] does all reading and writing.

mod file;
mod log;
mod migrate;
mod persistent;
mod store;
mod table;
#[cfg(test)]
mod tests;

pub use file::{check_version, json_line};
pub use persistent::{Changes, LogFile, Persistent, RECONNECT_GRACE};
pub use store::Store;
pub use table::{Row, Table};
