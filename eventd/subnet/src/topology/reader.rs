//! Gathers the lines of a file, and of those that it includes, into records.

use std::collections::hash_map::Entry;

use uhca_control::fabric::{EndPort, NodeId, NodeKind, NodeSpec, PortId};

use super::console::Command;
use super::draft::{Draft, End, Far, NodeRecord, SourceLine};
use super::numbering::Numbering;
use super::ports_report::{self, PortsReport};
use super::rate::Masks;
use super::syntax::{self, Header, PortLine, Statement};
use super::text::{self, excerpt, printable};
use super::{
    Include, MAX_BYTES, MAX_FAULTS, MAX_INCLUDE_DEPTH, MAX_INCLUDES, MAX_LINE, MAX_NODES,
    MAX_PORTS, Remark, Source, UNICAST_LIDS, end_index,
};

/// ibsim's limit. Each name in a module repeats it.
const MAX_MODULE: usize = 20;
const NO_HEADER: &str = "a port's line must follow a Switch, Ca, Hca or Rt line";

pub struct Reader<'a> {
    include: Include<'a>,
    draft: Draft,
    /// The node that port lines belong to.
    open: Option<NodeId>,
    /// ibsim reads no more lines of a node than that has ports.
    lines_left: u8,
    /// Only a file from `ibnetdiscover -p` has this.
    report: Option<PortsReport>,
    numbering: Numbering,
    module: String,
    defaults: Masks,
    /// As in ibsim, the first two hold for the next node, and the device id until it is changed.
    system_guid: u64,
    vendor_id: u32,
    device_id: u16,
    bytes: usize,
    ports: usize,
}

impl<'a> Reader<'a> {
    pub fn new(include: Include<'a>) -> Self {
        Self {
            include,
            draft: Default::default(),
            open: None,
            lines_left: 0,
            report: None,
            numbering: Default::default(),
            module: Default::default(),
            defaults: Default::default(),
            system_guid: 0,
            vendor_id: 0,
            device_id: 0,
            bytes: 0,
            ports: 0,
        }
    }

    pub fn read_all(mut self, source: Source) -> Result<Draft, Remark> {
        let file = source.name.clone();
        let whole = |cause| Remark { file: file.clone(), line: None, cause };
        self.read(source, 0)?;
        let mut draft = self.draft;
        if draft.records.is_empty() {
            let cause = "it has no Switch or Ca line; give the output of ibnetdiscover";
            return Err(whole(format!("{cause}, without -l")));
        }
        let is_switch = |id| draft.spec(id).kind == NodeKind::Switch;
        let lids = draft.ids.values().filter(|&&id| is_switch(id)).count()
            + draft.ends.iter().filter(|end| !is_switch(end.port.node)).count();
        if lids > UNICAST_LIDS {
            draft
                .warnings
                .push(whole(format!("it needs {lids} LIDs; a subnet has {UNICAST_LIDS}")));
        }
        Ok(draft)
    }

    fn read(&mut self, Source { name, bytes }: Source, depth: usize) -> Result<(), Remark> {
        self.bytes += bytes.len();
        if self.bytes > MAX_BYTES {
            let cause = format!("a topology may have up to {} MiB of text", MAX_BYTES >> 20);
            return Err(Remark { file: name, line: None, cause });
        }
        let file = self.draft.files.len();
        self.draft.files.push(name);
        let contents = text::decode(&bytes);
        if depth == 0 && ports_report::is_report(text::lines(&contents)) {
            self.report = Some(PortsReport::default());
        }
        for (line, text) in (1..).zip(text::lines(&contents)) {
            let location = SourceLine { file, line };
            let included = self.take(text, location, depth);
            if let Some(source) = included.map_err(|cause| self.draft.remark(location, cause))? {
                self.read(source, depth + 1)?;
                self.open = None;
            }
        }
        Ok(())
    }

