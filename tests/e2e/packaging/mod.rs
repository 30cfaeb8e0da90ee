//! What packages and the Makefile rely on.

mod scripts;
mod service;
