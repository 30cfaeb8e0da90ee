//! `uhca link show`.

use std::fmt::Display;
use std::net::Ipv6Addr;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use serde::Serialize;
use uhca_control::admin::{AdminRequest, DeviceReport, PortReport};
use uhca_control::gid_order::GidOrder;
use uhca_ipc::client::Error;
use uhca_link::rdma::{KernelDevice, KernelPort};
use uhca_pages::faults::PacketFaults;

use crate::daemon::{Daemon, no_daemon, owner_of};
use crate::kernel;
use crate::owner::Owner;
use crate::{output, words};

pub fn print(only: Option<&str>, json: bool) -> Result<()> {
    let devices = only.map_or_else(all_devices, one_device)?;
    if json {
        return output::json(&devices);
    }
    for Device { name, ports, .. } in &devices {
        for Port { port, cannot_receive, .. } in ports {
            cannot_receive
                .iter()
                .for_each(|why| output::note(format_args!("{name}/{port} cannot receive: {why}")));
        }
    }
    output::bytes(devices.iter().flat_map(Device::lines).collect::<String>().as_bytes())
}

fn all_devices() -> Result<Vec<Device>> {
    // uhca's own devices are worth listing even where RDMA netlink is forbidden.
    let kernels = kernel::devices().unwrap_or_else(|error| {
        output::note(format_args!("{error:#}"));
        Vec::new()
    });
    let Some(mut daemon) = Daemon::running()? else {
        return Ok(kernels.into_iter().map(|device| Device::kernel(device, None)).collect());
    };
    let mut devices = Vec::new();
    for info in daemon.devices()? {
        devices.extend(describe(&mut daemon, &info.name)?.map(Device::new));
    }
    for name in daemon.names(AdminRequest::ListAbsent)? {
        if let Err(error) = daemon.describe(&name) {
            output::note(format_args!("{error}"));
        }
    }
    let adopted = daemon.adopted()?;
    for device in kernels {
        let report = match adopted.contains(&device.name) {
            true => describe(&mut daemon, &device.name)?,
            false => None,
        };
        devices.push(Device::kernel(device, report));
    }
    Ok(devices)
}

/// `None` if the device was deleted or released meanwhile.
fn describe(daemon: &mut Daemon, name: &str) -> Result<Option<DeviceReport>> {
    match daemon.describe(name) {
        Err(Error::Refused { errno, .. }) if errno == Errno::ENODEV as i32 => Ok(None),
        result => Ok(Some(result?)),
    }
}

fn find(name: &str) -> Result<Device> {
    let mut daemon = Daemon::running()?;
    let owner = owner_of(name, daemon.as_mut())?;
    if owner == Owner::Uhca {
        return Ok(Device::new(daemon.with_context(|| no_daemon(name))?.describe(name)?));
    }
    let device = (kernel::devices()?.into_iter().find(|device| device.name == name))
        .with_context(|| format!("the kernel has no device {name:?} at present"))?;
    let report = match daemon {
        Some(mut daemon) if owner == Owner::Adopted => describe(&mut daemon, name)?,
        _ => None,
    };
    Ok(Device::kernel(device, report))
}

fn one_device(text: &str) -> Result<Vec<Device>> {
    let (name, number) = words::device_or_port(text)?;
    let mut device = find(name)?;
    if let Some(number) = number {
        device.ports.retain(|port| port.port == number);
        ensure!(
            !device.ports.is_empty(),
            "{name} has no port {number}; `uhca link show` lists its ports"
        );
    }
    Ok(vec![device])
}

// The JSON that docs/reference/cli.md promises: add fields, but never change or remove one.

#[derive(Serialize, Default)]
#[serde(rename_all = "lowercase")]
enum Kind {
    #[default]
    Uhca,
    Kernel,
}

