//! IP between stock programs.

use crate::rig::Rig;

#[test]
fn ping_crosses_the_fabric_at_every_size() {
    let Some(rig) = Rig::new(&[]) else { return };
    let [(a, mut near), (_b, far)] = [2, 3].map(|number| rig.host(number));
    for (address, fits) in [("10.0.0.3", 2044 - 28), ("fd00::3", 2044 - 48)] {
        a.reach(address);
        let ping = |options: String| a.command(&format!("ping -n -c 1 {options} {address}"));
        ping(format!("-M do -s {fits}")).succeed();
        ping(format!("-M do -s {}", fits + 1)).output().assert_contains("too long");
        let fragmented = ping("-s 60000 -p 0123456789abcd".into()).succeed();
        assert!(!fragmented.stdout.contains("wrong data"), "{fragmented}");
    }
    assert_eq!(near.dropped()["too_long"], 0);
    near.stop();
    far.stop();
}
