//! Copies in which some pieces belong to a null region.

use super::{Fault, Memory, copy_unpinned, pairs};

static ZEROS: [u8; 4096] = [0; _];

/// The caller has checked that every piece of `to` is writable.
#[cold]
pub(super) fn copy(to: &[Memory], from: &[Memory]) -> Result<(), Fault> {
    for (mut target, source) in pairs(to, from).filter(|(target, _)| !target.is_null()) {
        if !source.is_null() {
            copy_unpinned(&[target], &[source])?;
            continue;
        }
        while !target.is_empty() {
            copy_unpinned(&[target], &[Memory::of(&ZEROS)])?;
            target = target.split(ZEROS.len()).1;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::{Memory, Registered, copy, to_vec};

    #[test]
    fn null_pieces_give_zeros_and_swallow_their_share_wherever_they_point() {
        let mut bytes = vec![7; 10_000];
        let null = Registered::null().memory();
        let over_bytes = null.get(bytes.as_ptr().addr(), 9000).unwrap();
        assert!(!over_bytes.is_in_place());
        let mut last = [0; 2];
        copy(&[over_bytes.split(3).0, Memory::of_mut(&mut last)], &[Memory::of(b"abcde")]).unwrap();
        assert_eq!((&last, &bytes[..3]), (b"de", &[7; 3][..]));
        assert_eq!(to_vec(&[over_bytes.as_registered().unwrap().memory()]).unwrap(), [0; 9000]);

        copy(&[Memory::of_mut(&mut bytes)], &[Memory::of(&[1]), over_bytes]).unwrap();
        assert_eq!(bytes, [&[1][..], &[0; 9000], &[7; 999]].concat());
    }
}
