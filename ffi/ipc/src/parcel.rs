//! A value that is too large for a message, and so travels beside one in a sealed memfd.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use borsh::{BorshDeserialize, BorshSerialize};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

const SEALS: SealFlag =
    SealFlag::F_SEAL_SHRINK.union(SealFlag::F_SEAL_GROW).union(SealFlag::F_SEAL_WRITE);
/// Several times what a subnet with every LID in use needs.
const MAX_BYTES: u64 = 256 << 20;

pub fn pack(value: &impl BorshSerialize) -> io::Result<OwnedFd> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let mut file = File::from(memfd_create("uhca-parcel", flags)?);
    file.write_all(&borsh::to_vec(value)?)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SEALS))?;
    Ok(file.into())
}

/// Takes only a sealed memfd, since a read of any other file could block.
pub fn unpack<T: BorshDeserialize>(parcel: OwnedFd) -> io::Result<T> {
    let invalid = |fault| Err(io::Error::new(io::ErrorKind::InvalidData, fault));
    let seals = fcntl(&parcel, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_retain);
    if !seals.is_ok_and(|seals| seals.contains(SEALS)) {
        return invalid("it is not in a sealed memfd");
    }
    let file = File::from(parcel);
    let len = file.metadata()?.len();
    if len > MAX_BYTES {
        return invalid("it is too large");
    }
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, 0)?;
    borsh::from_slice(&bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_arrives_whole_and_only_in_a_sealed_file() {
        let value: Vec<u32> = (0..100_000).collect();
        assert_eq!(unpack::<Vec<u32>>(pack(&value).unwrap()).unwrap(), value);
        let error = unpack::<u8>(io::pipe().unwrap().0.into()).unwrap_err();
        assert_eq!(error.to_string(), "it is not in a sealed memfd");
    }
}
