use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{read, write};

use super::*;

struct Rig(Arc<EventQueue>, ReadEnd);

impl Rig {
    fn new() -> Self {
        let (queue, end) = EventQueue::for_context().unwrap();
        fcntl(&end.0, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        Self(queue, end)
    }

    fn daemon_sends(&self, element: u64, kind: EventKind, sequence: u32) {
        let record = EventRecord { element, kind: kind as u32, sequence };
        write(self.0.writer().unwrap(), record.as_bytes()).unwrap();
    }

    fn record(&self) -> Result<EventRecord, Errno> {
        let mut record = TOKEN;
        read(&self.1.0, record.as_mut_bytes()).map(|_| record)
    }

    /// The elements of all events up to the first error. No record may be without its event.
    fn drain(&self) -> (Vec<u64>, Errno) {
        let mut elements = Vec::new();
        loop {
            match self.record().and_then(|record| self.0.event_for(record)) {
                Ok(event) => elements.push(event.unwrap().element),
                Err(errno) => return (elements, errno),
            }
        }
    }
}

#[test]
fn events_of_the_daemon_and_the_provider_keep_their_order() {
    let rig = Rig::new();
    rig.daemon_sends(1, EventKind::PortErr, 0);
    rig.0.push(100, 0);
    rig.daemon_sends(2, EventKind::PortErr, 1);
    rig.0.push(200, 0);
    assert_eq!(rig.drain(), (vec![1, 100, 2, 200], Errno::EAGAIN));
}

#[test]
fn forgetting_removes_unread_events_and_counts_the_others() {
    let rig = Rig::new();
    rig.0.push(100, 0);
    rig.drain();
    rig.daemon_sends(1, EventKind::PortErr, 0);
    [100, 200, 100].into_iter().for_each(|element| rig.0.push(element, 0));
    assert_eq!((rig.0.forget(100), rig.0.forget(100)), (1, 0));
    assert_eq!(rig.drain(), (vec![1, 200], Errno::EAGAIN));
}

#[test]
fn a_reader_that_is_overtaken_still_gets_the_earlier_event() {
    let rig = Rig::new();
    rig.daemon_sends(1, EventKind::PortErr, u32::MAX);
    rig.daemon_sends(2, EventKind::PortErr, 0);
    rig.0.push(100, 0);
    let held = rig.record().unwrap();
    rig.0.forget(100);
    assert_eq!(rig.0.event_for(held).unwrap().unwrap().element, 1);
    assert_eq!(rig.drain(), (vec![2], Errno::EAGAIN));

    rig.0.push(100, 0);
    let orphan = rig.record().unwrap();
    rig.0.forget(100);
    assert_eq!(rig.0.event_for(orphan), Ok(None));
}

#[test]
fn more_events_than_the_socket_holds_all_arrive() {
    let rig = Rig::new();
    (0..100_000).for_each(|n| rig.0.push(100 + n % 2, 0));
    rig.0.forget(101);
    assert_eq!(rig.drain(), (vec![100; 50_000], Errno::EAGAIN));
}

#[test]
fn after_the_last_event_every_read_fails() {
    let rig = Rig::new();
    rig.daemon_sends(EventRecord::LAST, EventKind::DeviceFatal, 0);
    rig.0.push(100, 0);
    assert_eq!(rig.drain(), (vec![100, 0], Errno::EIO));
    rig.0.push(200, 0);
    assert_eq!(rig.0.forget(100), 1);
    (0..3).for_each(|_| assert_eq!(rig.drain(), (vec![], Errno::EIO)));
}
