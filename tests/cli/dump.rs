use crate::{assert_mentions, check_error, iris, stdout_of};

fn dump(arguments: &str) -> String {
    stdout_of(&mut iris(&format!("dump {arguments}")))
}

#[test]
fn prints_each_stage_of_each_kernel() {
    for kernel in ["put", "get", "copy"] {
        let stage = |stage| dump(&format!("{kernel} --target sm_90 --stage {stage}"));
        assert!(stage("ir_pre_fusion").starts_with("BEFORE FUSION\n"));
        assert!(stage("ir_post_fusion").starts_with("AFTER FUSION\n"));
        assert!(stage("fuse").starts_with("AFTER PASS fuse\n"));
        assert_mentions(&stage("llvm_ir"), &["nvptx64", kernel]);
        assert_mentions(&stage("asm"), &[".target sm_90", ".entry", kernel]);
    }
}

#[test]
fn prints_every_kernel_that_its_help_lists() {
    let help = stdout_of(&mut iris("dump --help"));
    let listed = help.split_once("[possible values: put, ").unwrap().1.split_once(']').unwrap().0;
    let names: Vec<_> = listed.split(',').map(str::trim).collect();
    assert!(
        ["all_reduce", "all_gather", "matmul_all_reduce"].iter().all(|name| names.contains(name)),
        "{help}"
    );
    for name in names {
        assert_mentions(
            &dump(&format!("{name} --target sm_90 --stage ir_post_fusion")),
            &["\nkernel ", "return"],
        );
    }
}

#[test]
fn a_matmul_has_its_targets_matrix_instructions() {
    assert_mentions(&dump("matmul --target sm_80 --dtype bf16"), &["mma.sync", "ldmatrix", "cp.async"]);
    assert_mentions(
        &dump("matmul --target sm_90 --dtype bf16"),
        &["wgmma", "cp.async.bulk.tensor", "mbarrier"],
    );
    assert_mentions(&dump("matmul --target gfx942 --dtype f16 --bias"), &["v_mfma_f32_16x16x16_f16"]);
    check_error(&mut iris("dump matmul --dtype i32"), &["matmul takes --dtype f32, f16 or bf16"]);
}

#[test]
fn modifiers_reach_the_instructions() {
    let has = |assembly: &str, parts: [&str; 2]| {
        assembly.lines().any(|line| parts.iter().all(|p| line.contains(p)))
    };
    let cases = [
        ("sm_90", "--load-cache .cg", ["ld.global", ".cg"]),
        ("sm_90", "--store-cache .wt", ["st.global", ".wt"]),
        ("gfx942", "--load-cache .cv", ["global_load_dwordx4", "sc0 sc1"]),
        ("gfx942", "--store-cache .cs", ["global_store_dwordx4", " nt"]),
        ("x86-64-v3", "--store-cache .cs", ["vmovnt", "ymm"]),
        ("x86-64-v3", "--load-cache .cs", ["prefetcht0", "(%r"]),
    ];
    for (target, option, instruction) in cases {
        assert!(has(&dump(&format!("put --target {target} {option}")), instruction), "{target} {option}");
        assert!(!has(&dump(&format!("put --target {target}")), instruction), "{target}");
    }
}

#[test]
fn a_gpus_fast_variant_is_shown_unless_the_general_one_is_asked_for() {
    let ir = |options| dump(&format!("put --stage ir_post_fusion {options}"));
    let fast = ir("--target gfx942");
    assert!(fast.contains("assume multiple %src of 16") && !fast.contains("rank_out_of_range"), "{fast}");
    for general in [ir("--target gfx942 --general"), ir("--target host")] {
        assert!(!general.contains("assume") && general.contains("rank_out_of_range"), "{general}");
    }
}

#[test]
fn a_gpus_tile_has_the_same_bytes_for_every_type() {
    for (dtype, lanes) in [("u8", 4096), ("bf16", 2048), ("f32", 1024), ("f64", 512)] {
        let ir = dump(&format!("get --target sm_90 --stage ir_pre_fusion --dtype {dtype}"));
        assert_mentions(&ir, &[&format!("BLOCK = {lanes},")]);
    }
}

#[test]
fn names_are_taken_in_any_case() {
    let ir = dump("PUT --target GFX942 --stage IR_PRE_FUSION --dtype BF16");
    assert!(ir.contains("bf16") && !ir.contains("f32"), "{ir}");
}

#[test]
fn a_wrong_name_lists_the_right_ones() {
    check_error(&mut iris("dump sned"), &["sned", "put, get, copy"]);
    check_error(&mut iris("dump put --target sm_70"), &["sm_70", "sm_80", "gfx942"]);
    check_error(&mut iris("dump put --stage ptx"), &["ptx", "ir_pre_fusion", "asm"]);
    check_error(&mut iris("dump put --dtype f8"), &["f8", "bf16"]);
    check_error(&mut iris("dump put --load-cache .wt"), &[".wt", ".cv"]);
    check_error(&mut iris("dump put --store-cache .ca"), &[".ca", ".wb"]);
}

#[test]
fn an_option_that_the_kernel_does_not_have_is_refused() {
    check_error(&mut iris("dump put --bias"), &["--bias does not apply to put"]);
    check_error(&mut iris("dump matmul --load-cache .cg"), &["--load-cache does not apply to matmul"]);
}

#[test]
fn a_missing_llvm_is_an_error_with_the_remedy() {
    check_error(iris("dump put").env("IRIS_LLVM", "/no/libLLVM.so"), &["/no/libLLVM.so", "Set IRIS_LLVM"]);
}
