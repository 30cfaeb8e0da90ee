//! A driver's access to its queues, which the data path owns.

use std::sync::Arc;
use std::time::Duration;

use uhca_pages::directory::EndpointId;

/// The data path's side of a [`QueueHandle`].
pub trait QueueOwner<Q>: Send + Sync {
    /// Calls `action` with the queue locked, or not at all if the queue is out of use.
    fn lock(&self, action: &mut dyn FnMut(&mut Q));

    fn worker(&self) -> Box<dyn Worker>;
}

/// Lets a thread of the driver do the progress thread's work. That serves a device whose
/// interrupt is no file descriptor. A set of queues is made of their
/// [doorbell bits](EndpointId::doorbell_bit).
pub trait Worker: Send {
    /// Receives and transmits on the queues in `due`, and on those that need another look.
    fn serve(&mut self, due: u32);

    /// The longest that the thread may wait before it calls [`Self::serve`] again.
    fn timeout(&self) -> Option<Duration>;

    /// The queues that no thread of the program is polling.
    fn armed(&self) -> u32;
}

pub struct QueueHandle<Q> {
    id: EndpointId,
    owner: Arc<dyn QueueOwner<Q>>,
}

impl<Q> QueueHandle<Q> {
    pub fn new(id: EndpointId, owner: Arc<dyn QueueOwner<Q>>) -> Self {
        Self { id, owner }
    }

    pub fn id(&self) -> EndpointId {
        self.id
    }

    /// Runs `action`, which must not block, and then lets the QPs that wait try again.
    pub fn with<T>(&self, action: impl FnOnce(&mut Q) -> T) -> Option<T> {
        let mut action = Some(action);
        let mut result = None;
        self.owner.lock(&mut |queue| result = action.take().map(|action| action(queue)));
        result
    }

    /// Makes a worker for all of the driver's queues.
    pub fn worker(&self) -> Box<dyn Worker> {
        self.owner.worker()
    }
}

impl<Q> Clone for QueueHandle<Q> {
    fn clone(&self) -> Self {
        Self { id: self.id, owner: self.owner.clone() }
    }
}
