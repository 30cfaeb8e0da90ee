//! Why a fabric has no master, or ports that are not active.

mod survey;

use std::collections::BTreeSet;

use uhca_control::fabric::{FabricReport, NodeKind, PortId};
use uhca_subnet::port::{PhysState, State};

use self::survey::{Island, Survey};
use super::Check;
use crate::daemon::Daemon;
use crate::fabric;

/// How many of a kind are named.
const EXAMPLES: usize = 3;

pub(super) fn checks(daemon: Option<Daemon>) -> Vec<Check> {
    match daemon.map_or(Ok(None), |mut daemon| fabric::describe(&mut daemon)) {
        Ok(Some(report)) => examine(&report),
        Ok(None) => {
            vec![Check::ok("loaded", "no fabric is loaded; only InfiniBand mode needs one")]
        }
        Err(error) => {
            let remedy = "mend that, or run `uhca stop` and load the fabric again";
            vec![Check::failure("loaded", crate::one_line(&error), remedy)]
        }
    }
}

/// A check is left out where an earlier failure explains what it would find.
fn examine(report: &FabricReport) -> Vec<Check> {
    let survey = Survey::new(report);
    let nodes = report.topology.nodes.len();
    let cables = report.topology.cables.len();
    let mut checks = vec![Check::ok("loaded", format!("nodes {nodes}, cables {cables}"))];
    checks.push(survey.check_cables());
    let managers = survey.managers(survey.end_ports());
    if managers.is_empty() {
        checks.push(survey.no_manager());
        return checks;
    }
    checks.push(Check::ok("manager", format!("running on {}", survey.list(&managers))));
    let (managed, unmanaged): (Vec<_>, Vec<_>) = (survey.islands().into_iter())
        .partition(|island| island.iter().any(|&port| survey.status(port).is_sm));
    for &manager in managers.iter().filter(|&&port| survey.is_down(port)) {
        let (cause, remedy) = survey.why_down(manager);
        let finding = format!("the manager on {} reaches nothing: {cause}", survey.name(manager));
        let check = if managed.is_empty() { Check::failure } else { Check::warning };
        checks.push(check("manager_link", finding, remedy));
    }
    for island in &managed {
        checks.extend(survey.check_master(island));
    }
    if !managed.is_empty() {
        checks.push(survey.check_islands(&unmanaged));
    }
    checks
}