    /// Gives the file that the line includes.
    fn take(
        &mut self,
        text: &str,
        location: SourceLine,
        depth: usize,
    ) -> Result<Option<Source>, String> {
        if text.contains('\0') {
            return Err("this is not text; unpack the file, or save it as UTF-8".into());
        } else if text.len() > MAX_LINE {
            return Err(format!("the line is longer than {MAX_LINE} bytes"));
        }
        if let Some(report) = self.report.as_mut().filter(|_| ports_report::is_line(text)) {
            return report.take(&mut self.draft, text, location).map(|()| None);
        }
        let mut warnings = Vec::new();
        let line = syntax::line(text, &mut warnings);
        if syntax::is_port_line(text)
            && let Some(why) = self.why_not_read(&line)
        {
            self.ignore(text, location, why);
            return Ok(None);
        }
        let line = line?;
        if !warnings.is_empty() {
            self.draft.warn(location, warnings.join("; "));
        }
        if !matches!(line, Statement::Nothing | Statement::Port(_)) {
            self.open = None;
        }
        match line {
            Statement::Nothing => {}
            Statement::Header(header) => self.add_node(header, location)?,
            Statement::Port(line) => self.add_port(line, location)?,
            Statement::Guid { kind, value, is_relative, port } => {
                if let Err(why) = self.numbering.set(kind, value, is_relative, port) {
                    self.ignore(text, location, &why);
                }
            }
            Statement::SystemGuid(guid) => self.system_guid = guid,
            Statement::Vendor(id) => self.vendor_id = id,
            Statement::Device(id) => self.device_id = id,
            Statement::Default(mask, bits) => self.defaults.set(mask, bits)?,
            Statement::Module(name) if name.len() > MAX_MODULE => {
                return Err(format!("a module's name may have up to {MAX_MODULE} bytes"));
            }
            Statement::Module(name) => self.module = name.to_owned(),
            Statement::Include(name) => return self.fetch(name, location, depth).map(Some),
            Statement::Do(command) => {
                if let Err(why) = self.add_fault(command) {
                    self.ignore(text, location, &why);
                }
            }
            Statement::Ignored(why) => self.ignore(text, location, &why),
        }
        Ok(None)
    }

