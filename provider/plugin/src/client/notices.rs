//! The thread that hands the daemon's notices to the layers above.

use std::any::Any;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Shutdown, shutdown};
use uhca_control::message::Notice;

use super::attachment::Attachment;
use crate::process::fork::{Identity, Origin, identity, lock};
use crate::process::thread::Thread;
use crate::process::{boundary, scheduling};

/// How soon a notice is looked at again if there was no file descriptor or memory for it.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(10);

/// What a layer keeps for as long as a session lasts.
pub trait Subscriber: Any + Send + Sync {
    /// Subscribers hear a notice in the order in which they were added. This may call the daemon.
    /// If it fails for want of descriptors or memory, all hear the notice again later.
    fn on_notice(&self, notice: &Notice, fds: &[OwnedFd]) -> io::Result<()>;

    /// The session is ending, and no notice follows.
    fn on_end(&self) {}
}

#[derive(Default)]
pub(super) struct Subscribers(Mutex<Vec<Arc<dyn Subscriber>>>);

impl Subscribers {
    pub fn get_or_add<T: Subscriber>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let mut all = lock(&self.0);
        let known =
            all.iter().find_map(|it| (it.clone() as Arc<dyn Any + Send + Sync>).downcast().ok());
        known.unwrap_or_else(|| {
            let new = Arc::new(make());
            all.push(new.clone());
            new
        })
    }

    fn tell(&self, notice: &Notice, fds: &[OwnedFd]) -> io::Result<()> {
        let mut each = (0..).map_while(|index| lock(&self.0).get(index).cloned());
        each.try_for_each(|subscriber: Arc<dyn Subscriber>| subscriber.on_notice(notice, fds))
    }

    pub fn end(&self) {
        let all = std::mem::take(&mut *lock(&self.0));
        for subscriber in all.iter() {
            subscriber.on_end();
        }
    }
}

struct Reader {
    /// The attachment and the identity of its socket, or `None` if the attachment has failed.
    source: OnceLock<Option<(Arc<Attachment>, Option<Identity>)>>,
    subscribers: Arc<Subscribers>,
    origin: Origin,
    is_ending: AtomicBool,
}

/// The thread, which ends with this value.
pub(super) struct NoticeThread {
    reader: Arc<Reader>,
    thread: Option<Thread>,
}

impl NoticeThread {
    /// The thread starts before the attachment is made, since that cannot be taken back.
    pub fn spawn(subscribers: Arc<Subscribers>) -> io::Result<Self> {
        let reader = Arc::new(Reader {
            source: OnceLock::new(),
            subscribers,
            origin: Origin::here(),
            is_ending: AtomicBool::new(false),
        });
        let own = reader.clone();
        let thread = Thread::spawn("uhca-notices", move || {
            let Some((attachment, socket)) = own.source.wait() else { return };
            scheduling::ask_for_short_slices();
            while boundary::guard(|| own.turn(attachment, *socket)) != Err(Errno::EBADF) {}
        })?;
        Ok(Self { reader, thread: Some(thread) })
    }

    pub fn start(&self, attachment: Arc<Attachment>) {
        let socket = identity(attachment.notices.as_fd().as_raw_fd());
        self.reader.source.get_or_init(|| Some((attachment, socket)));
    }
}

impl Drop for NoticeThread {
    fn drop(&mut self) {
        self.reader.is_ending.store(true, Ordering::Release);
        if let Some((attachment, _)) = self.reader.source.get_or_init(|| None) {
            let _ = shutdown(attachment.notices.as_fd().as_raw_fd(), Shutdown::Both);
        }
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}

impl Reader {
    /// Waits for one notice, and hands it on. EBADF ends the thread.
    fn turn(&self, attachment: &Attachment, known: Option<Identity>) -> nix::Result<()> {
        let socket = &attachment.notices;
        if poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).is_err() {
            std::thread::sleep(SHORTAGE_PAUSE);
        }
        // The program may have closed the socket, and opened a file of its own under that number.
        if self.is_ending.load(Ordering::Acquire)
            || self.origin.is_inherited()
            || identity(socket.as_fd().as_raw_fd()) != known
        {
            return Err(Errno::EBADF);
        }
        // The notice stays in the socket until its files have been put to use. One that makes a
        // subscriber panic is dropped.
        let hand_on = || {
            let (notice, fds) = socket.try_peek()?;
            boundary::guard(|| Ok(self.subscribers.tell(&notice, &fds))).unwrap_or(Ok(()))
        };
        let outcome = match hand_on() {
            Err(error) if is_shortage(&error) => attachment.spare_fds.with_room(hand_on),
            outcome => outcome,
        };
        match outcome {
            Ok(()) => socket.skip(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) if is_shortage(&error) => {
                log::debug!("a peer's link has to wait: {error}");
                std::thread::sleep(SHORTAGE_PAUSE);
            }
            Err(error) => {
                log::info!("no more notices ({error}); established connections go on");
                return Err(Errno::EBADF);
            }
        }
        Ok(())
    }
}

pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}
