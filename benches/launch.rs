//! Times a warm launch of one program. On `cuda` it also times a bare `cuLaunchKernel`.
//!
//! `cargo bench --bench launch`

#[path = "../src/cli/bench/timing.rs"]
mod timing;

use std::error::Error;
use std::ffi::CStr;

use iris::DeviceKind;
use iris::device::cudarc::driver::{result, sys};
use iris::prelude::*;

use timing::{Implementation, compare};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BARE_PTX: &CStr = c"
.version 8.0
.target sm_80
.address_size 64
.visible .entry mark(.param .u64 flag) .maxntid 32, 1, 1
{
    .reg .u64 %address;
    ld.param.u64 %address, [flag];
    st.u32 [%address], 2;
    ret;
}
";

#[iris_kernel]
fn mark(flag: View<u32>) {
    flag[0] = 1;
}

fn main() -> Result<()> {
    let ctx = iris::init()?;
    let flag = ctx.zeros::<u32>(1)?;
    let mut implementations =
        vec![Implementation::on_stream(&ctx, "Iris", || Ok(mark::launch(&ctx, 1, &flag)?))];
    if ctx.device() == DeviceKind::Cuda {
        implementations.push(bare_launch(&ctx, &flag)?);
    }
    for (written, implementation) in (1..).zip(&implementations) {
        (implementation.time)(0)?;
        if flag.to_vec()? != [written] {
            return Err(format!("{} did not run its kernel", implementation.name).into());
        }
    }
    let times = compare(&ctx, &implementations)?;
    println!("Iris on {}: {:.3} µs a launch", ctx.device(), times.seconds * 1e6);
    if let Some((name, seconds)) = times.baseline {
        println!("{name} on {}: {:.3} µs a launch", ctx.device(), seconds * 1e6);
        println!("ratio: {:.2}", times.seconds / seconds);
    }
    Ok(ctx.barrier()?)
}

fn bare_launch<'a>(ctx: &'a Context, flag: &'a Buffer<u32>) -> Result<Implementation<'a>> {
    let stream: sys::CUstream = ctx.default_stream().as_raw().ok_or("cuda has no raw stream")?.cast();
    // SAFETY: the PTX is a C string, and Iris has left the GPU's context bound to this thread.
    let function = unsafe {
        result::module::get_function(result::module::load_data(BARE_PTX.as_ptr().cast())?, c"mark".into())
    }?;
    Ok(Implementation::on_stream(ctx, "cuLaunchKernel", move || {
        let mut address = flag.as_ptr();
        // SAFETY: the kernel takes one address and writes one `u32` there, and `on_stream` waits for the stream.
        Ok(unsafe {
            result::launch_kernel(
                function,
                (1, 1, 1),
                (32, 1, 1),
                0,
                stream,
                &mut [(&raw mut address).cast()],
            )
        }?)
    }))
}
