//! Thin layers over the operating system, which know nothing of the services.

pub mod client_fd;
pub mod clock;
pub mod process;
pub mod systemd;
pub mod watch;
pub mod worker;
