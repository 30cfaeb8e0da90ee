//! Failures on demand: what `uhca run --fail` and `uhca inject sweep` tell the library.

mod calls;
pub mod record;
mod spec;

pub use calls::{Call, NamedErrno, SendStatus};
pub use spec::{Effect, Failure, plain_name};
