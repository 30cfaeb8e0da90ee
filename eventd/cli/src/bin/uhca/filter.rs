//! The words that narrow `uhca resource` and `uhca statistic`, such as `link uhca0/1 pid 7`.

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::User;
use uhca_control::admin::Counted;
use uhca_pages::device::DeviceInfo;

use crate::daemon::Daemon;
use crate::{output, words};

#[derive(Default)]
pub struct Filter {
    device: Option<String>,
    pub port: Option<u8>,
    pub pid: Option<u32>,
    pub user: Option<Counted>,
}

impl Filter {
    /// `usage` is the command's form, for errors.
    pub fn parse(words: &[String], usage: &str) -> Result<Self> {
        let mut filter = Self::default();
        for pair in words.chunks(2) {
            match (pair[0].as_str(), pair.get(1)) {
                ("link" | "dev", Some(text)) if filter.device.is_none() => {
                    let (name, port) = words::device_or_port(text)?;
                    filter.device = Some(name.to_owned());
                    filter.port = port;
                }
                ("pid", Some(text)) if filter.pid.is_none() => {
                    let pid = text.parse().ok();
                    filter.pid =
                        Some(pid.with_context(|| format!("{text:?} is not a process id"))?);
                }
                ("user", Some(text)) if filter.user.is_none() && usage.contains("user") => {
                    filter.user = Some(counted(text)?);
                }
                _ => bail!("cannot use {:?} here; write `{usage}`", pair.join(" ")),
            }
        }
        Ok(filter)
    }

    /// The daemon, if one runs, and the devices that pass.
    pub fn devices(&self) -> Result<Option<(Daemon, Vec<DeviceInfo>)>> {
        let Some(name) = &self.device else {
            let Some(mut daemon) = Daemon::running()? else {
                output::note("no daemon is running, so there is nothing to show");
                return Ok(None);
            };
            let devices = daemon.devices()?;
            return Ok(Some((daemon, devices)));
        };
        let mut daemon =
            Daemon::with_own_device(name, "iproute2's `rdma` has its counters and objects")?;
        let device = daemon.describe(name)?.info;
        if let Some(port) = self.port {
            ensure!(
                (1..=device.ports).contains(&port),
                "{name} has no port {port}; `uhca link show` lists its ports"
            );
        }
        Ok(Some((daemon, vec![device])))
    }

    pub fn has_port(&self, port: Option<u8>) -> bool {
        self.port.is_none() || self.port == port
    }
}

fn counted(user: &str) -> Result<Counted> {
    if user == "all" {
        return Ok(Counted::Everybody);
    }
    let id = user.parse().ok().or_else(|| Some(User::from_name(user).ok()??.uid.as_raw()));
    id.map(Counted::User)
        .with_context(|| format!("there is no user {user:?}; give a name, a number or `all`"))
}
