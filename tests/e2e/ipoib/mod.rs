//! IP over InfiniBand, between network namespaces that only the fabric joins.
//!
//! In two-spine, node0001 and node0002 are on ports 1 and 2 of leaf01, and node0003 and node0004 on
//! those of leaf02. Port 3 of each leaf leads to spine01, and port 4 to spine02.

mod addresses;
mod changes;
mod cm;
mod errors;
mod groups;
mod traffic;
