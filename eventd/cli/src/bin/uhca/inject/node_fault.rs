//! Hands the daemon a fault of one of the fabric's nodes.

use anyhow::Result;
use uhca_control::admin::AdminRequest;
use uhca_control::fabric::NodeFault;

use crate::daemon::Daemon;

/// `text` is what `uhca monitor` shows.
pub fn set(
    daemon: &mut Daemon,
    node: &str,
    fault: NodeFault,
    text: String,
    while_connected: bool,
) -> Result<()> {
    let faults = vec![(node.to_owned(), fault)];
    daemon.ask(AdminRequest::SetNodeFaults { faults, while_connected })?;
    let port = match fault {
        NodeFault::Counter { port, .. }
        | NodeFault::CableLoss { port, .. }
        | NodeFault::Cable { port, .. } => port,
        NodeFault::PortLoss { port, .. } => port.unwrap_or(0),
        NodeFault::Switch { .. } => 0,
    };
    Ok(daemon.report_fault(node, port, text)?)
}
