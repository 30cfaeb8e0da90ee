//! Lets tests whose programs spin run one at a time.

use std::cell::RefCell;
use std::fs::File;
use std::rc::{Rc, Weak};

use nix::fcntl::{Flock, FlockArg};

use crate::build;

/// While this lives, no other test that calls [`all_cores`] runs, in this run or another.
#[must_use]
pub struct Cores {
    _lock: Rc<Flock<File>>,
}

/// Waits for this test's turn to run programs that busy-poll. A thread may ask more than once.
pub fn all_cores() -> Cores {
    thread_local!(static HELD: RefCell<Weak<Flock<File>>> = const { RefCell::new(Weak::new()) });
    HELD.with_borrow_mut(|held| {
        let lock = held.upgrade().unwrap_or_else(|| {
            let file = File::open(build::profile_dir()).expect("the build directory");
            Rc::new(Flock::lock(file, FlockArg::LockExclusive).expect("a lock on the cores"))
        });
        *held = Rc::downgrade(&lock);
        Cores { _lock: lock }
    })
}
