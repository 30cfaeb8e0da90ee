//! File descriptors that are kept for making a link, which needs them only for a moment.
//!
//! So a program that has used up its own still gets new peers, as it would on hardware.

use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd};
use std::sync::Mutex;

use crate::process::fork::{Identity, identity, lock};

/// A link's page, and the peer's doorbell.
const COUNT: usize = 2;

pub struct SpareFds {
    /// The spares are duplicates of this file.
    original: OwnedFd,
    identity: Option<Identity>,
    spares: Mutex<Vec<OwnedFd>>,
}

impl SpareFds {
    /// `file` must have an inode of its own.
    pub fn new(file: impl AsFd) -> std::io::Result<Self> {
        let original = file.as_fd().try_clone_to_owned()?;
        let spares = (0..COUNT).map(|_| original.try_clone()).collect::<Result<_, _>>()?;
        Ok(Self { identity: identity(original.as_raw_fd()), original, spares: Mutex::new(spares) })
    }

    /// False once the program has closed descriptors that are not its own.
    pub fn is_intact(&self) -> bool {
        identity(self.original.as_raw_fd()) == self.identity
    }

    /// Runs `action` with the numbers free. It must leave no file open.
    pub fn with_room<T>(&self, action: impl FnOnce() -> T) -> T {
        let mut spares = lock(&self.spares);
        for spare in spares.drain(..) {
            if identity(spare.as_raw_fd()) != self.identity {
                let _ = spare.into_raw_fd();
            }
        }
        let result = action();
        if self.is_intact() {
            spares.extend((0..COUNT).map_while(|_| self.original.try_clone().ok()));
        }
        result
    }
}
