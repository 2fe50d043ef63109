//! Line tables, so that debuggers and profilers show the kernel's Rust source.

use std::collections::HashMap;
use std::ffi::{c_char, c_uint};
use std::{mem, ptr};

use inkwell::llvm_sys::core::LLVMSetCurrentDebugLocation2;
use inkwell::llvm_sys::debuginfo::*;
use inkwell::llvm_sys::prelude::{LLVMBool, LLVMDIBuilderRef, LLVMMetadataRef as Metadata};
use inkwell::module::FlagBehavior;
use inkwell::values::AsValueRef;

use super::Emitter;
use crate::Target;
use crate::ir::{Kernel, Location, LocationId};

/// LLVM's `DICompileUnit::DebugEmissionKind`.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Emission {
    LineTables = 2,
    /// For PTX, which full line tables would mark as a debug build. inkwell and llvm-sys lack this variant.
    DirectivesOnly = 3,
}

/// `LLVMDIBuilderCreateCompileUnit`, taking an [`Emission`].
#[rustfmt::skip]
type CreateUnit = unsafe extern "C" fn(
    LLVMDIBuilderRef, LLVMDWARFSourceLanguage, Metadata, *const c_char, usize, LLVMBool, *const c_char, usize, c_uint,
    *const c_char, usize, Emission, c_uint, LLVMBool, LLVMBool, *const c_char, usize, *const c_char, usize,
) -> Metadata;

/// LLVM's metadata for each of a kernel's locations.
#[derive(Default)]
pub struct DebugLines(Vec<Metadata>);

impl DebugLines {
    /// Describes the current function as `kernel`.
    pub fn new(e: &Emitter<'_>, kernel: &Kernel) -> Self {
        let Some(definition) = kernel.locations.first() else { return Self::default() };
        let version = e.u32(inkwell::debug_info::debug_metadata_version());
        e.module.add_basic_value_flag("Debug Info Version", FlagBehavior::Warning, version);
        let builder = DebugBuilder::new(e);
        let home = builder.file(&definition.file);
        let is_ptx = matches!(e.target, Target::Nvidia(_));
        builder.compile_unit(home, if is_ptx { Emission::DirectivesOnly } else { Emission::LineTables });
        let subprogram = builder.subprogram(home, &printable(&kernel.name), definition.line);

        let mut scopes = HashMap::from([(&definition.file, subprogram)]);
        // SAFETY: the function and all the metadata belong to one live context, and the builder is disposed of once.
        unsafe {
            LLVMSetSubprogram(e.function().as_value_ref(), subprogram);
            let locations = kernel.locations.iter().map(|Location { file, line }| {
                let in_other_file =
                    || LLVMDIBuilderCreateLexicalBlockFile(builder.0, subprogram, builder.file(file), 0);
                let scope = *scopes.entry(file).or_insert_with(in_other_file);
                LLVMDIBuilderCreateDebugLocation(e.context.raw(), *line, 0, scope, ptr::null_mut())
            });
            let lines = Self(locations.collect());
            LLVMDIBuilderFinalize(builder.0);
            LLVMDisposeDIBuilder(builder.0);
            lines
        }
    }

    /// Attributes the instructions that follow to `location`.
    pub fn set(&self, e: &Emitter<'_>, location: LocationId) {
        if let Some(&location) = self.0.get(location.index()) {
            // SAFETY: the location belongs to the builder's context, which outlives it.
            unsafe { LLVMSetCurrentDebugLocation2(e.builder.as_mut_ptr(), location) };
        }
    }
}

/// LLVM's builder of debug information. inkwell's own cannot make a unit with [`Emission::DirectivesOnly`].
struct DebugBuilder(LLVMDIBuilderRef);

/// A string for the optional arguments that Iris leaves empty.
const NONE: *const c_char = c"".as_ptr();

impl DebugBuilder {
    fn new(e: &Emitter<'_>) -> Self {
        // SAFETY: the module is live.
        Self(unsafe { LLVMCreateDIBuilder(e.module.as_mut_ptr()) })
    }