#[derive(Serialize, Default)]
struct Device {
    name: String,
    kind: Kind,
    adopted: bool,
    guid: String,
    automatic: bool,
    gid_order: Option<GidOrder>,
    driver: Option<String>,
    contexts: u32,
    dropped_events: u64,
    ports: Vec<Port>,
}

#[derive(Serialize, Default)]
struct Port {
    port: u8,
    state: &'static str,
    physical_state: &'static str,
    held: bool,
    hold_down_ms: u32,
    netdev: Option<String>,
    netdev_index: Option<u32>,
    /// Both are set only for an InfiniBand port.
    lid: Option<u16>,
    sm_lid: Option<u16>,
    active_mtu: Option<u32>,
    gids: Vec<Gid>,
    packet_faults: Option<Faults>,
    injected_speed_mbit: Option<u32>,
    cannot_receive: Option<String>,
    /// Whether the state is the daemon's word, not the kernel's.
    #[serde(skip)]
    followed: bool,
}

#[derive(Serialize)]
struct Faults {
    loss_percent: f64,
    duplicate_percent: f64,
    reorder_percent: f64,
    delay_us: u32,
    seed: u64,
    corrupt_percent: f64,
    rate_kbit: Option<u32>,
}

#[derive(Serialize)]
struct Gid {
    index: u16,
    gid: Ipv6Addr,
}

impl Device {
    fn new(report: DeviceReport) -> Self {
        let DeviceReport { info, automatic, driver, gid_order, ports, contexts, dropped_events } =
            report;
        let ports = (1..).zip(ports).map(|(number, port)| Port::new(number, port)).collect();
        let name = info.name;
        let guid = guid(info.guid);
        Self {
            name,
            guid,
            automatic,
            gid_order,
            driver,
            contexts,
            dropped_events,
            ports,
            ..Self::default()
        }
    }

    /// `report` is the daemon's, if it has adopted the device.
    fn kernel(device: KernelDevice, report: Option<DeviceReport>) -> Self {
        let adopted = report.is_some();
        let Self { contexts, dropped_events, mut ports, .. } =
            report.map(Self::new).unwrap_or_default();
        let ports = device.ports.into_iter().map(|port| {
            match ports.iter().position(|it| it.port == port.number && it.netdev.is_some()) {
                // These two remain the kernel's business.
                Some(at) => Port { active_mtu: None, gids: Vec::new(), ..ports.swap_remove(at) },
                None => Port::kernel(port),
            }
        });
        Self {
            name: device.name,
            kind: Kind::Kernel,
            adopted,
            guid: guid(device.guid),
            automatic: false,
            gid_order: None,
            driver: None,
            contexts,
            dropped_events,
            ports: ports.collect(),
        }
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        self.ports.iter().map(|port| {
            let netdev = port.netdev.as_ref().map(|name| {
                let absent = if port.netdev_index.is_none() { " absent" } else { "" };
                format!(" netdev {}{absent}", name.escape_debug())
            });
            let driver = self.driver.as_ref().map(|it| format!(" driver {}", it.escape_debug()));
            let lids = port.lid.zip(port.sm_lid).map(|(own, sm)| format!(" lid {own} sm_lid {sm}"));
            format!(
                "link {}/{} state {} physical_state {}{}{}{}{}{}{}{}{}{}{}\n",
                self.name.escape_debug(),
                port.port,
                port.state,
                port.physical_state,
                netdev.or(lids).unwrap_or_default(),
                driver.unwrap_or_default(),
                unless_zero("hold-down", port.hold_down_ms, "ms"),
                unless_zero("contexts", self.contexts, ""),
                unless_zero("dropped_events", self.dropped_events, ""),
                port.packet_faults.as_ref().map(Faults::words).unwrap_or_default(),
                rate_words("speed", port.injected_speed_mbit.map(|mbit| mbit * 1000)),
                if port.held { " held" } else { "" },
                if port.cannot_receive.is_some() { " cannot-receive" } else { "" },
                match self.kind {
                    Kind::Uhca => "",
                    Kind::Kernel if port.followed => " adopted",
                    Kind::Kernel => " kernel",
                },
            )
        })
    }
}

