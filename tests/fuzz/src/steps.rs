//! An input as a list of steps, each a value in Borsh's encoding and any bytes behind it.
//!
//! A mark parts the steps, and not a length, so that a mutation of one leaves the others whole.

use std::io::{self, Read};

use borsh::{BorshDeserialize, BorshSerialize};

const MARK: &[u8] = b"\xf5STEP";
/// How many zeros a step that is cut short may borrow.
const PADDING: u64 = 256;

/// Leaves out those that do not decode.
pub fn decode<T: BorshDeserialize>(input: &[u8]) -> impl Iterator<Item = (T, &[u8])> {
    let mut rest = Some(input);
    let records = std::iter::from_fn(move || {
        let bytes = rest?;
        let end =
            (0..bytes.len()).find(|&at| bytes[at] == MARK[0] && bytes[at..].starts_with(MARK));
        rest = end.map(|end| &bytes[end + MARK.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    });
    records.filter_map(|record| {
        let mut reader = record.chain(io::repeat(0).take(PADDING));
        Some((T::deserialize_reader(&mut reader).ok()?, reader.into_inner().0))
    })
}

pub fn encode<T: BorshSerialize>(steps: impl IntoIterator<Item = (T, Vec<u8>)>) -> Vec<u8> {
    let record = |(step, bytes)| [borsh::to_vec(&step).expect("memory takes it"), bytes].concat();
    steps.into_iter().map(record).collect::<Vec<_>>().join(MARK)
}
