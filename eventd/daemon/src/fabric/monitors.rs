//! Shows management datagrams to `uhca monitor --mads`.

use std::time::SystemTime;

use uhca_control::fabric::{MadTrace, NodeLabel};
use uhca_control::message::Notice;

use crate::connection::ConnectionId;
use crate::refusal::Result;
use crate::server::Daemon;

impl Daemon {
    pub(crate) fn monitor_mads(&mut self, id: ConnectionId) -> Result<()> {
        // Datagrams hold M_Keys and SM_Keys.
        self.require_admin(id, "watch management datagrams")?;
        self.mad_monitors.insert(id, 0);
        self.follow_mad_monitors();
        Ok(())
    }

    pub(super) fn follow_mad_monitors(&mut self) {
        if let Some(subnet) = &mut self.fabric {
            subnet.fabric.is_traced = !self.mad_monitors.is_empty();
        }
    }

    pub(super) fn show_trace(&mut self, trace: &MadTrace) {
        let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let Some(subnet) = &self.fabric else { return };
        let nodes = [trace.from, trace.end].map(|port| {
            let spec = &subnet.fabric.node(port.node).spec;
            NodeLabel { guid: spec.guid, description: spec.description.clone() }
        });
        for (id, missed) in &mut self.mad_monitors {
            if let Some(notices) = self.connections.get_mut(id).and_then(|it| it.notices.as_mut()) {
                let (trace, nodes) = (trace.clone(), nodes.clone());
                let notice = Notice::Mad { nanos, missed: *missed, trace: Box::new(trace), nodes };
                *missed = if notices.send(notice).is_ok() { 0 } else { *missed + 1 };
            }
        }
    }
}