fn guid(guid: u64) -> String {
    [48, 32, 16, 0].map(|shift| format!("{:04x}", (guid >> shift) as u16)).join(":")
}

impl Faults {
    fn new(faults: PacketFaults) -> Option<Self> {
        (!faults.is_none()).then(|| Self {
            loss_percent: words::percent(faults.loss),
            duplicate_percent: words::percent(faults.duplicate),
            reorder_percent: words::percent(faults.reorder),
            delay_us: faults.delay_micros,
            seed: faults.seed,
            corrupt_percent: words::percent(faults.corrupt),
            rate_kbit: (faults.rate_kbit != 0).then_some(faults.rate_kbit),
        })
    }

    fn words(&self) -> String {
        [
            unless_zero("loss", self.loss_percent, "%"),
            unless_zero("corrupt", self.corrupt_percent, "%"),
            unless_zero("duplicate", self.duplicate_percent, "%"),
            unless_zero("reorder", self.reorder_percent, "%"),
            unless_zero("delay", self.delay_us, "us"),
            rate_words("rate", self.rate_kbit),
            unless_zero("seed", self.seed, ""),
        ]
        .concat()
    }
}

fn rate_words(name: &str, kbit: Option<u32>) -> String {
    kbit.map(|kbit| format!(" {name} {}", words::rate_name(kbit))).unwrap_or_default()
}

fn unless_zero<T: Default + Display + PartialEq>(name: &str, value: T, unit: &str) -> String {
    if value == T::default() { String::new() } else { format!(" {name} {value}{unit}") }
}

impl Port {
    fn new(port: u8, report: PortReport) -> Self {
        Self {
            port,
            state: words::state_name(report.state),
            physical_state: words::physical_state_name(report.phys_state),
            held: report.held,
            hold_down_ms: report.hold_down_millis,
            packet_faults: Faults::new(report.faults),
            injected_speed_mbit: report.injected_speed.map(|speed| speed.mbit),
            netdev: Some(report.netdev).filter(|name| !name.is_empty()),
            netdev_index: (report.ifindex != 0).then_some(report.ifindex),
            lid: report.lids.map(|(lid, _)| lid),
            sm_lid: report.lids.map(|(_, sm_lid)| sm_lid),
            active_mtu: Some(128 << report.active_mtu),
            gids: report.gids.iter().map(|&(index, gid)| Gid { index, gid: gid.into() }).collect(),
            cannot_receive: report.cannot_receive,
            followed: true,
        }
    }

    fn kernel(port: KernelPort) -> Self {
        let (netdev_index, netdev) = port.netdev.unzip();
        Self {
            port: port.number,
            state: words::state_name(port.state),
            physical_state: words::physical_state_name(port.phys_state),
            netdev,
            netdev_index,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_kernel_device_shows_the_kernels_states() {
        let netdev = Some((3, "eth0".into()));
        let ports = vec![
            KernelPort { number: 1, state: 2, phys_state: 5, netdev: None, infiniband: true },
            KernelPort { number: 2, state: 1, phys_state: 3, netdev, infiniband: false },
        ];
        let device = KernelDevice { index: 0, name: "mlx4_0".into(), guid: 0xab_0000_0001, ports };
        let device = Device::kernel(device, None);
        assert_eq!(
            device.lines().collect::<String>(),
            "link mlx4_0/1 state INIT physical_state LINK_UP kernel\n\
             link mlx4_0/2 state DOWN physical_state DISABLED netdev eth0 kernel\n"
        );
        let it = serde_json::to_value(device).unwrap();
        assert_eq!(
            json!([it["kind"], it["adopted"], it["guid"], it["ports"][0]["netdev"]]),
            json!(["kernel", false, "0000:00ab:0000:0001", null])
        );
    }
}
