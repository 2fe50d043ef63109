use std::fs;

use inkwell::memory_buffer::MemoryBuffer;
use inkwell::targets::FileType;

use super::symbols::NAMES;
use super::{Backend, Linker, create_module, library, run_isolated};
use crate::{Compiler, Gfx, Result, Sm, Target};

const NVIDIA: Target = Target::Nvidia(Sm::Sm90);
const AMD: Target = Target::Amd(Gfx::Gfx942);

fn emit(target: Target, llvm_ir: &str) -> Result<Vec<u8>> {
    Compiler::default().open_llvm()?;
    let source = format!("{llvm_ir}\0");
    run_isolated(move |context| {
        let source = MemoryBuffer::create_from_memory_range_copy(source.as_bytes(), "test");
        let module = context.create_module_from_ir(source).unwrap();
        let empty = create_module(context, "empty", target)?;
        module.set_triple(&empty.get_triple());
        module.set_data_layout(&empty.get_data_layout());
        let backend = Backend::new(target)?;
        backend.optimize(&module)?;
        backend.emit(module, if target == NVIDIA { FileType::Assembly } else { FileType::Object })
    })
}

fn function(name: &str, body: &str) -> String {
    format!("define void @{name}(ptr %a, ptr %b, ptr %c) {{\n{body}\nret void\n}}\n")
}

#[track_caller]
fn check_error(target: Target, body: &str, expected: &str) {
    let error = emit(target, &function("f", body)).unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn a_fatal_error_is_returned_and_llvm_still_works() {
    check_error(NVIDIA, r#"fence syncscope("agent") seq_cst"#, "scope");
    assert!(emit(NVIDIA, &function("f", "fence seq_cst")).unwrap().ends_with(b"}\n"));
}

#[test]
fn a_diagnostic_is_returned() {
    for target in [Target::HOST, AMD] {
        check_error(target, r#"call void asm sideeffect "nonsense", ""()"#, "invalid instruction");
    }
}

#[test]
fn a_malformed_module_is_an_error() {
    check_error(Target::HOST, "%x = add i32 %y, 1\n%y = add i32 %x, 1", "does not dominate");
}

/// Builds a library that defines `names` and reports version `major`, and returns the reason for which it is refused.
fn refusal(major: Option<u32>, names: &[&str]) -> String {
    let define = |&name: &&str| match (name, major) {
        ("LLVMGetVersion", Some(major)) => function(name, &format!("store i32 {major}, ptr %a")),
        _ => function(name, ""),
    };
    let object = emit(Target::HOST, &names.iter().map(define).collect::<String>()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, Linker::find(None).unwrap().link(&object).unwrap()).unwrap();
    library::bind(file.path()).unwrap_err()
}

#[test]
fn a_library_that_is_not_llvm_is_refused() {
    assert_eq!(refusal(None, &["cos"]), "it is not LLVM, or is older than version 16");
}

#[test]
fn an_old_library_is_refused_though_it_has_every_function() {
    assert_eq!(refusal(Some(21), NAMES), "it is version 21.0.0, which is too old");
}

#[test]
fn a_library_short_of_functions_is_refused_and_binds_none() {
    let (last, others) = NAMES.split_last().unwrap();
    assert_eq!(refusal(Some(22), others), format!("version 22.0.0 lacks {last}"));
    let more = NAMES.len() - 2;
    assert_eq!(
        refusal(Some(23), &["LLVMGetVersion"]),
        format!("version 23.0.0 lacks {} and {more} other functions", NAMES[0])
    );
    assert!(emit(AMD, &function("f", "")).unwrap().starts_with(b"\x7fELF"));
}
