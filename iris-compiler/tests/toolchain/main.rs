//! Targets, the external tools, the kernel cache and dumps, through the compiler's public API.

mod cache;
mod dump;
mod targets;
mod tools;

use iris_compiler::ir::{Access, Addressing, Builder, Kernel, Lanes, Live, LoadCache, Location, Op};
use iris_compiler::ir::{Scalar, Shape, StoreCache, Type};
use iris_compiler::{Gfx, Sm, Target};

const NVIDIA: Target = Target::Nvidia(Sm::Sm90);
const AMD: Target = Target::Amd(Gfx::Gfx942);

/// A kernel that copies one full tile.
fn copy(lanes: u32) -> Kernel {
    let mut ir = Builder::new("copy_tile", Location { file: "copy.rs".into(), line: 1 });
    let (source, destination) = (ir.param("source", Scalar::Ptr), ir.param("destination", Scalar::Ptr));
    let (shape, cols) = (Shape::line(lanes), ir.constant(u64::from(lanes)));
    let live = Live { rows: ir.constant(1u64), cols, mask: ir.constant(true) };
    let lanes = Some(Lanes { shape, addressing: Addressing::Rows { stride: cols }, live });
    let access = |base| Access { element: Scalar::F32, base, lanes };
    let tile = Type { scalar: Scalar::F32, shape: Some(shape) };
    let value = ir.value(Op::Load { access: access(source), cache: LoadCache::Default }, tile);
    ir.effect(Op::Store { access: access(destination), value, cache: StoreCache::Default });
    ir.finish()
}

#[track_caller]
fn assert_mentions(error: impl ToString, expected: &[&str]) {
    let message = error.to_string();
    for part in expected {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}