impl Survey<'_> {
    fn list(&self, ports: &[PortId]) -> String {
        let names: Vec<_> = ports.iter().take(EXAMPLES).map(|&port| self.name(port)).collect();
        match ports.len() - names.len() {
            0 => names.join(", "),
            more => format!("{} and {more} more", names.join(", ")),
        }
    }

    /// The command that starts a manager on one of these ports, if any can have one.
    fn start_on(&self, ports: impl IntoIterator<Item = PortId>) -> Option<String> {
        let is_fit = |&port: &PortId| self.node(port).kind == NodeKind::Hca && !self.is_down(port);
        let port = ports.into_iter().find(is_fit)?;
        let node = self.node(port);
        let guid = node.end_ports[usize::from(port.number) - 1].guid;
        let choice = if node.ports > 1 { format!(" --guid {guid:#x}") } else { String::new() };
        Some(format!("`uhca run --node {} opensm{choice}`", self.guid(port)))
    }

    fn no_manager(&self) -> Check {
        let former = self.end_ports().find(|&port| self.is_master(port));
        let finding = match former {
            Some(port) => format!(
                "no subnet manager runs any more; the last master was on {}, and nothing answers \
                 queries or reroutes now",
                self.name(port)
            ),
            None => "no subnet manager runs, so there is no master and ports stay in Init".into(),
        };
        let remedy = match self.start_on(former.into_iter().chain(self.end_ports())) {
            Some(command) => format!(
                "start one, as with {command} (without root, set OSM_CACHE_DIR and add `-f LOG`)"
            ),
            None => "no HCA has a link; give one a cable, and start a manager on it".into(),
        };
        Check::failure("manager", finding, remedy)
    }

    /// The cause and the remedy.
    fn why_down(&self, port: PortId) -> (String, String) {
        let Some(far) = self.links(port).next().map(|link| link.far) else {
            let elsewhere = self.start_on(self.end_ports()).map(|it| format!(", as with {it}"));
            let remedy = format!("use a port that has a link{}", elsewhere.unwrap_or_default());
            return ("the port has no cable in the topology".into(), remedy);
        };
        let is_disabled = |&end: &PortId| self.status(end).phys_state == PhysState::Disabled as u8;
        if self.status(port).pulled {
            let remedy = format!("`uhca fabric cable {}/{} up`", self.guid(port), port.number);
            ("the cable is pulled".into(), remedy)
        } else if let Some(end) = [port, far].into_iter().find(is_disabled) {
            (format!("{} is disabled", self.name(end)), "enable it with ibportstate".into())
        } else {
            let remedy = "enable the same ones at both ends with ibportstate, and reset the link";
            ("the cable's ends have no width or speed in common".into(), remedy.into())
        }
    }

    fn check_cables(&self) -> Check {
        let ends = self.report.topology.cables.iter().map(|cable| cable.ends[0]);
        let down: Vec<_> = ends.filter(|&end| self.is_down(end)).collect();
        let Some(&first) = down.first() else { return Check::ok("cables", "each has a link") };
        let (cause, remedy) = self.why_down(first);
        let which = if down.len() > 1 { "at the first, " } else { "" };
        Check::warning("cables", format!("no link at {}: {which}{cause}", self.list(&down)), remedy)
    }

    fn check_master(&self, island: &Island) -> Vec<Check> {
        let managers = self.managers(island.iter().copied());
        let (masters, others): (Vec<_>, Vec<_>) =
            managers.iter().partition(|&&it| self.is_master(it));
        let master = match masters[..] {
            [] => return vec![self.no_master(&others)],
            [master] => master,
            _ => {
                let finding = format!("{} each act as master of one subnet", self.list(&masters));
                let remedy = "wait for their next sweep; if it lasts, give them the same sm_key";
                return vec![Check::failure("master", finding, remedy)];
            }
        };
        let mut finding = format!("{} with LID {}", self.name(master), self.lid(master));
        if !others.is_empty() {
            finding += &format!("; not master: {}", self.list(&others));
        }
        vec![Check::ok("master", finding), self.check_ports(island, master)]
    }

    fn no_master(&self, managers: &[PortId]) -> Check {
        let names = self.list(managers);
        let (finding, remedy) = match self.status(managers[0]).sm_lid {
            0 => (
                format!("the manager on {names} is not master yet: it has not set up its own port"),
                "wait for its first sweep; if that does not end, read its log, see that it was \
                 not started inactive, and watch `uhca monitor --mads`",
            ),
            lid => (
                format!(
                    "the manager on {names} is not master: its port names LID {lid} as the \
                     master's, and no master is in reach"
                ),
                "wait: a standby takes over once its polls have failed (in opensm, \
                 sminfo_polling_timeout times polling_retry_number); or start it again",
            ),
        };
        Check::failure("master", finding, remedy)
    }

    fn check_ports(&self, island: &Island, master: PortId) -> Check {
        let linked = island.iter().flat_map(|&port| self.links(port).map(|link| link.far));
        let waits =
            |&port: &PortId| !self.is_down(port) && self.status(port).state != State::Active as u8;
        let waiting = BTreeSet::from_iter(linked.chain(island.iter().copied()).filter(waits));
        if waiting.is_empty() {
            return Check::ok(
                "ports",
                format!("all that {} reaches are Active", self.name(master)),
            );
        }
        let finding = format!("left in Init or Armed: {}", self.list(&Vec::from_iter(waiting)));
        let remedy = format!(
            "wait for the sweep of the master on {}, or start one (SIGHUP for opensm); if they \
             stay, read its log",
            self.name(master)
        );
        Check::failure("ports", finding, remedy)
    }

    fn check_islands(&self, unmanaged: &[Island]) -> Check {
        let Some(first) = unmanaged.first() else {
            return Check::ok("islands", "a manager reaches every switch and every link");
        };
        let mut finding = format!("no manager reaches the island of {}", self.list(first));
        if unmanaged.len() > 1 {
            finding += &format!(", nor {} more islands", unmanaged.len() - 1);
        }
        let far_ends = first.iter().flat_map(|&port| self.links(port).map(|link| link.far));
        let is_inside = |end: PortId| first.binary_search_by_key(&end.node, |it| it.node).is_ok();
        let way_out = (far_ends.filter(|&end| self.is_down(end) && !is_inside(end)))
            .max_by_key(|&end| self.node(end).kind == NodeKind::Switch);
        let mut remedy = match way_out {
            Some(end) => {
                format!("restore the link at {}: {}", self.name(end), self.why_down(end).1)
            }
            None => "join it to the rest with a cable in the topology file".to_owned(),
        };
        if let Some(command) = self.start_on(first.iter().copied()) {
            remedy += &format!("; or give it a manager with {command}");
        }
        Check::failure("islands", finding, remedy)
    }
}

#[cfg(test)]
mod tests;
