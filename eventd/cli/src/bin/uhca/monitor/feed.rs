//! The daemon's notices to a monitor.

use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use uhca_control::admin::AdminRequest;
use uhca_control::message::{Notice, Request};
use uhca_ipc::channel::Channel;

use crate::daemon::Daemon;
use crate::output;

pub struct Feed {
    /// The notices come while the connection lasts.
    _daemon: Daemon,
    notices: Channel,
}

impl Feed {
    /// Starting the daemon lets a monitor be there before the first program.
    pub fn open(request: AdminRequest) -> Result<Self> {
        let (mut daemon, _) = Daemon::start_and_call(&Request::ListDevices)?;
        let (notices, theirs) = Channel::pair()?;
        daemon.client.call(&Request::Attach, &[theirs.as_fd()])?;
        daemon.ask(request)?;
        Ok(Self { _daemon: daemon, notices })
    }

    /// Passes on the next notice, unless `trigger` is readable or `timeout` ends first. Breaks
    /// once the daemon or the reader of the output has left.
    pub fn wait(
        &self,
        trigger: Option<BorrowedFd>,
        timeout: Option<Duration>,
        take: impl FnOnce(Notice) -> Result<()>,
    ) -> Result<ControlFlow<()>> {
        let stdout = io::stdout();
        // Even with no flags, a pipe reports that its reader has left.
        let mut fds = vec![
            PollFd::new(self.notices.as_fd(), PollFlags::POLLIN),
            PollFd::new(stdout.as_fd(), PollFlags::empty()),
        ];
        fds.extend(trigger.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        match ppoll(&mut fds, timeout.map(Into::into), None) {
            Err(Errno::EINTR) => return Ok(ControlFlow::Continue(())),
            result => result?,
        };
        if fds[1].any() == Some(true) {
            return Ok(ControlFlow::Break(()));
        }
        match self.notices.try_receive() {
            Ok((notice, _)) => take(notice)?,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                output::note("the daemon has ended");
                return Ok(ControlFlow::Break(()));
            }
            Err(error) => return Err(error).context("cannot read the daemon's events"),
        }
        Ok(ControlFlow::Continue(()))
    }
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time).to_string()
}

pub fn timestamp_of(nanos: u64) -> String {
    timestamp(UNIX_EPOCH + Duration::from_nanos(nanos))
}
