//! Registered memory behaves as if it were pinned. Each test is a case of tests/programs/pinned.c.

use uhca_tests::{Cmd, Sandbox, Setting, all_cores};

fn case(setting: &Setting, name: &str) -> Cmd {
    setting.server(&[&setting.sandbox.program("pinned"), name]).env("UHCA_LOG", "warn")
}

/// Runs a case through direct access, through the rings alone, and on the wire.
fn passes_on_every_path(name: &str) {
    let passes = |setting: Setting, direct| {
        let _cores = all_cores();
        case(&setting, name).env("UHCA_DIRECT", direct).succeed();
    };
    passes(Setting::shared_memory(&[]), "1");
    passes(Setting::shared_memory(&[]), "0");
    passes(Setting::wire(&[]), "1");
}

#[test]
fn a_region_keeps_its_pages_through_every_change_of_their_mapping() {
    passes_on_every_path("mappings");
}

#[test]
fn a_region_keeps_its_pages_through_free() {
    passes_on_every_path("freed");
}

#[test]
fn a_region_keeps_its_pages_through_realloc_and_the_trimming_of_heaps() {
    passes_on_every_path("heaps");
}

#[test]
fn pages_may_move_while_requests_use_them() {
    passes_on_every_path("under_load");
}

#[test]
fn it_holds_with_mapped_memory() {
    let setting = Setting::shared_memory(&[]);
    let _cores = all_cores();
    for name in ["mappings", "freed", "heaps", "under_load"] {
        case(&setting, name).env("UHCA_MAP_MEMORY", "1").succeed();
    }
}

#[test]
fn a_truncated_file_fails_the_request_and_spares_its_owner() {
    passes_on_every_path("truncated");
}

#[test]
fn pages_are_released_with_their_last_region() {
    let setting = Setting::shared_memory(&[]);
    case(&setting, "released").succeed();
}

#[test]
fn it_holds_under_jemalloc() {
    let sandbox = Sandbox::new(&["cc"]);
    // Unless it purges at once, the pages of a freed chunk stay where they are, also on hardware.
    let purging = "dirty_decay_ms:0,muzzy_decay_ms:0";
    let _cores = all_cores();
    for (retains, name) in [(true, "freed"), (false, "freed"), (true, "mappings")] {
        let command =
            sandbox.run([&sandbox.program_with("pinned", "cc", "-l:libjemalloc.so.2"), name]);
        command.env("MALLOC_CONF", format!("{purging},retain:{retains}")).succeed();
    }
}

#[test]
fn it_holds_under_the_sanitizers() {
    let sandbox = Sandbox::new(&["cc"]);
    let _cores = all_cores();
    for sanitizer in ["address", "leak", "thread"] {
        // Without a quarantine, ASan unmaps a chunk at once. The program frees nothing at its end.
        sandbox
            .run([
                &sandbox.program_with("pinned", "cc", &format!("-fsanitize={sanitizer}")),
                "freed",
            ])
            .env("ASAN_OPTIONS", "quarantine_size_mb=0")
            .env("LSAN_OPTIONS", "detect_leaks=0")
            .succeed();
    }
}
