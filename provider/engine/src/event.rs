//! What an object has to tell its owner unasked.

/// The affiliated asynchronous events, and a completion queue's notification.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Completion,
    CqError,
    /// The program sees this as it sees [`Self::CqError`], but is not to blame for it.
    InjectedCqError,
    QpFatal,
    QpRequestError,
    QpAccessError,
    CommunicationEstablished,
    SendQueueDrained,
    PathMigrated,
    PathMigrationError,
    LastWqeReached,
    SrqLimitReached,
}

/// The callback for one object's events. It runs under the object's lock, and must not block.
pub type Listener = Box<dyn Fn(Event) + Send + Sync>;
