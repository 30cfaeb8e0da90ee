//! The real bell, used on the model of the ring as `shm/link.rs` uses it.

use crate::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::AcqRel;

use crate::ring::{Ring, SLOTS, Writer};
use crate::stand_ins::{check, role, share};
use crate::wakeup;

/// The waker takes two steps before its fence, and each lets the sleeper take one. A sleeper that has not taken
/// both in the end must have a wake-up waiting in its doorbell.
fn race(mut sleeper: impl FnMut() -> bool, mut waker: impl FnMut() -> bool + Send + 'static) {
    let [flag, doorbell] = share([0, 0].map(AtomicU64::new));
    let other = loom::thread::spawn(move || {
        role("waker");
        for _ in 0..2 {
            assert!(waker());
            if wakeup::is_due_already(flag) {
                doorbell.fetch_add(1, AcqRel);
            }
        }
        if wakeup::is_due(flag) {
            doorbell.fetch_add(1, AcqRel);
        }
    });
    role("sleeper");
    let mut steps = 0;
    while steps < 2 {
        wakeup::ask(flag);
        if sleeper() {
            steps += 1;
            wakeup::withdraw(flag);
        } else if doorbell.swap(0, AcqRel) == 0 {
            break;
        }
    }
    other.join().unwrap();
    assert!(steps == 2 || doorbell.swap(0, AcqRel) != 0, "a wake-up was lost");
}

fn reader_sleeps(unfenced: Option<&'static str>) {
    check(unfenced, || {
        let (ring, mut writer, mut read) = (share(Ring::default()), Writer::default(), 0);
        race(|| ring.read(&mut read), move || ring.write(&mut writer));
    });
}

fn writer_sleeps(unfenced: Option<&'static str>) {
    check(unfenced, || {
        let (ring, mut writer, mut read) = (share(Ring::default()), Writer::default(), 0);
        (0..SLOTS).for_each(|_| assert!(ring.write(&mut writer)));
        race(|| ring.write(&mut writer), move || ring.read(&mut read));
    });
}

macro_rules! directions {
    ($($model:ident),+) => {$(
        mod $model {
            #[test]
            fn and_is_woken() {
                super::$model(None);
            }

            #[test]
            #[should_panic(expected = "a wake-up was lost")]
            fn for_ever_without_its_own_fence() {
                super::$model(Some("sleeper"));
            }

            #[test]
            #[should_panic(expected = "a wake-up was lost")]
            fn for_ever_without_the_other_fence() {
                super::$model(Some("waker"));
            }
        }
    )+};
}

directions!(reader_sleeps, writer_sleeps);
