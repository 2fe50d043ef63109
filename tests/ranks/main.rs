//! Ranks, launchers, the symmetric heap and buffers, through the public API and the `iris` command.

mod autotune;
mod buffers;
mod chaos;
mod collectives;
mod faults;
mod hangs;
mod heap;
mod kernels;
mod launchers;
mod long_waits;
mod run;
mod spins;
mod start;
mod stream_barriers;
mod support;
mod test_attribute;
mod unreported;
