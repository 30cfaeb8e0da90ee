fn main() {
    // libibverbs keeps pointers into this library, so a dlclose must never unmap it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
