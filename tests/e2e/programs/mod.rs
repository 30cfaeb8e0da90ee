//! Stock programs and middleware, unmodified.

mod middleware;
mod pingpong_perftest;
