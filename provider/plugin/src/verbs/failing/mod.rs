//! `uhca run --fail` and the library's part in `uhca inject sweep`.
//!
//! A call is failed where it would reach a device or the kernel, so the libraries above clean up
//! and report as they do for a real failure.

mod identity;
mod ops;
mod plan;
mod record;
mod sends;

pub use ops::wrap;
pub use plan::{add, check_alone, check_on, end_scripts, has_room, is_enabled, note_told};
pub use record::note_misuse;
