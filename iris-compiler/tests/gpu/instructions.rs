//! The instructions that each target gets.

use iris_compiler::ir::*;
use iris_compiler::passes::Optimize;
use iris_compiler::{Compiler, Gfx, Sm, Stage, Target};

use crate::assembly::{LOAD_CACHES, Listing, STORE_CACHES, amd, gpus, load_modifier, store_modifier};
use crate::kernels::{ATOMICS, MakeAtomic, Sketch, copy_block, kernel, one, orderings, put};

const SM_90: Target = Target::Nvidia(Sm::Sm90);
const GFX942: Target = Target::Amd(Gfx::Gfx942);
const SCOPES: [Scope; 3] = [Scope::Program, Scope::Device, Scope::System];

#[test]
fn every_access_of_a_put_has_its_cache_modifier() {
    for target in gpus() {
        for (load, store) in LOAD_CACHES.into_iter().zip(STORE_CACHES) {
            let listing = Listing::new(&put(Scalar::F32, 1024, load, store), target);
            let (load, store) = (load_modifier(target, load), store_modifier(target, store));
            assert!(listing.has_wide_copy(load, store), "{load:?} and {store:?} on {target}:\n{listing}");
            for transfer in listing.transfers() {
                assert_eq!(
                    transfer.modifier,
                    if transfer.is_store { store } else { load },
                    "{target}:\n{listing}"
                );
            }
        }
    }
}

#[test]
fn scalars_have_their_cache_modifier() {
    for target in gpus() {
        for (load, store) in LOAD_CACHES.into_iter().zip(STORE_CACHES) {
            let copy = kernel([Scalar::Ptr; 2], |k, [source, destination]| {
                let value = k.value(Op::Load { access: one(Scalar::U16, source), cache: load }, Scalar::U16);
                k.effect(Op::Store { access: one(Scalar::U16, destination), value, cache: store });
            });
            let found: Vec<_> =
                Listing::new(&copy, target).transfers().map(|transfer| transfer.modifier).collect();
            assert_eq!(found, [load_modifier(target, load), store_modifier(target, store)], "{target}");
        }
    }
}

#[test]
fn full_tiles_of_every_type_move_sixteen_bytes_at_a_time() {
    use Scalar::*;
    for target in [Target::Nvidia(Sm::Sm80), SM_90, GFX942, Target::Amd(Gfx::Gfx1201)] {
        let lines = [Bool, I8, F16, BF16, U32, F64, U128].map(|element| (element, 4096 / element.bytes()));
        // Hopper copies a tile of 16 KiB or more in bulk.
        let puts = lines.into_iter().chain([(F32, 64), (F32, if target == SM_90 { 2048 } else { 65_536 })]);
        let puts = puts.map(|(element, lanes)| put(element, lanes, LoadCache::Default, StoreCache::Default));
        for (index, kernel) in puts.chain([copy_block(BF16, Shape { rows: 64, cols: 64 })]).enumerate() {
            let listing = Listing::new(&kernel, target);
            assert!(listing.has_wide_copy("", ""), "kernel {index} on {target}:\n{listing}");
        }
    }
}

/// The text of `operation` alone, from the end of the check for an earlier fault.
fn probe(target: Target, stage: Stage, operation: impl FnOnce(&mut Sketch, Value, Value)) -> String {
    split_fault_check(&whole_probe(target, stage, operation)).1.into()
}

/// Splits a kernel's text after its first barrier, which ends the check for an earlier fault.
fn split_fault_check(text: &str) -> (&str, &str) {
    let barriers = ["bar.red.or", "s_barrier ", "s_barrier\n", "s_barrier_wait", "s.barrier"];
    let barrier = barriers.iter().filter_map(|barrier| text.find(barrier)).min().expect(text);
    text.split_at(barrier + text[barrier..].find('\n').unwrap())
}

/// The text of a kernel that does only `operation`, in a block of several warps. Its empty loop makes the block vote on
/// the check for an earlier fault.
fn whole_probe(target: Target, stage: Stage, operation: impl FnOnce(&mut Sketch, Value, Value)) -> String {
    let probe = kernel([Scalar::Ptr, Scalar::U32], |k, [address, operand]| {
        k.iota(Scalar::U32, Shape::line(1024), Axis::Cols);
        let never = k.number(0_u64);
        k.repeat(never, [], |_, _, []| []);
        operation(k, address, operand);
    });
    Compiler { optimize: Optimize::Off, ..crate::common::compiler() }.dump(&probe, target, stage).unwrap()
}

