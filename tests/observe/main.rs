//! Logs, artifacts and the timeline, as their users see them.

mod artifacts;
mod file_limit;
mod job;
mod kernel_lines;
mod kernel_timeline;
mod kernels;
mod lines;
mod matmul;
mod profilers;
mod subscriber;
mod timeline;
mod zero_cost;