    fn file(&self, path: &str) -> Metadata {
        let path = printable(path);
        // SAFETY: the builder is live, and each string comes with its length.
        unsafe { LLVMDIBuilderCreateFile(self.0, path.as_ptr().cast(), path.len(), NONE, 0) }
    }

    fn compile_unit(&self, file: Metadata, kind: Emission) {
        let (rust, iris) = (LLVMDWARFSourceLanguage::LLVMDWARFSourceLanguageRust, c"Iris".as_ptr());
        // SAFETY: as in `file`. The function casts its kind straight to `DebugEmissionKind`.
        unsafe {
            let create = mem::transmute::<*const (), CreateUnit>(LLVMDIBuilderCreateCompileUnit as *const ());
            create(self.0, rust, file, iris, 4, 1, NONE, 0, 0, NONE, 0, kind, 0, 0, 0, NONE, 0, NONE, 0);
        }
    }

    fn subprogram(&self, file: Metadata, name: &str, line: u32) -> Metadata {
        let (name, size) = (name.as_ptr().cast(), name.len());
        // SAFETY: as in `file`.
        unsafe {
            let ty = LLVMDIBuilderCreateSubroutineType(self.0, file, ptr::null_mut(), 0, 0);
            LLVMDIBuilderCreateFunction(self.0, file, name, size, NONE, 0, file, line, ty, 0, 1, line, 0, 1)
        }
    }
}

/// Replaces the letters that could end a comment or a string, because names also appear in those of the assembly.
fn printable(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() || matches!(letter, '"' | '\\'), "_")
}

#[cfg(test)]
mod tests {
    use inkwell::targets::FileType;

    use crate::ir::*;
    use crate::llvm::{Backend, run_isolated};
    use crate::passes::{self, Optimize};
    use crate::{Compiler, Gfx, Sm, Target};

    /// Stores the sum of a tile's exponentials, with each step on its own line.
    fn kernel() -> Kernel {
        let mut b = Builder::new("lines", Location { file: "a.rs".into(), line: 1 });
        let (base, cols, shape) =
            (b.param("data", Scalar::Ptr), b.param("n", Scalar::U64), Shape::line(1024));
        let live = Live { rows: b.constant(1), cols, mask: b.constant(true) };
        let lanes = Some(Lanes { shape, addressing: Addressing::Rows { stride: cols }, live });
        let access = Access { element: Scalar::F32, base, lanes };
        b.locate("a.rs", 2);
        let tile = b.value(
            Op::Load { access, cache: LoadCache::Default },
            Type { scalar: Scalar::F32, shape: Some(shape) },
        );
        b.locate("b.rs", 3);
        let tile = b.unary(UnaryOp::Exp, tile);
        b.locate("a.rs", 4);
        let value =
            b.value(Op::Reduce { reduction: Reduction::Sum, along: None, tile, shape, live }, Scalar::F32);
        b.locate("a.rs", 5);
        b.effect(Op::Store { access, value, cache: StoreCache::Streaming });
        b.finish()
    }

    fn instructions(target: Target, keep_lines: bool) -> Vec<String> {
        let kernel = passes::run(&kernel(), target.model(), Optimize::On, &mut |_, _| {}).unwrap();
        let assembly = run_isolated(move |context| {
            let (backend, module) =
                (Backend::new(target)?, crate::lower::lower(context, &kernel, 0, target)?.module);
            assert!(keep_lines || module.strip_debug_info());
            backend.optimize(&module)?;
            backend.emit(module, FileType::Assembly)
        });
        let assembly = String::from_utf8(assembly.unwrap()).unwrap();
        let lines = assembly.lines().filter_map(|line| line.strip_prefix('\t'));
        lines.filter(|line| !line.starts_with(['.', '#', '/', ';'])).map(String::from).collect()
    }

    #[test]
    fn lines_change_no_instruction() {
        Compiler::default().open_llvm().unwrap();
        for target in [Target::HOST, Target::Nvidia(Sm::Sm90), Target::Amd(Gfx::Gfx942)] {
            let with_lines = instructions(target, true);
            assert!(with_lines.len() > 50);
            assert_eq!(with_lines, instructions(target, false), "{target}");
        }
    }
}
