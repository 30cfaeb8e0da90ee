//! End-to-end tests of uhca with stock programs.
