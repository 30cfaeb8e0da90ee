//! How the provider gets into a program; docs/loading.md gives the outline.
//!
//! There are two ways in. Preloaded, the library's `nl_connect` is called when libibverbs looks for
//! devices. As a plain plugin, libibverbs loads it and its constructor runs. Neither changes
//! anything unless a daemon answers.

mod cm_hooks;
mod devices;
pub mod elf;
mod hooks;
mod ioctl;
pub mod library;
mod netlink;
mod nldev;
mod numa;
mod sysfs;
mod umad_hooks;

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

pub use self::devices::visible as visible_devices;
use self::elf::Object;
use self::library::Libibverbs;
pub use self::umad_hooks::install as install_umad_hooks;
use crate::boundary::{self, uncancellable};
use crate::logging;
use crate::session::{self, Session};

/// libnl's NLE_FAILURE.
const NL_FAILURE: c_int = -1;

/// Stands in for libnl's function of this name, which libibverbs calls before every listing.
///
/// # Safety
/// As for libnl's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nl_connect(socket: *mut c_void, protocol: c_int) -> c_int {
    let connect = || {
        let Some(real) = netlink::real_connect() else { return NL_FAILURE };
        // SAFETY: the caller's arguments go to the function that they were meant for.
        let result = unsafe { real(socket, protocol) };
        let errno = nix::errno::Errno::last();
        // SAFETY: the socket is the caller's, and valid.
        if protocol == libc::NETLINK_RDMA && activate() && unsafe { netlink::attach(socket) } {
            return 0;
        }
        errno.set();
        result
    };
    boundary::guard(|| Ok(uncancellable(connect))).unwrap_or(NL_FAILURE)
}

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
    let library = Object::find("libibverbs").filter(|_| crate::adopted::is_daemon_there());
    if let Some(Err(reason)) = library.map(|library| hooks::install(&library)) {
        log::warn!("cannot serve adopted devices in this libibverbs: {reason}");
    }
}

/// Whether, say, a build tree's library is preloaded and this is the installed one. Two copies may
/// have equal names, but each has a string of its own.
fn other_copy_is_preloaded(own: &str) -> bool {
    elf::file_name_at(elf::global_symbol(c"nl_connect"))
        .is_some_and(|name| name.starts_with("libuhca") && !std::ptr::eq(name, own))
}

/// Whether this library's exports stand before libc's.
pub fn is_preloaded() -> bool {
    let own = elf::file_name_at(on_load as *const c_void);
    let global = elf::file_name_at(elf::global_symbol(c"nl_connect"));
    own.zip(global).is_some_and(|(own, global)| std::ptr::eq(own, global))
}

/// Makes the provider known to libibverbs, once. Returns whether it is, and a daemon is there.
fn activate() -> bool {
    static ACTIVE: OnceLock<bool> = OnceLock::new();
    logging::init();
    let Some(object) = Object::find("libibverbs") else { return false };
    if Session::current().map_err(session::report).is_err() {
        return false;
    }
    let active = *ACTIVE.get_or_init(|| {
        let installed = Libibverbs::load(&object).and_then(|library| {
            hooks::install(&object)?;
            devices::register(library);
            Ok(())
        });
        let complain = |reason: &String| {
            logging::complain(format_args!("cannot use {}: {reason}", object.path()));
        };
        installed.inspect_err(complain).is_ok()
    });
    // Each time, since librdmacm may have been loaded since the last.
    if active {
        cm_hooks::install();
    }
    active
}
