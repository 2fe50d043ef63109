//! `iris dump`: prints a library kernel at one stage of its compilation. It needs no device.

use std::io::{self, Write};

use clap::ValueHint;
use clap::builder::PossibleValuesParser;
use iris::compiler::{Stage, Target};
use iris::kernel::Kernel;
use iris::kernels::catalog::{self, NamedKernel, Variant};
use iris::prelude::{LoadCache, StoreCache, bf16, f16};

use super::Result;
use super::dtype::{Dtype, with_dtype};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iris dump put --target sm_90 --store-cache .wt
  iris dump matmul --target gfx942 --dtype bf16 --stage ir_post_fusion")]
pub struct Args {
    /// The library kernel
    #[arg(ignore_case = true, value_parser = PossibleValuesParser::new(kernels(Dtype::F32).iter().map(|kernel| kernel.0)))]
    kernel: String,
    /// What to compile for: host, sm_90, gfx942, or another that `iris info` lists
    #[arg(long, default_value = "host", value_hint = ValueHint::Other)]
    target: Target,
    /// What to print: ir_pre_fusion, the name of a pass, ir_post_fusion, layouts, llvm_ir or asm
    #[arg(long, default_value = "asm", value_hint = ValueHint::Other)]
    stage: Stage,
    /// For a transfer, the modifier of its loads: .ca, .cg, .cs or .cv
    #[arg(long, value_name = "MODIFIER")]
    load_cache: Option<LoadCache>,
    /// The modifier of the kernel's stores: .wb, .cg, .cs or .wt
    #[arg(long, value_name = "MODIFIER")]
    store_cache: Option<StoreCache>,
    /// The element type
    #[arg(long, default_value = "f32", ignore_case = true)]
    dtype: Dtype,
    /// For a matmul: the kernel that adds a bias
    #[arg(long)]
    bias: bool,
    /// On a GPU: the variant for any arguments, not the one for those that are aligned and disjoint
    #[arg(long)]
    general: bool,
}

/// The library's kernels for `dtype`. Every kernel exists for `f32`.
fn kernels(dtype: Dtype) -> Vec<NamedKernel> {
    let products = match dtype {
        Dtype::F16 => catalog::for_factors::<f16, f16>(),
        Dtype::Bf16 => catalog::for_factors::<bf16, bf16>(),
        Dtype::F32 => catalog::for_factors::<f32, f32>(),
        _ => Vec::new(),
    };
    [with_dtype!(dtype, T => catalog::for_numbers::<T>()), products].concat()
}

pub fn run(args: Args) -> Result {
    let entry = kernels(args.dtype).into_iter().find(|(name, _)| name.eq_ignore_ascii_case(&args.kernel));
    let (_, instantiate) = entry.ok_or_else(|| format!("{} takes --dtype f32, f16 or bf16", args.kernel))?;
    let usual = Variant::usual(args.target);
    let variant = Variant {
        load: args.load_cache.unwrap_or(usual.load),
        store: args.store_cache.unwrap_or(usual.store),
        has_bias: args.bias,
        ..usual
    };
    let kernel = instantiate(variant)?;
    // An option does not apply to a kernel if leaving it out gives the same instantiation.
    for (option, is_given, without) in [
        ("--load-cache", variant.load != usual.load, Variant { load: usual.load, ..variant }),
        ("--store-cache", variant.store != usual.store, Variant { store: usual.store, ..variant }),
        ("--bias", variant.has_bias, Variant { has_bias: false, ..variant }),
    ] {
        if is_given && std::ptr::eq(kernel, instantiate(without)?) {
            Err(format!("{option} does not apply to {}", args.kernel))?;
        }
    }
    let dump = if args.general { Kernel::dump } else { Kernel::dump_fast };
    Ok(io::stdout().write_all(dump(kernel, args.target, args.stage)?.as_bytes())?)
}
