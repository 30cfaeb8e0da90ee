//! The names and GUIDs of devices.

use nix::errno::Errno;

use crate::refusal::{Refusal, Result};

/// This is IBV_SYSFS_NAME_MAX, less the terminator.
const MAX_NAME: usize = 63;

/// A name becomes a file name and an item of a list, so it is kept plain.
pub fn check_name(name: &str) -> Result<()> {
    let plain = name.len() <= MAX_NAME
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    // These are the neighbours of a device in /dev/infiniband and class/infiniband_verbs.
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let reserved = ["abi_version", "rdma_cm", "uverbs", "umad", "issm"].contains(&stem);
    let reason = if !plain {
        format!(
            "{name:?} is not a valid device name; use up to {MAX_NAME} letters, digits, \
             '_', '-' and '.', starting with a letter or digit"
        )
    } else if reserved {
        format!("the name {name:?} is reserved for the kernel's files; choose another")
    } else {
        return Ok(());
    };
    Err(Refusal::new(Errno::EINVAL, reason))
}

/// The kernel allows more, but nothing that could not be a file's name.
pub fn check_kernel_name(name: &str) -> Result<()> {
    let odd = |c: char| c == '/' || c.is_control() || c.is_whitespace();
    if (1..=MAX_NAME).contains(&name.len()) && !matches!(name, "." | "..") && !name.contains(odd) {
        return Ok(());
    }
    let reason = format!(
        "{name:?} is not a kernel device's name: 1 to {MAX_NAME} bytes, without '/' or blanks"
    );
    Err(Refusal::new(Errno::EINVAL, reason))
}

/// A locally administered EUI-64 that is the same whenever this device is made on this netdev.
pub fn guid(name: &str, mac: &[u8], is_taken: impl Fn(u64) -> bool) -> u64 {
    let mut hash = fnv1a(name.as_bytes().iter().chain(mac));
    loop {
        let guid = 0x02 << 56 | hash & u64::MAX >> 8;
        if !is_taken(guid) {
            return guid;
        }
        hash = hash.wrapping_add(1);
    }
}

/// The standard library's hashes may change between releases, and this one does not.
pub fn fnv1a<'a>(bytes: impl IntoIterator<Item = &'a u8>) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_names_pass() {
        for name in ["uhca0", "mlx5_0", "a.b-c", "0", &"x".repeat(63)] {
            assert!(check_name(name).is_ok(), "{name}");
        }
        let long = "x".repeat(64);
        for name in ["", "..", "a/b", "a,b", "a b", "-a", "é", "a\n", "uverbs0", "rdma_cm", &long]
        {
            assert!(check_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_guid_depends_on_name_and_mac_and_is_never_shared() {
        let free = |name, mac| guid(name, mac, |_| false);
        // FNV-1a's published value for "a" is 0xaf63dc4c8601ec8c.
        assert_eq!(free("a", &[]), 0x0263_dc4c_8601_ec8c);
        let first = free("uhca0", &[0; 6]);
        assert_ne!(first, free("uhca1", &[0; 6]));
        assert_ne!(first, free("uhca0", &[2, 0, 0, 0, 0, 1]));
        assert_ne!(first, guid("uhca0", &[0; 6], |guid| guid == first));
    }
}
