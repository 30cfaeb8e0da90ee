//! Connection management through the stock librdmacm.

mod connections;
mod stock_programs;
