//! The C ABI of libibverbs, public and provider side.
