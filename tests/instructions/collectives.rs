//! The collectives' kernels pass the vendors' assemblers and linkers, with no spills.

use std::fs;

use iris::compiler::{Sm, Target};
use iris::prelude::*;
use iris::{DeviceKind, Result, Settings};

use crate::assembly::{Listing, Stack, assemble};

/// The name and the assembly of each kernel, from the artifacts of a run that launches them all.
fn kernels(target: Target, file: &str) -> Result<Vec<(String, String)>> {
    let folder = tempfile::tempdir().unwrap();
    let mut settings = Settings::from_env()?;
    (settings.device, settings.heap_size) = (Some(DeviceKind::Reference), 64 << 20);
    settings.log_level = iris::log::LevelFilter::WARN;
    (settings.kernel_artifacts_dir, settings.dump_targets) = (Some(folder.path().into()), vec![target]);
    iris::run_ranks_with(settings, 3, |ctx| {
        let (group, data) = (ctx.world_group()?, ctx.zeros::<bf16>(3)?);
        for algorithm in [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Ring, Algorithm::Atomic] {
            group.all_reduce_with(&data, &data, ReduceOp::Sum, algorithm)?;
        }
        // SAFETY: the buffer outlives the barrier below.
        let foreign = unsafe { ctx.foreign(data.as_ptr(), 3) };
        group.all_reduce_with(&foreign, &foreign, ReduceOp::Sum, Algorithm::TwoShot)?;
        group.all_to_all_v(&data, &[1; 3], &data, &[1; 3])?;
        group.all_to_all(&data, &data)?;
        group.send_receive(&data.slice(..1)?, ctx.next_rank(), &data.slice(1..2)?, ctx.previous_rank())?;
        group.agree::<f32>("nothing", &[])?;
        ctx.barrier()
    })?;
    let kernels = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap());
    let read = |kernel: fs::DirEntry| {
        let text = fs::read_to_string(kernel.path().join(target.name()).join(file)).ok()?;
        Some((kernel.file_name().into_string().unwrap(), text))
    };
    let kernels: Vec<_> = kernels.filter_map(read).collect();
    assert_eq!(kernels.len(), 10);
    Ok(kernels)
}

fn check_width(name: &str, text: &str) {
    if name.contains("reduce")
        || name.contains("transfer")
        || (name.contains("exchange") && !name.contains("short"))
    {
        for is_store in [false, true] {
            let listing = Listing::parse(text);
            assert!(
                listing.transfers().any(|it| it.bytes == 16 && it.is_store == is_store),
                "{name}:\n{text}"
            );
        }
    }
}

#[test]
#[ignore = "needs half a minute of compiling"]
fn they_move_sixteen_bytes_at_a_time_in_registers_on_amd() -> Result<()> {
    for (name, text) in kernels("gfx942".parse().unwrap(), "asm.s")? {
        assert!(text.contains(".private_segment_fixed_size: 0\n"), "{name}:\n{text}");
        check_width(&name, &text);
    }
    Ok(())
}

#[test]
#[ignore = "needs ptxas"]
fn they_move_sixteen_bytes_at_a_time_in_registers_on_nvidia() -> Result<()> {
    for (name, ptx) in kernels(Target::Nvidia(Sm::Sm90), "asm.ptx")? {
        assemble(ptx.as_bytes(), Target::Nvidia(Sm::Sm90), Stack::Forbidden);
        check_width(&name, &ptx);
    }
    Ok(())
}
