//! Tells the paths in an RDMA directory from all others.

use uhca_ipc::location::{MAD_DIR, PCI_DIRS, PCI_DOMAINS, RDMA_DIRS};

/// The one of [`RDMA_DIRS`] and [`MAD_DIR`] that a path is or lies in, and how many of its bytes
/// name that. It may also be one of [`PCI_DIRS`], for a path that goes on into uhca's domains.
///
/// `byte` gives the path's bytes, and is asked for none behind the first NUL.
#[inline(always)]
pub fn directory(byte: impl Fn(usize) -> u8 + Copy) -> Option<(&'static str, usize)> {
    if byte(0) != b'/' || !matches!(byte(1), b's' | b'd' | b'/') {
        return None;
    }
    let mut directories = RDMA_DIRS.iter().chain([&MAD_DIR]);
    directories.find_map(|&(kernel, _)| Some((kernel, length_of(kernel, byte)?))).or_else(|| {
        PCI_DIRS.iter().find_map(|&(kernel, _, stem)| {
            let length = length_of(kernel, byte)?;
            names_our_domain(stem, |index| byte(length + index)).then_some((kernel, length))
        })
    })
}

/// Whether the next name in a path starts with `stem`, one of [`PCI_DOMAINS`] and a colon.
#[inline(always)]
fn names_our_domain(stem: &str, byte: impl Fn(usize) -> u8 + Copy) -> bool {
    let mut start = 0;
    while byte(start) == b'/' {
        start += 1;
    }
    PCI_DOMAINS.iter().any(|domain| {
        let expected = stem.bytes().chain(domain.bytes()).chain([b':']);
        (start..).zip(expected).all(|(index, expected)| byte(index) == expected)
    })
}

#[inline(always)]
fn length_of(directory: &str, byte: impl Fn(usize) -> u8 + Copy) -> Option<usize> {
    let mut index = 0;
    for &expected in directory.as_bytes() {
        if byte(index) != expected {
            return None;
        }
        index += 1;
        while expected == b'/' && byte(index) == b'/' {
            index += 1;
        }
    }
    matches!(byte(index), 0 | b'/').then_some(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Panics if a byte behind the NUL is read.
    fn split(path: &str) -> Option<(&'static str, &str)> {
        let bytes = [path.as_bytes(), &[0]].concat();
        directory(|index| bytes[index]).map(|(directory, length)| (directory, &path[length..]))
    }

    #[test]
    fn only_whole_names_match_however_many_slashes_part_them() {
        assert_eq!(split("/dev/infiniband"), Some(("/dev/infiniband", "")));
        assert_eq!(split("//sys//class///infiniband//a"), Some(("/sys/class/infiniband", "//a")));
        let verbs = "/sys/class/infiniband_verbs";
        assert_eq!(split("/sys/class/infiniband_verbs/"), Some((verbs, "/")));
        for other in ["dev/infiniband", "/dev/infiniband2", "/sys/class/infiniband_cm/ucm0"] {
            assert_eq!(split(other), None);
        }
        (0.."/sys/class/infiniband".len()).for_each(|end| assert_eq!(split(&verbs[..end]), None));
    }

    #[test]
    fn of_the_pci_directories_only_our_domains_match() {
        let bus = "/sys/devices/pci7568:01";
        assert_eq!(split(bus), Some(("/sys/devices", "/pci7568:01")));
        let functions = "/sys/bus/pci/devices";
        assert_eq!(split("/sys/bus/pci/devices//7569:"), Some((functions, "//7569:")));
        assert_eq!(split("/sys/devices/pci0000:00"), None);
        (0..bus.len() - 2).for_each(|end| assert_eq!(split(&bus[..end]), None));
    }

    #[test]
    fn the_kernels_own_spelling_does_not_match() {
        for (directory, _) in RDMA_DIRS.into_iter().chain([MAD_DIR]) {
            assert_eq!(split(uhca_ipc::location::kernel_path(directory).to_str().unwrap()), None);
        }
    }
}
