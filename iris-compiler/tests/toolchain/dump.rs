use iris_compiler::ir::Value;
use iris_compiler::{Compiler, Error, Stage, Target};

use crate::{AMD, NVIDIA, assert_mentions, copy};

fn dump(target: Target, stage: Stage) -> String {
    Compiler::default().dump(&copy(1024), target, stage).unwrap()
}

#[test]
fn stages_parse_and_an_unknown_one_lists_them() {
    for stage in Stage::all() {
        assert_eq!(stage.to_string().parse(), Ok(stage));
    }
    assert_eq!("LLVM-IR".parse(), Ok(Stage::LlvmIr));
    assert_mentions("ptx".parse::<Stage>().unwrap_err(), &["unknown stage \"ptx\"", "ir_pre_fusion", "asm"]);
}

#[test]
fn tile_ir_is_titled_and_needs_no_llvm() {
    let compiler = Compiler { llvm: Some("/no/such/libLLVM.so".into()), ..Compiler::default() };
    let [before, after] = [Stage::IrPreFusion, Stage::IrPostFusion]
        .map(|stage| compiler.dump(&copy(8), NVIDIA, stage).unwrap());
    assert!(before.starts_with("BEFORE FUSION\n") && !before.contains("fused"), "{before}");
    assert!(after.starts_with("AFTER FUSION\n") && after.contains("fused"), "{after}");
}

#[test]
fn each_target_dumps_its_own_code() {
    for (target, instruction) in [(Target::HOST, "ret"), (NVIDIA, "ld.global"), (AMD, "s_endpgm")] {
        assert_mentions(dump(target, Stage::LlvmIr), &[target.triple(), "define "]);
        assert_mentions(dump(target, Stage::Asm), &[instruction]);
    }
    let launched = Compiler::default().compile(&copy(1024), NVIDIA).unwrap().code;
    assert_eq!(dump(NVIDIA, Stage::Asm).as_bytes(), launched);
}

#[test]
fn artifacts_are_the_dumps_in_order() {
    let stages = Compiler::default().artifacts(&copy(1024), AMD).unwrap().stages;
    assert_eq!(stages[0].0, Stage::IrPreFusion);
    assert!(matches!(stages[1].0, Stage::After(_)));
    let last: Vec<_> = stages[stages.len() - 4..].iter().map(|(stage, _)| *stage).collect();
    assert_eq!(last, [Stage::IrPostFusion, Stage::Layouts, Stage::LlvmIr, Stage::Asm]);
    for (stage, text) in stages {
        assert!(dump(AMD, stage).contains(&text), "{stage}");
    }
}

#[test]
fn resources_are_given_where_the_assembly_tells_them() {
    let resources = |target| Compiler::default().artifacts(&copy(1024), target).unwrap().resources;
    let amd = resources(AMD);
    let registers = amd.registers.unwrap();
    assert_mentions(dump(AMD, Stage::Asm), &[&format!(".amdhsa_next_free_vgpr {registers}\n")]);
    assert_eq!(amd.spills, Some(0));
    assert_eq!(amd.threads, Compiler::default().compile(&copy(1024), AMD).unwrap().threads);
    assert_eq!((resources(NVIDIA).registers, resources(Target::HOST).spills), (None, None));
}

#[test]
fn malformed_ir_is_an_error_at_every_stage() {
    let mut kernel = copy(8);
    kernel.params.push(Value(1000));
    let compiler = Compiler::default();
    assert!(matches!(compiler.compile(&kernel, NVIDIA), Err(Error::Invalid(_))));
    for stage in Stage::all() {
        assert!(matches!(compiler.dump(&kernel, NVIDIA, stage), Err(Error::Invalid(_))), "{stage}");
    }
}
