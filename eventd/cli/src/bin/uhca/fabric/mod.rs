//! `uhca fabric`.

pub mod args;
mod dot;
mod files;
pub mod show;

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use uhca_control::admin::AdminRequest;
use uhca_control::fabric::{FabricReport, NodeFault, NodeId};
use uhca_control::message::Request;
use uhca_ipc::client::Error;
use uhca_ipc::parcel;
use uhca_subnet::topology;

use self::args::{CableState, FabricCommand, Format};
use crate::daemon::Daemon;
use crate::output;

const NO_FABRIC: &str = "no fabric is loaded; `uhca fabric load FILE` loads one";

pub fn execute(command: Option<FabricCommand>) -> Result<()> {
    match command.unwrap_or(FabricCommand::Show(Format::default())) {
        FabricCommand::Load { file } => load(&file),
        FabricCommand::Unload => change(AdminRequest::UnloadFabric),
        FabricCommand::Cable { port, state } => {
            let (node, port) = node_and_port(&port)?;
            change(AdminRequest::SetCable { node, port, up: state == CableState::Up })
        }
        FabricCommand::Generate { hcas, ports, rate } => {
            output::bytes(topology::write(&topology::fat_tree(hcas, ports, rate)?).as_bytes())
        }
        FabricCommand::Show(format) => {
            let report = describe(&mut running()?)?.context(NO_FABRIC)?;
            let text = match format {
                Format { json: true, .. } => return output::json(&show::Fabric::new(&report)),
                Format { dot: true, .. } => dot::Graph(&report).to_string(),
                Format { topology: true, .. } => topology::write(&report.topology),
                _ => show::Fabric::new(&report).to_string(),
            };
            output::bytes(text.as_bytes())
        }
    }
}

/// `None` if no fabric is loaded.
pub fn describe(daemon: &mut Daemon) -> Result<Option<FabricReport>> {
    let mut parcels = match daemon.client.call(&Request::DescribeFabric, &[]) {
        Err(Error::Refused { errno, .. }) if errno == Errno::ENOENT as i32 => return Ok(None),
        result => result?.1,
    };
    let parcel = parcels.pop().ok_or(Error::Unexpected)?;
    parcel::unpack(parcel).map(Some).context("cannot read the daemon's report of the fabric")
}

fn load(file: &Path) -> Result<()> {
    let parsed = files::parse(file)?;
    let parcel = parcel::pack(&parsed.topology).context("cannot hand the fabric to the daemon")?;
    let (mut daemon, _) = Daemon::start_and_call(&Request::ListDevices)?;
    daemon.client.call(&Request::LoadFabric, &[parcel.as_fd()])?;
    for batch in parsed.faults.chunks(NodeFault::BATCH) {
        let guid = |node: NodeId| format!("{:#x}", parsed.topology.nodes[node.0 as usize].guid);
        let faults = batch.iter().map(|&(node, fault)| (guid(node), fault)).collect();
        daemon.ask(AdminRequest::SetNodeFaults { faults, while_connected: false })?;
    }
    parsed.warnings.iter().for_each(output::note);
    Ok(())
}

fn change(request: AdminRequest) -> Result<()> {
    running()?.ask(request)?;
    Ok(())
}

fn running() -> Result<Daemon> {
    Daemon::running()?.context(NO_FABRIC)
}

/// A description may hold slashes of its own.
pub fn node_and_port(text: &str) -> Result<(String, u8)> {
    let parts = text.rsplit_once('/').and_then(|(node, port)| Some((node, port.parse().ok()?)));
    let (node, port) = parts.with_context(|| {
        format!("{text:?} is not NODE/PORT; give a node and the number of a port, as in leaf01/3")
    })?;
    Ok((node.to_owned(), port))
}
