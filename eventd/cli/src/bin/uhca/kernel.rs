//! The kernel's RDMA devices.

use anyhow::{Context, Result};
use uhca_link::rdma::{KernelDevice, Rdma};

const CANNOT_LIST: &str = "cannot list the kernel's RDMA devices";

pub fn devices() -> Result<Vec<KernelDevice>> {
    ask(Rdma::devices)
}

/// Each device's index and name. Unlike [`devices`], this asks nothing of the drivers.
pub fn names() -> Result<Vec<(u32, String)>> {
    ask(Rdma::names)
}

fn ask<T>(question: fn(&Rdma) -> std::io::Result<Vec<T>>) -> Result<Vec<T>> {
    let answer = Rdma::open().and_then(|rdma| rdma.as_ref().map_or(Ok(Vec::new()), question));
    answer.context(CANNOT_LIST)
}
