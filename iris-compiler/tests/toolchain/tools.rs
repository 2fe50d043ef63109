use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use iris_compiler::{Compiler, Target};

use crate::{AMD, NVIDIA, assert_mentions, copy};

#[track_caller]
fn check_library(path: &Path, cause: &str) {
    let compiler = Compiler { llvm: Some(path.into()), ..Compiler::default() };
    let error = compiler.compile(&copy(8), Target::HOST).unwrap_err();
    assert_mentions(error, &[path.to_str().unwrap(), cause, "Set IRIS_LLVM"]);
}

#[test]
fn a_library_that_is_not_one_is_an_error_with_the_remedy() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("libLLVM.so");
    check_library(&path, "No such file");
    check_library(folder.path(), "not a file");
    for contents in ["", "INPUT(libLLVM.so.22.1)\n", "\x7fELF\x01\x01\x01\0"] {
        fs::write(&path, contents).unwrap();
        check_library(&path, "not a 64-bit shared library");
    }
}

#[test]
fn a_truncated_library_is_never_mapped() {
    let (whole, _) = Compiler::default().open_llvm().unwrap();
    let mut part = tempfile::NamedTempFile::new().unwrap();
    let most = whole.metadata().unwrap().len() * 3 / 4;
    io::copy(&mut File::open(whole).unwrap().take(most), &mut part).unwrap();
    for size in [most, 1 << 20, 40] {
        part.as_file().set_len(size).unwrap();
        check_library(part.path(), &format!("truncated to {size} bytes"));
    }
}

#[test]
fn a_process_keeps_its_first_library() {
    let (first, _) = Compiler::default().open_llvm().unwrap();
    check_library(&std::env::current_exe().unwrap(), &format!("already uses {}", first.display()));
}

#[test]
fn a_bad_linker_is_an_error_where_one_is_needed() {
    for (linker, cause) in
        [("/no/such/lld", "cannot run"), ("false", "exit status: 1"), ("true", "wrote no library")]
    {
        let compiler = Compiler { lld: Some(linker.into()), ..Compiler::default() };
        for target in [Target::HOST, AMD] {
            assert_mentions(
                compiler.compile(&copy(8), target).unwrap_err(),
                &[linker, cause, "Set IRIS_LLD"],
            );
        }
        compiler.compile(&copy(8), NVIDIA).unwrap();
    }
}
