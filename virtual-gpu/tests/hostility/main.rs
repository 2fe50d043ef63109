//! The choices that break a wrong kernel. Each test has a right kernel, and versions of it with one mistake.

mod hopper;
mod threads;
