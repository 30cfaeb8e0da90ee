//! What the service manager is told, if NOTIFY_SOCKET names one.

use sd_notify::NotifyState;

pub fn ready() {
    notify(&[NotifyState::Ready]);
}

/// [`ready`] must follow.
pub fn reloading() {
    // By the time, systemd tells that this is the reload that it asked for.
    let time = NotifyState::monotonic_usec_now().ok();
    notify(&[NotifyState::Reloading].into_iter().chain(time).collect::<Vec<_>>());
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify the service manager at NOTIFY_SOCKET: {error}");
    }
}