/// The lines that start with any of `starts`.
fn lines_starting(assembly: &str, starts: &[&str]) -> Vec<String> {
    let lines = Listing::parse(assembly).0.into_iter();
    lines.filter(|line| starts.iter().any(|start| line.starts_with(start))).collect()
}

fn ptx_order(operation: impl FnOnce(&mut Sketch, Value, Value)) -> Vec<String> {
    let starts = ["bar.", "fence.", "atom.", "red.", "ld.relaxed", "ld.acquire", "st.relaxed", "st.release"];
    let lines = lines_starting(&probe(SM_90, Stage::Asm, operation), &starts);
    lines.iter().map(|line| line.split(' ').next().unwrap().into()).collect()
}

/// `middle`, with `release` before it and `acquire` after it where the ordering asks for them.
fn between(ordering: Ordering, release: &[&str], middle: &[&str], acquire: &[&str]) -> Vec<String> {
    let release = if matches!(ordering, Ordering::Release | Ordering::AcqRel) { release } else { &[] };
    let acquire = if matches!(ordering, Ordering::Acquire | Ordering::AcqRel) { acquire } else { &[] };
    [release, middle, acquire].concat().into_iter().map(String::from).collect()
}

/// Every atomic operation, with each ordering that it takes and the number of each scope.
fn every_atomic() -> impl Iterator<Item = (&'static str, MakeAtomic, Ordering, usize)> {
    ATOMICS.into_iter().flat_map(|(name, make)| {
        orderings(name)
            .iter()
            .flat_map(move |&ordering| (0..3).map(move |scope| (name, make, ordering, scope)))
    })
}

const PTX_SCOPES: [&str; 3] = ["cta", "gpu", "sys"];

#[test]
fn nvidia_atomics_keep_their_ordering_and_scope() {
    for (name, make, ordering, scope) in every_atomic() {
        let update = if matches!(ordering, Ordering::Relaxed | Ordering::Release) { "red" } else { "atom" };
        let (opcode, operation) = match name {
            "load" => ("ld", "b32".into()),
            "store" => ("st", "b32".into()),
            "exchange" => ("atom", "exch.b32".into()),
            "compare_exchange" => ("atom", "cas.b32".into()),
            "add" | "sub" => (update, "add.u32".into()),
            "min" | "max" => (update, format!("{name}.u32")),
            _ => (update, format!("{name}.b32")),
        };
        let semantics = ["relaxed", "acquire", "release", "acq_rel"][ordering as usize];
        let expected = format!("{opcode}.{semantics}.{}.global.{operation}", PTX_SCOPES[scope]);
        let found = ptx_order(|k, address, operand| {
            k.atomic(one(Scalar::U32, address), make(operand), ordering, SCOPES[scope]);
        });
        assert_eq!(found, between(ordering, &["bar.sync"], &[&expected], &["bar.sync"]));
    }
}

#[test]
fn nvidia_fences_and_tile_atomics_have_barriers_outside_their_fences() {
    for (scope, name) in SCOPES.into_iter().zip(PTX_SCOPES) {
        let (fence, add) = (format!("fence.acq_rel.{name}"), format!("red.relaxed.{name}.global.add.u32"));
        for &ordering in &orderings("add")[1..] {
            let found = ptx_order(|k, _, _| k.effect(Op::Fence { ordering, scope }));
            assert_eq!(found, between(ordering, &["bar.sync"], &[&fence], &["bar.sync"]));
            let found = ptx_order(|k, address, operand| {
                let tile = k.dense(Scalar::U32, address, Shape::line(256));
                k.atomic(tile, AtomicOp::Add(operand), ordering, scope);
            });
            assert_eq!(found, between(ordering, &["bar.sync", &fence], &[&add], &[&fence, "bar.sync"]));
        }
    }
}

#[test]
fn gfx942_atomics_write_back_before_and_invalidate_after() {
    for (name, make, ordering, scope) in every_atomic() {
        let assembly = probe(GFX942, Stage::Asm, |k, address, operand| {
            k.atomic(one(Scalar::U32, address), make(operand), ordering, SCOPES[scope]);
        });
        let is_update = !["load", "store"].contains(&name);
        let opcode = if is_update { "global_atomic".into() } else { format!("global_{name}") };
        let mut found = lines_starting(&assembly, &["s_barrier", "buffer_", &opcode]);
        let access = found.iter_mut().find(|line| line.starts_with(&opcode)).expect(&assembly);
        let bits = ["sc0", "sc1", "sc0 sc1"][scope];
        // On an update, `sc0` asks for the old value, and `sc1` alone gives the scope.
        let has_scope =
            if is_update { access.ends_with("sc1") == (scope == 2) } else { access.ends_with(bits) };
        assert!(has_scope, "{name} at {:?} is {access}", SCOPES[scope]);
        *access = opcode.clone();
        let (write_back, invalidate) = (format!("buffer_wbl2 {bits}"), format!("buffer_inv {bits}"));
        let expected = match SCOPES[scope] {
            Scope::Program => between(ordering, &["s_barrier"], &[&opcode], &["s_barrier"]),
            _ => between(ordering, &["s_barrier", &write_back], &[&opcode], &[&invalidate, "s_barrier"]),
        };
        assert_eq!(found, expected, "{name}, {ordering:?}, {:?}", SCOPES[scope]);
    }
}

