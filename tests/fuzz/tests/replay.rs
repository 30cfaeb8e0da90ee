//! Every seed, and every input that once made a target fail.

use uhca_fuzz::{TARGETS, files};

#[test]
fn seeds_pass() {
    for target in TARGETS {
        let seeds = (target.seeds)();
        assert!(seeds.len() > 1, "{} lacks seeds", target.name);
        seeds.iter().for_each(|seed| (target.run)(seed));
    }
}

/// A finding's extension names its target.
#[test]
fn findings_pass() {
    for target in TARGETS {
        for (path, input) in files("tests/fuzz/findings", target.name) {
            println!("{}", path.display());
            (target.run)(&input);
        }
    }
}
