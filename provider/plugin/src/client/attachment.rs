//! What a process gives the daemon and gets from it before it can have peers or hear notices.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use nix::sys::socket::{setsockopt, sockopt};
use uhca_control::message::{Notice, Request};
use uhca_ipc::channel::Channel;
use uhca_ipc::client::{Client, Error};
use uhca_pages::directory::Directory;
use uhca_pages::doorbell::Doorbell;
use uhca_pages::shared::{Page, Rights};

use super::spare_fds::SpareFds;

pub struct Attachment {
    pub directory: Arc<Page>,
    /// Peers of this process's own user ring the first, and all others the second.
    pub doorbells: [Doorbell; 2],
    pub spare_fds: SpareFds,
    pub(super) notices: Channel,
    files: Files,
}

/// What each daemon is sent.
struct Files {
    notices: Channel,
    doorbells: [OwnedFd; 2],
}

impl Files {
    /// Returns the directory's file.
    fn attach(&self, client: &mut Client) -> Result<OwnedFd, Error> {
        let [own, others] = &self.doorbells;
        let sent: [BorrowedFd; 3] = [self.notices.as_fd(), own.as_fd(), others.as_fd()];
        client.call(&Request::Attach, &sent)?.1.pop().ok_or(Error::Unexpected)
    }
}

impl Attachment {
    pub(super) fn new(client: &mut Client) -> Result<Self, Error> {
        let (notices, daemons_end) = Channel::pair()?;
        let (own, own_file) = Doorbell::create()?;
        let (others, others_file) = Doorbell::create()?;
        let spare_fds = SpareFds::new(&own_file)?;
        let files = Files { notices: daemons_end, doorbells: [own_file, others_file] };
        let page = files.attach(client)?;
        let directory = Arc::new(Page::open(page.as_fd(), Directory::WORDS, Rights::Read)?);
        Ok(Self { directory, doorbells: [own, others], spare_fds, notices, files })
    }

    pub fn directory(&self) -> Directory<'_> {
        Directory(&self.directory)
    }

    /// Attaches to a restarted daemon.
    pub(super) fn renew(&self, client: &mut Client) -> Result<(), Error> {
        Ok(self.directory.replace(self.files.attach(client)?.as_fd())?)
    }

    /// Sends a notice to this process itself.
    pub(super) fn notify(&self, notice: &Notice) {
        let socket = &self.files.notices;
        // The last daemon may have left the socket full.
        if socket.try_send(notice, &[]).is_err() {
            let _ = setsockopt(socket, sockopt::SndBuf, &(1 << 20));
            let _ = socket.try_send(notice, &[]);
        }
    }
}