#[test]
fn cdna_waits_for_each_write_back_before_it_publishes() {
    type Release = fn(&mut Sketch, Value, Value, Ordering);
    let releases: [Release; 4] = [
        |k, to, x, ordering| _ = k.atomic(one(Scalar::U32, to), AtomicOp::Add(x), ordering, Scope::System),
        |k, to, x, _| {
            _ = k.atomic(one(Scalar::U32, to), AtomicOp::Store(x), Ordering::Release, Scope::System)
        },
        |k, to, x, ordering| {
            let tile = k.dense(Scalar::U32, to, Shape::line(256));
            k.atomic(tile, AtomicOp::Add(x), ordering, Scope::System);
        },
        |k, to, x, ordering| {
            k.effect(Op::Fence { ordering, scope: Scope::System });
            k.atomic(one(Scalar::U32, to), AtomicOp::Store(x), Ordering::Relaxed, Scope::System);
        },
    ];
    for gfx in [Gfx::Gfx90a, Gfx::Gfx942, Gfx::Gfx950] {
        for (release, ordering) in
            releases.iter().flat_map(|r| [(r, Ordering::Release), (r, Ordering::AcqRel)])
        {
            let assembly = probe(Target::Amd(gfx), Stage::Asm, |k, to, x| release(k, to, x, ordering));
            let found = lines_starting(&assembly, &["buffer_wbl2", "s_waitcnt vmcnt(0)", "global_"]);
            let mut rest = found.iter().skip_while(|line| !line.starts_with("buffer_wbl2"));
            assert!(rest.nth(1).is_some_and(|line| line.starts_with("s_waitcnt")), "{assembly}");
        }
    }
}

#[test]
fn amd_atomics_have_their_sync_scope_and_suit_remote_memory() {
    for (target, (name, make, ordering, scope)) in amd().cycle().zip(every_atomic()) {
        let ir = probe(target, Stage::LlvmIr, |k, address, operand| {
            k.atomic(one(Scalar::U32, address), make(operand), ordering, SCOPES[scope]);
        });
        let is_access = |line: &str| line.contains("atomic") || line.contains("cmpxchg");
        let body = ir.lines().filter(|line| line.starts_with("  "));
        let found: Vec<_> = body.filter(|line| is_access(line) || line.contains("s.barrier")).collect();
        let kinds: Vec<_> =
            found.iter().map(|line| if is_access(line) { "access" } else { "barrier" }).collect();
        assert_eq!(kinds, between(ordering, &["barrier"], &["access"], &["barrier"]), "{name}:\n{ir}");

        let access = found.iter().find(|line| is_access(line)).unwrap();
        let sync_scope = access.split_once("syncscope(\"").map(|(_, rest)| rest.split('"').next().unwrap());
        assert_eq!(sync_scope, [Some("workgroup"), Some("agent"), None][scope], "{access}");
        // On CDNA the release is a fence of its own, so that a wait can follow it.
        let is_cdna = matches!(target, Target::Amd(Gfx::Gfx90a | Gfx::Gfx942 | Gfx::Gfx950));
        let mut spellings = ["monotonic", "acquire", "release", "acq_rel"];
        if is_cdna && scope > 0 && matches!(ordering, Ordering::Release | Ordering::AcqRel) {
            let fence = ["fence syncscope(\"agent\") release", "fence release"][scope - 1];
            assert!(ir[..ir.find(access).unwrap()].contains(fence), "{ir}");
            spellings.copy_within(..2, 2);
        }
        assert!(access.contains(spellings[ordering as usize]), "{access}");
        assert!(!ir.contains("amdgpu.no."), "{ir}");
    }
}

