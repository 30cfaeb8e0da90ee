//! The real `Reach::access` against the real `wait_out`, on a model of the kernel.

use crate::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::Relaxed;

use crate::link::{Desk, Words};
use crate::memory::{KERNEL, Kernel, Memory, Process};
use crate::reach::{Reach, wait_out};
use crate::stand_ins::{check, role, share};

/// The accessor writes to each of `regions` in turn, while the owner takes back region 0.
fn retract(regions: &'static [usize], stops: bool, unfenced: Option<&'static str>) {
    check(unfenced, move || {
        let kernel = share(Kernel { stops, ..Kernel::default() });
        KERNEL.set(Some(kernel));
        let [own, theirs] = [(); 2].map(|()| Desk(share(Words::default())));
        let permits = share([1, 1].map(AtomicU64::new));
        let accessor = loom::thread::spawn(move || {
            role("accessor");
            let reach = Reach { own, theirs, peer: Process { pid: 1, mark: 0 }, thread: 2 };
            for &region in regions {
                reach.access((&permits[region], 1), true, region as u64, &[Memory::of(&[1])]);
            }
        });
        role("owner");
        permits[0].store(0, Relaxed);
        wait_out(own);
        kernel.memory[0].replace(2);
        accessor.join().unwrap();
        assert_eq!(kernel.memory[0].replace(0), 2);
    });
}

#[test]
fn no_access_follows_a_retraction() {
    retract(&[0], false, None);
}

#[test]
fn a_stopped_accessor_need_not_be_waited_for() {
    retract(&[0], true, None);
}

#[test]
fn a_later_access_ends_the_wait_only_after_the_earlier_one() {
    retract(&[0, 1], false, None);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_accessor_needs_its_fence() {
    retract(&[0], false, Some("accessor"));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_owner_needs_its_fence() {
    retract(&[0], false, Some("owner"));
}
