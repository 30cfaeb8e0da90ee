//! Generates the public types of libibverbs and the kernel's RDMA interface from the system's headers.

use std::path::PathBuf;

const HEADERS: &str = "
#include <infiniband/verbs.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_netlink.h>
#include <rdma/rdma_user_cm.h>
#include <rdma/rdma_user_ioctl_cmds.h>
";

/// `verbs_context` grows at its front, so only the places of its fields from its end are sure.
#[derive(Debug)]
struct Renaming;

impl bindgen::callbacks::ParseCallbacks for Renaming {
    fn item_name(&self, item: bindgen::callbacks::ItemInfo) -> Option<String> {
        (item.name == "verbs_context").then(|| "verbs_context_tail".into())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bindings = bindgen::builder()
        .header_contents("uhca.h", HEADERS)
        .allowlist_file(".*/(infiniband|rdma)/[^/]*")
        // Its layout differs between releases, so the build's idea of it must not be used.
        .blocklist_type("ibv_qp_ex")
        .parse_callbacks(Box::new(Renaming))
        // Nothing links against libibverbs: the plugin uses the copy that the program loaded.
        .ignore_functions()
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
        .generate()
        .map_err(|error| {
            format!("{error}; install libibverbs-dev (Debian) or rdma-core-devel (Fedora)")
        })?;
    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    Ok(bindings.write_to_file(out.join("bindings.rs"))?)
}