    /// Says why a port's line is ignored, if it is of no use and stands where ibsim reads none.
    fn why_not_read(&self, line: &Result<Statement, String>) -> Option<&'static str> {
        let Some(node) = self.open else { return Some(NO_HEADER) };
        let is_of_use = matches!(line, Ok(Statement::Port(PortLine { number, .. }))
            if *number <= self.draft.spec(node).ports
                && !self.draft.by_port.contains_key(&PortId { node, number: *number }));
        (self.lines_left == 0 && !is_of_use).then_some("the node has a line for each port already")
    }

    fn ignore(&mut self, text: &str, location: SourceLine, why: &str) {
        self.draft.warn(location, format!("{} is ignored: {why}", excerpt(text)));
    }

    fn fetch(&mut self, name: &str, location: SourceLine, depth: usize) -> Result<Source, String> {
        if depth == MAX_INCLUDE_DEPTH {
            return Err(format!("includes nest over {depth} deep; does {name:?} include itself?"));
        } else if self.draft.files.len() > MAX_INCLUDES {
            return Err(format!("a topology may have up to {MAX_INCLUDES} includes"));
        }
        (self.include)(&self.draft.files[location.file], name)
            .map_err(|cause| format!("cannot include {name:?}: {cause}"))
    }

    /// A name with `#` has its module in it already.
    fn full_id(&self, id: &str) -> String {
        let is_full = self.module.is_empty() || id.contains('#');
        printable(&if is_full { id.to_owned() } else { format!("{}#{id}", self.module) })
    }

    /// As in ibsim, a command knows only the nodes and aliases above it.
    fn add_fault(&mut self, line: &str) -> Result<(), String> {
        let mut command = Command::parse(line)?;
        let unknown = || format!("no node or alias {} is defined above", excerpt(&command.node));
        let node = if command.node.contains('@') {
            let module = if command.node.starts_with('@') { &self.module } else { "" };
            let alias = self.draft.aliases.get(&format!("{module}{}", command.node));
            let port = self.draft.ends[*alias.ok_or_else(unknown)?].port;
            command.port = Some(port.number);
            port.node
        } else {
            *self.draft.ids.get(&self.full_id(&command.node)).ok_or_else(unknown)?
        };
        let spec = self.draft.spec(node);
        let ports = u8::from(spec.kind != NodeKind::Switch)..=spec.ports;
        if let Some(number) = command.port.filter(|number| !ports.contains(number)) {
            return Err(format!("{:?} has no port {number}", spec.id));
        } else if self.draft.faults.len() == MAX_FAULTS {
            return Err(format!("a topology may inject up to {MAX_FAULTS} faults"));
        }
        self.draft.faults.push((node, command.fault()?));
        Ok(())
    }

    fn add_node(&mut self, header: Header, location: SourceLine) -> Result<(), String> {
        let Header { kind, ports, description, details, .. } = header;
        let id = self.full_id(header.id);
        let node = NodeId(self.draft.records.len() as u32);
        self.ports += usize::from(ports);
        if self.draft.records.len() == MAX_NODES || self.ports > MAX_PORTS {
            return Err(format!("a fabric may have up to {MAX_NODES} nodes and {MAX_PORTS} ports"));
        } else if let Some(first) = self.draft.ids.insert(id.clone(), node) {
            let first = self.draft.cite(self.draft.records[first.0 as usize].location);
            return Err(format!("the node {id:?} is defined already, at {first}"));
        }
        let (guid, port_guid, origin) = self.numbering.next(kind, header.id, ports);
        let is_switch = kind == NodeKind::Switch;
        let end_ports = if is_switch {
            vec![EndPort { guid: port_guid.unwrap_or(0), lid: details.lid, lmc: details.lmc }]
        } else {
            vec![EndPort { guid: 0, lid: 0, lmc: 0 }; ports.into()]
        };
        let spec = NodeSpec {
            kind,
            description: if description.is_empty() { id.clone() } else { printable(description) },
            id,
            guid,
            system_guid: std::mem::take(&mut self.system_guid),
            vendor_id: std::mem::take(&mut self.vendor_id),
            device_id: self.device_id,
            ports,
            enhanced_port_0: is_switch && details.is_enhanced,
            end_ports,
        };
        self.draft.records.push(NodeRecord { spec, location, origin });
        self.open = Some(node);
        self.lines_left = ports;
        Ok(())
    }

    fn add_port(&mut self, line: PortLine, location: SourceLine) -> Result<(), String> {
        let PortLine { number, name, far_guid, details, .. } = line;
        let node = self.open.ok_or(NO_HEADER)?;
        self.lines_left = self.lines_left.saturating_sub(1);
        let port = PortId { node, number };
        let index = *self.draft.by_port.entry(port).or_insert(self.draft.ends.len());
        let spec = &mut self.draft.records[node.0 as usize].spec;
        if number > spec.ports {
            return Err(format!("{:?} has no port {number}, only {}", spec.id, spec.ports));
        } else if spec.kind != NodeKind::Switch {
            spec.end_ports[end_index(spec.kind, number)] =
                EndPort { guid: line.guid.unwrap_or(0), lid: details.lid, lmc: details.lmc };
        }
        if let Some(first) = self.draft.ends.get(index) {
            let first = self.draft.cite(first.location);
            let cause = format!("this line replaces that of {} at {first}", self.draft.name(port));
            self.draft.warn(location, cause);
        }
        let far = if line.is_alias {
            match self.draft.aliases.entry(format!("{}@{name}", self.module)) {
                Entry::Vacant(entry) => entry.insert(index),
                Entry::Occupied(entry) => {
                    let first = self.draft.ends[*entry.get()].location;
                    let first = self.draft.cite(first);
                    return Err(format!("the alias {name:?} is defined already, at {first}"));
                }
            };
            Far::Open
        } else if name.starts_with('@') {
            Far::Alias(format!("{}{name}", self.module))
        } else if name.contains('@') {
            Far::Alias(name.to_owned())
        } else {
            Far::Port(self.full_id(name), line.far_number.unwrap_or(1))
        };
        let limits = details.rate.or(details.masks.over(self.defaults));
        let end = End { port, location, far, far_guid, limits };
        match self.draft.ends.get_mut(index) {
            Some(first) => *first = end,
            None => self.draft.ends.push(end),
        }
        Ok(())
    }
}
