//! The `uhca` command, and the options and configuration of `uhca-eventd`.

mod capture;
mod commands;
mod config;
mod doctor;
mod inject;
mod inspect;
mod mistakes;
mod sandbox;
mod wait;