#[test]
fn a_wait_backs_off_reads_the_clock_and_acquires_before_its_barrier() {
    for target in gpus() {
        let assembly = probe(target, Stage::Asm, |k, address, operand| {
            k.wait_for(address, operand);
        });
        let [acquire, pause, clock, barrier] = match target {
            Target::Amd(Gfx::Gfx90a) => ["buffer_invl2", "s_sleep", "s_memrealtime", "s_barrier"],
            Target::Amd(Gfx::Gfx942 | Gfx::Gfx950) => {
                ["buffer_inv sc0 sc1", "s_sleep", "s_memrealtime", "s_barrier"]
            }
            Target::Amd(Gfx::Gfx1100) => ["buffer_gl1_inv", "s_sleep", "GET_REALTIME", "s_barrier"],
            Target::Amd(_) => ["global_inv scope:SCOPE_SYS", "s_sleep", "GET_REALTIME", "s_barrier"],
            _ => ["ld.acquire.sys", "nanosleep", "%globaltimer", "bar.sync"],
        };
        let find = |text| assembly.find(text).unwrap_or_else(|| panic!("no {text} on {target}:\n{assembly}"));
        let [acquire, _, _, barrier] = [acquire, pause, clock, barrier].map(find);
        assert!(acquire < barrier && !assembly.contains("trap"), "{target}:\n{assembly}");
    }
}

#[test]
fn the_check_for_an_earlier_fault_is_one_load_and_no_fence() {
    for target in gpus() {
        let assembly = whole_probe(target, Stage::Asm, |k, address, operand| {
            k.store(one(Scalar::U32, address), operand);
        });
        let starts =
            ["ld.relaxed.cta", "global_", "ld.global", "st.global", "fence", "buffer_wbl2", "buffer_inv"];
        let found = lines_starting(split_fault_check(&assembly).0, &starts);
        let is_load = |line: &str| line.starts_with("ld.relaxed.cta") || line.starts_with("global_load");
        assert!(matches!(&found[..], [line] if is_load(line)), "{target}:\n{assembly}");
    }
}

#[test]
fn the_largest_tile_is_a_loop() {
    for target in [SM_90, GFX942] {
        let listing =
            Listing::new(&put(Scalar::F32, 65_536, LoadCache::Default, StoreCache::Default), target);
        assert!(listing.0.len() < 600, "{target}:\n{listing}");
    }
}

#[test]
fn floats_are_rounded_exactly_and_never_contracted() {
    let formula = |second: BinaryOp| {
        kernel([Scalar::Ptr, Scalar::F32, Scalar::F32], |k, [destination, x, y]| {
            let (product, root) = (k.binary(BinaryOp::Mul, x, y), k.unary(UnaryOp::Sqrt, x));
            let value = k.binary(second, product, if second == BinaryOp::Div { root } else { y });
            k.store(one(Scalar::F32, destination), value);
        })
    };
    for target in gpus() {
        let [sum, quotient] = [BinaryOp::Add, BinaryOp::Div]
            .map(|second| crate::common::compiler().dump(&formula(second), target, Stage::Asm).unwrap());
        // ptxas would contract a product and a sum that do not name their rounding.
        let (in_sum, in_quotient) = match target {
            Target::Nvidia(_) => (["mul.rn.f32", "add.rn.f32"], ["sqrt.rn.f32", "div.rn.f32"]),
            _ => (["_mul_f32", "_add_f32"], ["v_div_fixup_f32", "float_denorm_mode_32 3"]),
        };
        assert!(in_sum.iter().all(|text| sum.contains(text)), "{target}:\n{sum}");
        assert!(in_quotient.iter().all(|text| quotient.contains(text)), "{target}:\n{quotient}");
    }
}

/// Each of these shapes gives a thread one lane at a time. `<1 x i64>` can send LLVM into an endless loop.
#[test]
fn chunks_of_one_lane_are_scalars() {
    for shape in [Shape::line(1), Shape::line(33), Shape::line(9001), Shape { rows: 9, cols: 3 }] {
        let count_up = kernel([Scalar::Ptr], |k, [destination]| {
            let (columns, one) = (k.iota(Scalar::U64, shape, Axis::Cols), k.number(1u32));
            let (access, value) =
                (k.dense(Scalar::U64, destination, shape), k.binary(BinaryOp::Add, columns, one));
            k.store(access, value);
        });
        for target in gpus() {
            let module = crate::common::compiler().dump(&count_up, target, Stage::LlvmIr).unwrap();
            assert!(!module.contains("<1 x "), "{target}:\n{module}");
            assert!(
                Listing::new(&count_up, target).transfers().any(|transfer| transfer.is_store),
                "{target}"
            );
        }
    }
}
