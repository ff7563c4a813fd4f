//! `rlhf-data`: turns datasets into tokenized Parquet.
//!
//! A recipe says what one record becomes. Everything else is shared, and takes two passes. The first
//! reads and converts on all threads into a temporary spool, because which rows are held out is known
//! only at the end. The second deals the spool out to the two files.

mod account;
mod cli;
mod convert;
mod deal;
mod destination;
mod dropped;
mod encode;
mod in_order;
mod inspect;
mod layout;
mod manifest;
mod numpy_random;
mod prepare;
mod recipe;
mod shaped;
mod shard;
mod sieve;
mod sources;
mod split;
mod spool;
mod write;

pub use cli::Cli;
