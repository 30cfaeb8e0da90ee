//! Joining and leaving XRC domains.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::message::{Reply, Request};
use uhca_control::xrc::{Membership, XrcRequest};
use uhca_ipc::client::Error;
use uhca_pages::directory::Block;

use super::Session;

/// How long a call waits for the last daemon's clients to bring a domain back, and each pause.
const RESTART_WAIT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(10);

impl Session {
    /// Gives the domain, and its page unless the process is a member already. `flags` may have
    /// `O_CREAT` and `O_EXCL`.
    pub fn join_domain(
        self: &Arc<Self>,
        membership: Membership,
        flags: i32,
    ) -> Result<(Block, Option<Arc<OwnedFd>>), Errno> {
        let request = Request::Xrc(XrcRequest::Open {
            membership,
            creates: flags & libc::O_CREAT != 0,
            is_exclusive: flags & libc::O_EXCL != 0,
        });
        self.await_daemon();
        let end = Instant::now() + RESTART_WAIT;
        loop {
            let outcome = self.call_and_keep(&request, &[], |replay, reply, mut fds| {
                let Reply::Block(block) = reply else { return Err(Error::Unexpected) };
                let file = fds.pop().map(Arc::new);
                if let Some(file) = &file {
                    replay.xrc_domains.insert(block, (membership, file.clone()));
                }
                Ok((block, file))
            });
            match outcome {
                Err(error) if error.errno() == libc::EBUSY && Instant::now() < end => {
                    std::thread::sleep(PAUSE);
                }
                // Programs use these two to find out who makes the domain.
                Err(Error::Refused { errno: errno @ (libc::EAGAIN | libc::EINVAL), reason }) => {
                    log::warn!("{reason}");
                    return Err(Errno::from_raw(errno));
                }
                outcome => return outcome.map_err(super::report),
            }
        }
    }

    pub fn leave_domain(&self, domain: Block) {
        let request = Request::Xrc(XrcRequest::Leave { domain });
        self.give_up(&request, |replay| drop(replay.xrc_domains.remove(&domain)));
    }
}
