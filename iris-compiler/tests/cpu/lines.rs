//! Each instruction's source line reaches the machine code.

use std::process::Command;

use iris_compiler::ir::{Kernel, Scalar, StoreCache};
use iris_compiler::{Gfx, Sm, Stage, Target};

use crate::harness::put;

/// Its load is at line 11 of the kernel's file, and its store at line 12 of `file`.
fn put_with_store_in(file: &str) -> Kernel {
    let mut kernel = put(Scalar::F32, 1024, StoreCache::Streaming);
    kernel
        .locations
        .iter_mut()
        .filter(|location| location.line == 12)
        .for_each(|location| location.file = file.into());
    kernel
}

/// The quoted file and the line of the first instruction that starts with `mnemonic`.
fn source_of<'a>(assembly: &'a str, mnemonic: &str) -> (&'a str, &'a str) {
    let lines: Vec<Vec<_>> = assembly.lines().map(|line| line.split_whitespace().collect()).collect();
    let has_mnemonic = |words: &Vec<&str>| words.iter().take(2).any(|word| word.starts_with(mnemonic));
    let position =
        lines.iter().position(has_mnemonic).unwrap_or_else(|| panic!("no {mnemonic} in {assembly}"));
    let location = lines[..position].iter().rfind(|words| words.first() == Some(&".loc")).unwrap();
    let file = lines.iter().find(|words| words.starts_with(&[".file", location[1]])).unwrap();
    (file[file.len() - 1], location[2])
}

#[test]
fn a_store_in_a_helper_has_the_helpers_file_and_line() {
    let stores = [
        (Target::Cpu(iris_compiler::CpuLevel::V3), "vmovnt"),
        (Target::Nvidia(Sm::Sm90), "st.global"),
        (Target::Amd(Gfx::Gfx942), "global_store"),
    ];
    for (target, store) in stores {
        let assembly =
            crate::common::compiler().dump(&put_with_store_in("helper.rs"), target, Stage::Asm).unwrap();
        assert_eq!(source_of(&assembly, store), ("\"helper.rs\"", "12"), "{assembly}");
    }
}

#[test]
fn ptx_is_not_marked_for_debugging() {
    let ptx = crate::common::compiler()
        .dump(&put_with_store_in("helper.rs"), Target::Nvidia(Sm::Sm90), Stage::Asm)
        .unwrap();
    assert!(ptx.lines().any(|line| line == ".target sm_90"), "{ptx}");
}

#[test]
fn a_path_stays_text() {
    let kernel = put_with_store_in("größe \"x\"\\\ntrap;\n.rs");
    for target in [Target::HOST, Target::Nvidia(Sm::Sm90), Target::Amd(Gfx::Gfx942)] {
        let assembly = crate::common::compiler().dump(&kernel, target, Stage::Asm).unwrap();
        assert!(!assembly.lines().any(|line| line.trim().starts_with("trap;")), "{assembly}");
        assert!(crate::common::compiler().compile(&kernel, target).is_ok());
    }
}

#[test]
#[ignore = "needs ptxas"]
fn ptxas_takes_the_lines_of_any_path() {
    let ptx = crate::common::compiler()
        .compile(&put_with_store_in("größe \"x\"\\\n.rs"), Target::Nvidia(Sm::Sm90))
        .unwrap();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("put.ptx"), ptx.code).unwrap();
    let args = ["-arch=sm_90", "-lineinfo", "put.ptx", "-o", "put.cubin"];
    let output = Command::new("ptxas").args(args).current_dir(&folder).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let cubin = std::fs::read(folder.path().join("put.cubin")).unwrap();
    assert!(String::from_utf8_lossy(&cubin).contains("probe.rs"));
}

#[test]
#[ignore = "needs gdb"]
fn gdb_stops_at_a_line_of_a_kernel_that_was_loaded_from_memory() {
    let commands = ["set breakpoint pending on", "break probe.rs:12", "run", "backtrace 1"];
    let output = Command::new("gdb")
        .args(["-batch", "-nx"])
        .args(commands.into_iter().flat_map(|command| ["-ex", command]))
        .arg("--args")
        .arg(std::env::current_exe().unwrap())
        .arg("a_put_goes_to_its_peer")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        text.lines().any(|line| line.starts_with("#0") && line.ends_with("probe () at src/probe.rs:12")),
        "{output:?}"
    );
}
