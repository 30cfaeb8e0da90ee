//! Why a verb is refused.

use uhca_sys::heap::OutOfMemory;

/// Each variant stands for one error number, and carries the reason for the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// EINVAL
    #[error("{0}")]
    Invalid(&'static str),
    /// ENOMEM
    #[error("{0}")]
    Full(&'static str),
    /// EOPNOTSUPP
    #[error("{0}")]
    Unsupported(&'static str),
    /// EBUSY
    #[error("{0}")]
    Busy(&'static str),
}

impl From<OutOfMemory> for Error {
    fn from(_: OutOfMemory) -> Self {
        Self::Full("out of memory")
    }
}

impl Error {
    /// [`Self::Invalid`] unless `condition` holds.
    #[inline]
    pub fn check(condition: bool, otherwise: &'static str) -> Result<(), Self> {
        if condition { Ok(()) } else { Err(Self::Invalid(otherwise)) }
    }
}
