//! How processes come to share an XRC domain. What happens inside one needs no daemon.

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_pages::device::DeviceId;
use uhca_pages::directory::{Block, EndpointId};

/// The `st_dev` and `st_ino` of the file that names a domain.
pub type Inode = (u64, u64);

/// A connection's part in a domain.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Membership {
    pub device: DeviceId,
    /// Without one, no other process can open the domain.
    pub inode: Option<Inode>,
    /// This endpoint can answer the requests that name no SRQ.
    pub endpoint: EndpointId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum XrcRequest {
    /// Gives [`Reply::Block`](crate::message::Reply::Block) with the QP numbers of the domain,
    /// which also name it, and with its page unless the connection is a member already. It is
    /// refused with EBUSY while the last daemon's clients are about to bring the domain back.
    Open { membership: Membership, creates: bool, is_exclusive: bool },
    /// Carries the page of a domain of the last daemon. Gives `Reply::Done`.
    Rejoin { membership: Membership, domain: Block },
    /// Gives `Reply::Done`.
    Leave { domain: Block },
}
