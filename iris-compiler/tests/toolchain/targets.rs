use std::thread;

use iris_compiler::{Compiler, CpuLevel, Gfx, Gpu, Sm, Target};

use crate::{assert_mentions, copy};

#[test]
fn names_parse_as_people_type_them() {
    for target in Target::all().chain(Gpu::all().map(Target::SimtAs)) {
        assert_eq!(target.to_string().parse(), Ok(target));
    }
    assert_eq!(" SM_90 ".parse(), Ok(Target::Nvidia(Sm::Sm90)));
    assert_eq!("x86_64-v3".parse(), Ok(Target::Cpu(CpuLevel::V3)));
}

#[test]
fn an_unknown_name_lists_the_targets() {
    for name in ["sm_75", "", "gfx942,sm_90", "host\n1"] {
        let error = name.parse::<Target>().unwrap_err();
        assert_mentions(error, &[&format!("unknown target {name:?}"), "host", "sm_120", "gfx1201"]);
    }
}

#[test]
fn a_card_gets_the_latest_target_that_it_can_run() {
    let cards = [
        ((7, 5), None),
        ((8, 0), Some(Sm::Sm80)),
        ((8, 8), Some(Sm::Sm87)),
        ((9, 0), Some(Sm::Sm90)),
        ((10, 1), Some(Sm::Sm100)),
        ((12, 0), Some(Sm::Sm120)),
        ((13, 0), Some(Sm::Sm121)),
    ];
    for ((major, minor), expected) in cards {
        assert_eq!(Sm::for_capability(major, minor), expected, "{major}.{minor}");
    }
    assert_eq!(Gfx::for_arch_name("gfx942:sramecc+:xnack-"), Some(Gfx::Gfx942));
    assert_eq!(Gfx::for_arch_name("gfx1201"), Some(Gfx::Gfx1201));
    assert_eq!(Gfx::for_arch_name("gfx908:xnack-"), None);
}

#[test]
fn fixed_cpu_levels_ignore_this_machine() {
    assert!(CpuLevel::V2.has("sse4.2") && !CpuLevel::V2.has("avx"));
    assert!(CpuLevel::V3.has("sse4.2") && CpuLevel::V3.has("fma") && !CpuLevel::V3.has("avx512f"));
    assert_eq!([CpuLevel::V2, CpuLevel::V3].map(|level| Target::Cpu(level).vector_bytes()), [16, 32]);
}

#[test]
fn every_target_compiles_at_once_to_its_own_format() {
    const EM_X86_64: u8 = 62;
    const EM_AMDGPU: u8 = 224;
    let compile = |target| Compiler::default().compile(&copy(1024), target).unwrap();
    let threads: Vec<_> = Target::all().map(|target| thread::spawn(move || compile(target))).collect();
    for compiled in threads.into_iter().map(|thread| thread.join().unwrap()) {
        let (target, text) = (compiled.target, String::from_utf8_lossy(&compiled.code));
        assert_eq!(compiled, compile(target), "the same kernel gives the same code");
        assert!(text.contains(&compiled.entry));
        match target {
            Target::Nvidia(sm) => {
                let version = format!(".version {}.{}", sm.ptx_version() / 10, sm.ptx_version() % 10);
                assert_mentions(text, &[&version, &format!(".target {target}")]);
            }
            Target::Amd(_) => {
                assert_eq!(compiled.code[18], EM_AMDGPU);
                assert_mentions(text, &[&format!("amdgcn-amd-amdhsa--{target}")]);
            }
            _ => assert_eq!(compiled.code[18], EM_X86_64),
        }
    }
}
