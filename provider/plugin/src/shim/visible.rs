//! Which of the daemon's devices a program sees.

use uhca_ipc::location;
use uhca_pages::device::DeviceInfo;

use crate::client::Session;

/// The devices that the program sees, in the daemon's order unless the program has its own.
pub fn devices(session: &Session) -> Result<Vec<DeviceInfo>, uhca_ipc::client::Error> {
    Ok(select(&session.devices()?, wanted().as_deref()))
}

/// The devices outside the fabric that the program sees, or `None` for all. On an HCA the default is none.
pub fn wanted() -> Option<String> {
    let names = std::env::var_os(location::DEVICES_VAR);
    names
        .map(|it| it.to_string_lossy().into_owned())
        .or(location::placement().map(|_| String::new()))
}

pub fn select(all: &[DeviceInfo], wanted: Option<&str>) -> Vec<DeviceInfo> {
    let Some(wanted) = wanted else { return all.to_vec() };
    let hcas = all.iter().filter(|device| device.is_of_fabric());
    let mut chosen: Vec<_> = hcas.cloned().collect();
    for name in wanted.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        match all.iter().find(|device| device.name == name) {
            Some(device) if !chosen.contains(device) => chosen.push(device.clone()),
            Some(_) => {}
            None => log::warn!("{} names {name:?}, which is no device", location::DEVICES_VAR),
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use uhca_pages::device::DeviceId;

    use super::*;

    #[test]
    fn the_variable_chooses_and_orders_devices() {
        let all = ["a", "b", "c"].map(|name| DeviceInfo {
            link_layer: uhca_pages::device::LinkLayer::Ethernet,
            id: DeviceId(1),
            name: name.into(),
            guid: 1,
            system_guid: 1,
            ports: 1,
            has_driver: false,
        });
        let names =
            |wanted| -> Vec<_> { select(&all, wanted).into_iter().map(|d| d.name).collect() };
        assert_eq!(names(None), ["a", "b", "c"]);
        assert_eq!(names(Some("c, a,,gone,c")), ["c", "a"]);
        assert!(names(Some("")).is_empty());
    }
}
