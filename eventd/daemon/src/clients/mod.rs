//! The connections of clients, and all that is sent to them.

mod connection;
mod in_flight;
mod inventory;
mod registrations;
mod table;

pub use connection::Answer;
pub use inventory::{ask_process, processes};
pub use registrations::Registrations;
pub use table::Clients;
