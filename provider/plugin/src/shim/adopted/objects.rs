//! Where libibverbs counts the acknowledged events of each kind of object.

use std::mem::offset_of;

use uhca_verbs::*;

use crate::client::events::Event;

/// The addresses of two members of the object that an event names.
pub struct EventCounter {
    pub condition: *mut libc::pthread_cond_t,
    pub completed: *mut u32,
}

impl EventCounter {
    /// There is none for the event of a port or a device.
    pub fn of(event: &Event) -> Option<Self> {
        let (condition, completed) = match event.event_type {
            IBV_EVENT_CQ_ERR => {
                (offset_of!(ibv_cq, cond), offset_of!(ibv_cq, async_events_completed))
            }
            IBV_EVENT_QP_FATAL
            | IBV_EVENT_QP_REQ_ERR
            | IBV_EVENT_QP_ACCESS_ERR
            | IBV_EVENT_COMM_EST
            | IBV_EVENT_SQ_DRAINED
            | IBV_EVENT_PATH_MIG
            | IBV_EVENT_PATH_MIG_ERR
            | IBV_EVENT_QP_LAST_WQE_REACHED => {
                (offset_of!(ibv_qp, cond), offset_of!(ibv_qp, events_completed))
            }
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                (offset_of!(ibv_srq, cond), offset_of!(ibv_srq, events_completed))
            }
            IBV_EVENT_WQ_FATAL => (offset_of!(ibv_wq, cond), offset_of!(ibv_wq, events_completed)),
            _ => return None,
        };
        let start = event.element as *mut u8;
        Some(Self {
            condition: start.wrapping_add(condition).cast(),
            completed: start.wrapping_add(completed).cast(),
        })
    }
}
