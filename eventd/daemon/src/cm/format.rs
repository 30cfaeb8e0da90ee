//! The format of `cm.journal`: its versions, and then batches of entries.
//!
//! Each batch is one Borsh value, and one that a kill has cut short counts as never made.

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_cm::{Owner, RECORD_VERSION, Record};
use uhca_control::cm::CmEvent;
use uhca_pages::version::STAMP;

use super::armed::Armed;
use super::host::Home;

/// These are the versions of the protocol, whose types are in the file, of [`Record`] and of [`Entry`].
const VERSIONS: (u64, u32, u32) = (STAMP, RECORD_VERSION, 3);

#[derive(Debug, Clone, BorshSerialize, BorshDeserialize)]
pub struct SavedClient {
    pub user: u32,
    /// This is 0 if the process is in a namespace that the daemon cannot see.
    pub pid: i32,
    /// The host whose manager has the ids, or `None` for that of the Ethernet devices.
    pub home: Option<Home>,
    /// The serial number of the client's last event.
    pub serial: u64,
}

#[derive(Debug, BorshSerialize, BorshDeserialize)]
pub enum Entry {
    Client(Owner, Option<SavedClient>),
    /// An event with its serial number, which the client may or may not have got.
    Event(Owner, u64, CmEvent),
    /// A record of a host's manager, or else of that of the Ethernet devices.
    Record(Option<Home>, Record),
    /// All the faults that wait for attempts to connect.
    Armed(Vec<Armed>),
}

pub fn snapshot(entries: &[Entry]) -> Vec<u8> {
    borsh::to_vec(&(VERSIONS, entries)).unwrap_or_default()
}

pub fn batch(entries: &[Entry]) -> Vec<u8> {
    borsh::to_vec(entries).unwrap_or_default()
}

pub fn parse(mut bytes: &[u8]) -> Option<Vec<Entry>> {
    BorshDeserialize::deserialize(&mut bytes).ok().filter(|it: &(_, _, _)| *it == VERSIONS)?;
    Some(std::iter::from_fn(|| Vec::<Entry>::deserialize(&mut bytes).ok()).flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_that_is_cut_short_is_left_out_whole() {
        let mut bytes = snapshot(&[Entry::Client(Owner(1), None)]);
        let first = bytes.len();
        bytes.extend(batch(&[Entry::Client(Owner(2), None), Entry::Client(Owner(3), None)]));
        assert_eq!(parse(&bytes).unwrap().len(), 3);
        (first..bytes.len()).for_each(|len| assert_eq!(parse(&bytes[..len]).unwrap().len(), 1));
        bytes[8] ^= 1;
        assert!(parse(&bytes).is_none());
    }
}
