//! Connection management through the stock librdmacm.

mod commands;
mod connections;
mod gids;
mod stock_programs;
mod xrc;
