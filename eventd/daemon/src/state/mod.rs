//! What a daemon leaves for the next, and the return of the clients of the last.

pub mod file;
pub mod format;

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::device::DeviceId;
use uhca_control::message::{Notice, Reply};
use uhca_control::restart::{Incarnation, RestartRequest};

use self::format::{State, VERSION};
use crate::client_fd::{ClientFd, exactly};
use crate::connection::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::requests::Answer;
use crate::server::Daemon;

/// How many restarts a stopped process may sleep through.
const INCARNATIONS: usize = 64;
/// How long the blocks of the last daemon's clients are shown as theirs, if they do not return.
pub const GRACE: Duration = Duration::from_secs(60);

pub struct Keeper {
    pub dir: PathBuf,
    /// What the file holds.
    saved: State,
    incarnations: Vec<u64>,
    /// Whether the file may be out of date.
    pub is_stale: bool,
    pub grace_ends: Option<Instant>,
}

impl Keeper {
    pub fn open(dir: &Path) -> Self {
        let saved = State::load(dir);
        let own = RandomState::new().hash_one(0);
        let earlier = saved.incarnations.iter().copied();
        let incarnations = std::iter::once(own).chain(earlier).take(INCARNATIONS).collect();
        let grace_ends = (!saved.blocks.is_empty()).then(|| Instant::now() + GRACE);
        Self { dir: dir.to_owned(), saved, incarnations, is_stale: true, grace_ends }
    }

    /// What the last daemon left, until the first save.
    pub fn inherited(&self) -> &State {
        &self.saved
    }
}

impl Daemon {
    /// Writes the state file if it is out of date. A reply is sent only after this.
    pub(crate) fn save_state(&mut self) {
        self.keeper.is_stale |= std::mem::take(&mut self.wire.has_changed);
        if !(std::mem::take(&mut self.keeper.is_stale) | self.endpoints.take_blocks_changed()) {
            return;
        }
        let is_configured =
            |id: DeviceId| self.config.as_ref().is_some_and(|file| file.has_made(id));
        let state = State {
            version: VERSION,
            incarnations: self.keeper.incarnations.clone(),
            stays: !self.lifetime.holds().is_empty(),
            holds: self.lifetime.holds(),
            blocks: self.endpoints.saved_blocks(|id| Some(self.connections.get(&id)?.user)),
            socket_groups: self.wire.saved(),
            ..self.devices.saved(is_configured)
        };
        if state != self.keeper.saved {
            match state.save(&self.keeper.dir) {
                Ok(()) => self.keeper.saved = state,
                Err(error) => tracing::warn!("cannot save the state for a restart: {error}"),
            }
        }
    }

    pub(crate) fn end_grace(&mut self, now: Instant) {
        if self.keeper.grace_ends.take_if(|time| *time <= now).is_some() {
            self.endpoints.end_grace();
            self.steer();
        }
    }

    pub(crate) fn welcome_back(
        &mut self,
        id: ConnectionId,
        request: RestartRequest,
        fds: Vec<ClientFd>,
    ) -> Result<Answer> {
        match request {
            RestartRequest::Greet { last } => {
                let (own, earlier) = self.keeper.incarnations.split_at(1);
                if last.is_some_and(|last| !earlier.contains(&last.0)) {
                    return Err(Refusal::new(
                        Errno::ESTALE,
                        "this daemon did not take over from that one",
                    ));
                }
                return Ok((Reply::Incarnation(Incarnation(own[0])), None));
            }
            RestartRequest::Page { device } => {
                self.extend_reach_to_page(device);
                let page = self.devices.get_mut(device)?.page_fd().try_clone_to_owned();
                return Ok((Reply::Done, Some(page.map_err(Refusal::failed("share a page"))?)));
            }
            RestartRequest::ReopenContext { context, device, told } => {
                let [socket] = exactly(fds)?;
                self.devices.get_mut(device)?;
                self.open_context(id, context, device, socket)?;
                self.devices.get_mut(device)?.catch_up((id, context), &told);
            }
            RestartRequest::ReclaimBlock { endpoint, block } => {
                let user = self.connection(id).user;
                self.endpoints.reclaim_block(id, user, endpoint, block)?;
                self.steer();
            }
            RestartRequest::KeepSockets(what) => {
                return Ok((Reply::Done, Some(self.share_vault(id, what)?)));
            }
            RestartRequest::ReturnSockets => {
                let [vault] = exactly(fds)?;
                self.return_vault(id, vault)?;
            }
            RestartRequest::OwnIds { name, again } => {
                self.introduce(id, uhca_cm::Owner(name), again)?;
            }
            RestartRequest::Finish => {
                if let Some(notices) = &mut self.connection(id).notices {
                    notices.send(Notice::Restarted)?;
                }
            }
        }
        Ok((Reply::Done, None))
    }
}
