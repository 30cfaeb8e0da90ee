//! How the provider gets into a program; docs/internals/loading.md gives the outline.
//!
//! There are two ways in. Preloaded, the library's `socket` is called when libibverbs looks for
//! devices. As a plain plugin, libibverbs loads it and its constructor runs. Neither changes
//! anything unless a daemon answers.

mod cm_hooks;
mod devices;
mod failing;
mod hooks;
mod ioctl;
pub mod listing;
mod numa;
mod sysfs;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use crate::client::{self, Session};
use crate::process::boundary::{self, uncancellable};
use crate::process::elf::{self, SharedObject};
use crate::process::fork::Global;
use crate::process::logging;
use crate::verbs::library::Libibverbs;

#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

/// Runs in every process that preloads the library, so there it only looks at its own file name:
/// libibverbs always loads a plugin as NAME-rdmavNN.so.
extern "C" fn on_load() {
    boundary::status(|| {
        let own = elf::file_name_at(on_load as *const c_void).unwrap_or_default();
        if own.contains("-rdmav") && !other_copy_is_preloaded(own) {
            uncancellable(|| match std::env::var_os("SYSFS_PATH") {
                Some(_) => _ = activate(),
                None => serve_adopted_only(),
            });
        }
        Ok(())
    });
}

/// An installed plugin is loaded into every program on the kernel's devices, and cannot list its
/// own there. So it holds no connection, and never speaks unasked.
fn serve_adopted_only() {
    logging::init();
    for library in libibverbs_copies().iter().filter(|_| crate::shim::adopted::is_daemon_there()) {
        if let Err(reason) = hooks::install(library) {
            log::warn!("cannot serve adopted devices in {}: {reason}", library.path());
        }
    }
}

fn libibverbs_copies() -> Vec<SharedObject> {
    SharedObject::defining(c"_verbs_init_and_alloc_context")
}

/// Whether, say, a build tree's library is preloaded and this is the installed one. Two copies may
/// have equal names, but each has a string of its own.
fn other_copy_is_preloaded(own: &str) -> bool {
    elf::first_interposer()
        .is_some_and(|name| name.starts_with("libuhca") && !std::ptr::eq(name, own))
}

/// Makes the provider known to each libibverbs, once. Returns whether uhca's devices may be
/// listed: a daemon is there, and the process has either no libibverbs or one that is served.
pub fn activate() -> bool {
    logging::init();
    if Session::current().map_err(client::report).is_err() {
        return false;
    }
    let copies = libibverbs_copies();
    let is_active = copies.iter().filter(|object| serve(object)).count() > 0;
    // This is done each time, since librdmacm may have been loaded since the last.
    if is_active {
        cm_hooks::install();
    }
    is_active || copies.is_empty()
}

fn serve(object: &SharedObject) -> bool {
    /// Whether each copy could be served, by its address.
    static SERVED: Global<BTreeMap<usize, Arc<OnceLock<bool>>>> = Global::new(BTreeMap::new());
    let outcome = SERVED.with(|all| all.entry(object.base()).or_default().clone());
    *outcome.get_or_init(|| {
        let installed = Libibverbs::load(object).and_then(|library| {
            hooks::install(object)?;
            failing::install(object)?;
            devices::register(library);
            Ok(())
        });
        let complain = |reason: &String| {
            logging::complain(format_args!("cannot use {}: {reason}", object.path()));
        };
        installed.inspect_err(complain).is_ok()
    })
}
