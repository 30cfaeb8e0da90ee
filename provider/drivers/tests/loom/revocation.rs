//! The real `Cma::access` against the real `wait_for_accessor`, on a model of the kernel.

use crate::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::Relaxed;

use crate::cma::{Cma, wait_for_accessor};
use crate::link::{ControlBlock, Words};
use crate::memory::{KERNEL, Kernel, Memory, Process};
use crate::stand_ins::{check, role, share};

/// The accessor writes to each of `regions` in turn, while the owner takes back region 0.
fn revoke(regions: &'static [usize], stops: bool, unfenced: Option<&'static str>) {
    check(unfenced, move || {
        let kernel = share(Kernel { stops, ..Kernel::default() });
        KERNEL.set(Some(kernel));
        let [own, theirs] = [(); 2].map(|()| ControlBlock(share(Words::default())));
        let validities = share([1, 1].map(AtomicU64::new));
        let accessor = loom::thread::spawn(move || {
            role("accessor");
            let cma = Cma { own, theirs, peer: Process { pid: 1, cookie: 0 }, thread: 2 };
            for &region in regions {
                cma.access((&validities[region], 1), true, region as u64, &[Memory::of(&[1])]);
            }
        });
        role("owner");
        validities[0].store(0, Relaxed);
        wait_for_accessor(own);
        kernel.memory[0].replace(2);
        accessor.join().unwrap();
        assert_eq!(kernel.memory[0].replace(0), 2);
    });
}

#[test]
fn no_store_to_a_mapping_follows_a_revocation() {
    check(None, || {
        let kernel = share(Kernel::default());
        KERNEL.set(Some(kernel));
        let [own, theirs] = [(); 2].map(|()| ControlBlock(share(Words::default())));
        let validity = share(AtomicU64::new(1));
        let accessor = loom::thread::spawn(move || {
            let cma = Cma { own, theirs, peer: Process { pid: 1, cookie: 0 }, thread: 2 };
            for _ in 0..2 {
                cma.access_mapped(|| {
                    validity.load(Relaxed) == 1 && kernel.memory[0].replace(1) == 0
                });
            }
        });
        validity.store(0, Relaxed);
        wait_for_accessor(own);
        kernel.memory[0].replace(2);
        accessor.join().unwrap();
        assert_eq!(kernel.memory[0].replace(0), 2);
    });
}

#[test]
fn no_access_follows_a_revocation() {
    revoke(&[0], false, None);
}

#[test]
fn a_stopped_accessor_need_not_be_waited_for() {
    revoke(&[0], true, None);
}

#[test]
fn a_later_access_ends_the_wait_only_after_the_earlier_one() {
    revoke(&[0, 1], false, None);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_accessor_needs_its_fence() {
    revoke(&[0], false, Some("accessor"));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_owner_needs_its_fence() {
    revoke(&[0], false, Some("owner"));
}
