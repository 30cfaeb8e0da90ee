//! The PCI function under which a device's directories lie, as they do in the kernel's tree.
//!
//! NCCL and scripts follow the `device` link, and UCX goes up from the device's real path. The
//! function has no `subsystem` link, since NCCL would then look for its bus in `/sys/class/pci_bus`,
//! and no `modalias`, by which libibverbs would offer the device to other providers.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use uhca_ipc::location::{PCI_DIRS, PCI_DOMAINS};
use uhca_pages::device::{DeviceInfo, LinkLayer};

use super::format::Files;
use super::write::unless_missing;

/// Holds a directory for each bus.
pub const BUSES: &str = PCI_DIRS[0].1;
/// Holds a link for each function.
pub const FUNCTIONS: &str = PCI_DIRS[1].1;

/// "uh". A real vendor's id would send programs down the paths for that vendor's hardware.
const VENDOR: u16 = 0x7568;
const DEVICE: u16 = 1;

/// Each device has a bus of its own, since NCCL takes all on one bus for a single adapter.
#[derive(Debug, Clone, Copy)]
pub struct Function {
    domain: &'static str,
    bus: u8,
}

impl Function {
    /// A device of the host starts from its id, so that it has the same address after a restart.
    pub fn free_in(tree: &Path, info: &DeviceInfo) -> io::Result<Self> {
        let (domain, first) = if info.is_of_fabric() {
            (PCI_DOMAINS[1], 1)
        } else {
            (PCI_DOMAINS[0], info.id.0 as u8)
        };
        let mut all = (0..=u8::MAX).map(|step| Self { domain, bus: first.wrapping_add(step) });
        all.find(|function| !tree.join(function.bus_dir()).exists())
            .ok_or_else(|| io::Error::other("no PCI bus is free"))
    }

    pub fn address(self) -> String {
        format!("{}:{:02x}:00.0", self.domain, self.bus)
    }

    /// The path is relative to the tree.
    pub fn bus_dir(self) -> PathBuf {
        format!("{BUSES}/pci{}:{:02x}", self.domain, self.bus).into()
    }

    /// The path is relative to the tree.
    pub fn dir(self) -> PathBuf {
        self.bus_dir().join(self.address())
    }

    /// What the `device` link of a directory two levels below the function's says.
    pub fn link(self) -> PathBuf {
        Path::new("../../..").join(self.address())
    }

    pub fn list(self, tree: &Path) -> io::Result<()> {
        symlink(Path::new("../../..").join(self.dir()), tree.join(FUNCTIONS).join(self.address()))
    }

    pub fn unlist(self, tree: &Path) -> io::Result<()> {
        unless_missing(fs::remove_file(tree.join(FUNCTIONS).join(self.address())))
    }

    pub fn files(self, info: &DeviceInfo) -> Files {
        let class = match info.link_layer {
            LinkLayer::Ethernet => 0x02_0000,
            LinkLayer::InfiniBand => 0x02_0700,
        };
        let uevent = format!(
            "PCI_CLASS={class:X}\nPCI_ID={VENDOR:04X}:{DEVICE:04X}\nPCI_SLOT_NAME={}",
            self.address()
        );
        Files::from([
            ("device/vendor".into(), format!("{VENDOR:#06x}")),
            ("device/device".into(), format!("{DEVICE:#06x}")),
            ("device/class".into(), format!("{class:#08x}")),
            ("device/uevent".into(), uevent),
        ])
    }
}
