//! `uhca resource`.

mod cm_id;
mod objects;

use std::collections::HashSet;

use anyhow::Result;
use serde::Serialize;
use uhca_control::inventory::{Inventory, ProcessReport};
use uhca_ipc::survey::{cm_ids, survey};
use uhca_pages::device::DeviceInfo;

use self::cm_id::CmId;
use self::objects::{Cq, Mr, Qp, Srq};
use crate::args::ResourceCommand;
use crate::filter::Filter;
use crate::output;

const USAGE: &str = "uhca resource show [qp|srq|cq|mr|cm_id] [link NAME[/PORT]] [pid PID]";
const KINDS: [&str; 5] = ["qp", "srq", "cq", "mr", "cm_id"];

// The JSON that docs/reference/cli.md promises: add fields, but never change or remove one.

#[derive(Default, Serialize)]
struct Listing {
    devices: Vec<Summary>,
    processes: Vec<Process>,
    /// The daemon has these, and a listener's process need have no device open.
    cm_ids: Vec<CmId>,
}

#[derive(Serialize)]
struct Summary {
    name: String,
    processes: usize,
    qps: usize,
    cqs: usize,
    mrs: usize,
}

#[derive(Serialize)]
struct Process {
    pid: u32,
    comm: String,
    answered: bool,
    devices: Vec<String>,
    qps: Vec<Qp>,
    srqs: Vec<Srq>,
    cqs: Vec<Cq>,
    mrs: Vec<Mr>,
}

pub fn execute(command: Option<ResourceCommand>, json: bool) -> Result<()> {
    let words = command.map_or_else(Vec::new, |ResourceCommand::Show { filter }| filter);
    let kind = words.first().map(String::as_str).filter(|word| KINDS.contains(word));
    let mut listing = Listing::gather(&Filter::parse(&words[kind.iter().len()..], USAGE)?)?;
    let shown = |name| kind.is_none_or(|kind| kind == name);
    listing.cm_ids.retain(|_| shown("cm_id"));
    for process in &mut listing.processes {
        process.qps.retain(|_| shown("qp"));
        process.srqs.retain(|_| shown("srq"));
        process.cqs.retain(|_| shown("cq"));
        process.mrs.retain(|_| shown("mr"));
    }
    if json {
        return output::json(&listing);
    }
    let summaries = listing.devices.iter().filter(|_| kind.is_none()).map(Summary::line);
    let objects = listing.processes.iter().flat_map(Process::lines);
    let text: String =
        summaries.chain(objects).chain(listing.cm_ids.iter().map(CmId::line)).collect();
    output::bytes(text.as_bytes())
}

impl Listing {
    fn gather(filter: &Filter) -> Result<Self> {
        let Some((mut daemon, devices)) = filter.devices()? else { return Ok(Self::default()) };
        let answers = survey(&mut daemon.client, |process| {
            filter.pid.is_none_or(|pid| pid == process.pid)
                && devices.iter().any(|device| process.devices.contains(&device.id))
        })?;
        let mut processes: Vec<_> = (answers.into_iter())
            .map(|(report, inventory)| Process::new(report, inventory, &devices, filter))
            .collect();
        processes.sort_by_key(|process| process.pid);
        let mut ids = Vec::new();
        for device in &devices {
            let all = cm_ids(&mut daemon.client, device.id)?.into_iter();
            let wanted = all.filter(|id| {
                filter.pid.is_none_or(|pid| pid == id.pid) && filter.has_port(id.port)
            });
            ids.extend(wanted.map(|id| CmId::new(&device.name, id)));
        }
        let devices = devices.into_iter().map(|it| Summary::new(it.name, &processes)).collect();
        Ok(Self { devices, processes, cm_ids: ids })
    }
}

impl Summary {
    fn new(name: String, processes: &[Process]) -> Self {
        let users = || processes.iter().filter(|process| process.devices.contains(&name));
        // An XRC receive QP is listed with each of its users.
        let qps = users().flat_map(|it| &it.qps).filter(|qp| qp.device == name);
        Self {
            processes: users().count(),
            qps: qps.map(|qp| qp.lqpn).collect::<HashSet<_>>().len(),
            cqs: users().flat_map(|it| &it.cqs).filter(|cq| cq.device == name).count(),
            mrs: users().flat_map(|it| &it.mrs).filter(|mr| mr.device == name).count(),
            name,
        }
    }

    fn line(&self) -> String {
        let Self { name, processes, qps, cqs, mrs } = self;
        format!("dev {name} processes {processes} qp {qps} cq {cqs} mr {mrs}\n")
    }
}

impl Process {
    fn new(
        report: ProcessReport,
        inventory: Option<Inventory>,
        devices: &[DeviceInfo],
        filter: &Filter,
    ) -> Self {
        let open = || devices.iter().filter(|device| report.devices.contains(&device.id));
        let answered = inventory.is_some();
        let mut qps = Vec::new();
        let mut srqs = Vec::new();
        let mut cqs = Vec::new();
        let mut mrs = Vec::new();
        for (id, objects) in inventory.unwrap_or_default().0 {
            let Some(DeviceInfo { name, .. }) = open().find(|it| it.id == id) else { continue };
            let on_port = objects.qps.into_iter().filter(|qp| filter.has_port(qp.port));
            qps.extend(on_port.map(|qp| Qp::new(name, qp)));
            srqs.extend(objects.srqs.into_iter().map(|srq| Srq::new(name, srq)));
            cqs.extend(objects.cqs.into_iter().map(|cq| Cq::new(name, cq)));
            mrs.extend(objects.mrs.into_iter().map(|mr| Mr::new(name, mr)));
        }
        qps.sort_by(|a, b| (&a.device, a.lqpn).cmp(&(&b.device, b.lqpn)));
        srqs.sort_by(|a, b| (&a.device, a.srqn).cmp(&(&b.device, b.srqn)));
        cqs.sort_by(|a, b| (&a.device, a.cqn).cmp(&(&b.device, b.cqn)));
        mrs.sort_by(|a, b| (&a.device, a.key).cmp(&(&b.device, b.key)));
        let devices = open().map(|device| device.name.clone()).collect();
        Self { pid: report.pid, comm: report.command, answered, devices, qps, srqs, cqs, mrs }
    }

    /// Each ends in the command's name, which may have blanks.
    fn lines(&self) -> impl Iterator<Item = String> {
        let owner = format!("pid {} comm {}", self.pid, self.comm.escape_debug());
        let silent = self.devices.iter().filter(|_| !self.answered);
        (silent.map(|device| format!("not-answering dev {device}")))
            .chain(self.qps.iter().map(Qp::text))
            .chain(self.srqs.iter().map(Srq::text))
            .chain(self.cqs.iter().map(Cq::text))
            .chain(self.mrs.iter().map(Mr::text))
            .map(move |text| format!("{text} {owner}\n"))
    }
}
