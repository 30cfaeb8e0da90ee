//! Connection management through the stock librdmacm.

mod commands;
mod connections;
mod gids;
mod groups;
mod stock_programs;
mod xrc;
