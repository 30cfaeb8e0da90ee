//! What the library needs in order to live in someone else's process.

pub mod advice;
pub mod boundary;
pub mod callers;
pub mod elf;
pub mod fork;
pub mod logging;
pub mod mappings;
pub mod next;
pub mod pinning;
pub mod sanitizers;
pub mod scheduling;
mod symbols;
pub mod thread;
