//! What an object has to tell its owner unasked.

/// The affiliated asynchronous events, and a completion queue's notification.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Completion,
    CqError,
    QpFatal,
    QpRequestError,
    QpAccessError,
    CommunicationEstablished,
    SendQueueDrained,
    LastWqeReached,
    SrqLimitReached,
}

/// The callback for one object's events. It runs under the object's lock, and must not block.
pub type Listener = Box<dyn Fn(Event) + Send + Sync>;
