//! The attribute macros of Iris.

mod body;
mod entry;
mod function;
mod kernel;
mod test;

use proc_macro::TokenStream;

use function::Kind;

/// Makes a function a kernel, which each program of a launch's grid runs on the device.
///
/// The body is written in the language of `iris::lang`. The function stays callable from other kernels, and a type of
/// the same name gets two functions for the host, with the kernel's generic parameters:
///
/// | Function | Effect |
/// |---|---|
/// | `launch(queue, grid, arguments…)` | queues the kernel on a context or a stream, and compiles it if it is new |
/// | `kernel(comptime arguments…)` | gives the instantiation, to prepare it or to read its IR |
///
/// A parameter marked `#[comptime]` is a constant in the compiled code. Each launch is logged with its arguments,
/// which are formatted only if the line is on.
///
/// | Argument | Meaning | Default |
/// |---|---|---|
/// | `level = "trace"` | the level of the launch's log line | `"debug"` |
/// | `skip(a, b)` | parameters to leave out of that line | none |
#[proc_macro_attribute]
pub fn iris_kernel(args: TokenStream, item: TokenStream) -> TokenStream {
    kernel::expand(args.into(), item.into()).into()
}

/// Lets kernels call a function, or the methods of a trait or an `impl` block, from any crate.
///
/// A trait and each of its implementations need it. Parameters may be `#[comptime]`.
/// Kernels inline what they call, so recursion must end on a comptime value.
#[proc_macro_attribute]
pub fn iris_fn(args: TokenStream, item: TokenStream) -> TokenStream {
    function::expand(args.into(), item.into(), Kind::User).into()
}

/// `#[iris_fn]` for the language's own functions. It adds `#[track_caller]`, so that faults name the user's line.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn builtin(args: TokenStream, item: TokenStream) -> TokenStream {
    function::expand(args.into(), item.into(), Kind::Builtin).into()
}

/// As `#[builtin]`, for a function that gets no twin because its body records the IR itself.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn primitive(args: TokenStream, item: TokenStream) -> TokenStream {
    function::expand(args.into(), item.into(), Kind::Primitive).into()
}

/// It opens a hook at the start of the function, and closes the hook when the function returns.
#[proc_macro_attribute]
pub fn entry(args: TokenStream, item: TokenStream) -> TokenStream {
    entry::expand(args.into(), item.into()).into()
}

/// Runs `fn(ctx: &Context) -> Result<()>` on every rank, as one test for each world that the arguments describe.
///
/// | Argument | Values | Default |
/// |---|---|---|
/// | `ranks` | world sizes: `2`, `[1, 2, 8]` | `[1, 2, 4]` |
/// | `run_as` | `threads`, `processes`, or `all` | `threads` |
/// | `devices` | a list of devices, or `all` for `[reference, cpu, simt32, simt64]` | the default device |
/// | `allocators` | `fixed`, `vmem`, or `all` | `IRIS_ALLOCATOR` |
/// | `heap_size` | `"256M"` | `IRIS_HEAP_SIZE`, or 64 MiB |
/// | `timeout` | `"5s"`, `"off"` | `IRIS_TIMEOUT`, or 60 s |
///
/// The tests are in a module with the function's name, as `my_test::cpu_ranks_2`. `IRIS_DEVICE` moves all of them to
/// that device, and `IRIS_TEST_RANKS=1,2` to those sizes. If a rank fails, the test fails with the first cause.
#[proc_macro_attribute]
pub fn test(args: TokenStream, item: TokenStream) -> TokenStream {
    test::expand(args.into(), item.into()).into()
}
