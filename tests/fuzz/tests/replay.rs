//! Every seed, and every input that once made a target fail. A target panics when a check fails.

use uhca_fuzz::{TARGETS, files};

#[test]
fn seeds_and_findings_pass() {
    for target in TARGETS {
        let seeds = (target.seeds)();
        assert!(seeds.len() > 1, "{} lacks seeds", target.name);
        println!("the seeds of {}", target.name);
        seeds.iter().for_each(|seed| (target.run)(seed));
        for (path, input) in files("tests/fuzz/findings", target.name) {
            println!("{}", path.display());
            (target.run)(&input);
        }
    }
}
