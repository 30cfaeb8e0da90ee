//! How the library gets into a program, and the paths that it stands in for.

mod library;
mod netlink;
mod sysfs;
