//! Reads PTX, AMD assembly and AMD code objects, and knows what they should hold.

use std::mem::offset_of;
use std::process::Command;

use crate::iris_compiler::abi::Environment;
use crate::iris_compiler::ir::{Kernel, LoadCache, StoreCache};
use crate::iris_compiler::{Gfx, Sm, Stage, Target};

pub const NVIDIA: [Target; 4] = [
    Target::Nvidia(Sm::Sm80),
    Target::Nvidia(Sm::Sm90),
    Target::Nvidia(Sm::Sm100),
    Target::Nvidia(Sm::Sm120),
];

pub const LOAD_CACHES: [LoadCache; 5] =
    [LoadCache::Default, LoadCache::All, LoadCache::Global, LoadCache::Streaming, LoadCache::Volatile];

pub const STORE_CACHES: [StoreCache; 5] = [
    StoreCache::Default,
    StoreCache::WriteBack,
    StoreCache::Global,
    StoreCache::Streaming,
    StoreCache::WriteThrough,
];

pub fn amd() -> impl Iterator<Item = Target> + Clone {
    Gfx::ALL.iter().copied().map(Target::Amd)
}

pub fn gpus() -> impl Iterator<Item = Target> {
    NVIDIA.into_iter().chain(amd())
}

/// A kernel's instructions and labels, one to a line, with single spaces.
pub struct Listing(pub Vec<String>);

/// A plain load or store of global memory.
#[derive(Debug, PartialEq)]
pub struct Transfer {
    pub is_store: bool,
    pub bytes: u32,
    /// The cache operator, or AMD's cache bits.
    pub modifier: String,
}

impl Listing {
    pub fn new(kernel: &Kernel, target: Target) -> Self {
        Self::parse(&crate::common::compiler().dump(kernel, target, Stage::Asm).unwrap())
    }

    pub fn parse(text: &str) -> Self {
        let code = text.lines().take_while(|line| !line.contains(".amdhsa_kernel"));
        let code = code.map(|line| line.split(';').next().unwrap().split("//").next().unwrap());
        let lines = code.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
        Self(
            lines
                .filter(|line| !line.is_empty() && (!line.starts_with('.') || line.ends_with(':')))
                .collect(),
        )
    }

    /// On AMD this leaves out the kernel's first load, which is the atomic one that checks for an earlier fault.
    pub fn transfers(&self) -> impl Iterator<Item = Transfer> {
        let claim = format!("offset:{}", offset_of!(Environment, fault_claim));
        let first_load = self.0.iter().position(|line| line.starts_with("global_load"));
        let fault_check = first_load.filter(|&index| self.0[index].split(' ').any(|word| word == claim));
        let others = self.0.iter().enumerate().filter(move |&(index, _)| Some(index) != fault_check);
        others.filter_map(|(_, line)| transfer(line))
    }

    /// The transfers of each basic block.
    pub fn straight_runs(&self) -> impl Iterator<Item = Vec<Transfer>> {
        let runs = self.0.split(|line| line.ends_with(':') || line.contains("bra"));
        runs.map(|run| run.iter().filter_map(|line| transfer(line)).collect())
    }

    /// Whether some straight code makes only 16-byte loads, then only 16-byte stores, with these modifiers.
    pub fn has_wide_copy(&self, load: &str, store: &str) -> bool {
        self.straight_runs().any(|run| {
            let (loads, stores) = run.split_at(run.len() / 2);
            let are = |transfers: &[Transfer], is_store, modifier: &str| {
                transfers
                    .iter()
                    .all(|found| *found == Transfer { is_store, bytes: 16, modifier: modifier.into() })
            };
            !loads.is_empty() && are(loads, false, load) && are(stores, true, store)
        })
    }
}

impl std::fmt::Display for Listing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}

fn transfer(line: &str) -> Option<Transfer> {
    let (opcode, operands) = line.split_once(' ')?;
    if let Some(rest) = opcode.strip_prefix("global_") {
        let (direction, size) = rest.split_once('_').filter(|(kind, _)| ["load", "store"].contains(kind))?;
        let sizes = [
            ("x4", 16),
            ("b128", 16),
            ("x2", 8),
            ("b64", 8),
            ("dword", 4),
            ("b32", 4),
            ("byte", 1),
            ("8", 1),
        ];
        let bytes = sizes.iter().find(|(name, _)| size.contains(name)).map_or(2, |&(_, bytes)| bytes);
        let flags =
            operands.rsplit(", ").next()?.split(' ').skip(1).filter(|flag| !flag.starts_with("offset:"));
        return Some(Transfer {
            is_store: direction == "store",
            bytes,
            modifier: flags.collect::<Vec<_>>().join(" "),
        });
    }
    // `.nc` reads the environment, and an ordering would come before the state space.
    let parts: Vec<_> = opcode.split('.').collect();
    let [direction @ ("ld" | "st"), "global", options @ .., ty] = &parts[..] else { return None };
    let lanes = options.iter().find_map(|option| option.strip_prefix('v')?.parse().ok()).unwrap_or(1);
    let modifier = options.iter().find(|option| !option.starts_with('v')).copied().unwrap_or_default();
    let bytes = lanes * ty[1..].parse::<u32>().ok()? / 8;
    (modifier != "nc").then(|| Transfer { is_store: *direction == "st", bytes, modifier: modifier.into() })
}

/// What Triton 3.9 emits for a load with this modifier.
pub fn load_modifier(target: Target, cache: LoadCache) -> &'static str {
    let streaming = |ptx| [ptx, "glc slc", "nt", "slc dlc", "th:TH_LOAD_NT"];
    let row = match cache {
        LoadCache::Default => [""; 5],
        LoadCache::All => ["ca", "", "", "", ""],
        LoadCache::Global => streaming("cg"),
        LoadCache::Streaming => streaming("cs"),
        LoadCache::Volatile => ["cv", "glc", "sc0 sc1", "glc dlc", "th:TH_LOAD_NT scope:SCOPE_SYS"],
        other => panic!("the table lacks {other:?}"),
    };
    row[column(target)]
}

/// What Triton 3.9 emits for a store with this modifier.
pub fn store_modifier(target: Target, cache: StoreCache) -> &'static str {
    let row = match cache {
        StoreCache::Default => [""; 5],
        StoreCache::WriteBack => ["wb", "", "", "", ""],
        StoreCache::Global => ["cg", "", "", "", ""],
        StoreCache::Streaming => ["cs", "glc slc", "nt", "glc slc dlc", "th:TH_STORE_NT"],
        StoreCache::WriteThrough => ["wt", "", "sc0 sc1", "dlc", "th:TH_STORE_NT scope:SCOPE_SYS"],
        other => panic!("the table lacks {other:?}"),
    };
    row[column(target)]
}

fn column(target: Target) -> usize {
    match target {
        Target::Nvidia(_) => 0,
        Target::Amd(Gfx::Gfx90a) => 1,
        Target::Amd(Gfx::Gfx942 | Gfx::Gfx950) => 2,
        Target::Amd(Gfx::Gfx1100) => 3,
        Target::Amd(Gfx::Gfx1201) => 4,
        _ => panic!("the tables have no column for {target}"),
    }
}

/// Whether a kernel may keep tiles in a thread's own memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Stack {
    Forbidden,
    Allowed,
}

/// Assembles the kernel with ptxas for each NVIDIA target, and checks that nothing spills.
pub fn check_with_ptxas(kernel: &Kernel, stack: Stack) {
    for target in NVIDIA {
        assemble(&crate::common::compiler().compile(kernel, target).unwrap().code, target, stack);
    }
}

pub fn assemble(ptx: &[u8], target: Target, stack: Stack) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kernel.ptx"), ptx).unwrap();
    let is_specific = after(ptx, b".target sm_90a").next().is_some();
    let architecture = if is_specific { "sm_90a" } else { target.name() };
    let arguments = ["-v", "--warning-as-error", "-arch", architecture, "kernel.ptx"];
    let output =
        Command::new("ptxas").current_dir(&folder).args(arguments).output().expect("ptxas should be on PATH");
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && report.contains(" 0 bytes spill stores"), "{report}");
    // These notes say that ptxas has serialised or fenced `wgmma`s, or ignored a `setmaxnreg`.
    assert!(!report.contains("(C75"), "{report}");
    assert!(stack == Stack::Allowed || report.contains(" 0 bytes stack frame"), "{report}");
}

pub fn check_code_objects(kernel: &Kernel, stack: Stack) {
    amd().for_each(|target| check_code_object(kernel, target, stack));
}

/// Links the kernel, and checks what the code object's notes tell the driver.
pub fn check_code_object(kernel: &Kernel, target: Target, stack: Stack) {
    const SHARED_OBJECT_FOR_AMDGPU: [u8; 4] = [3, 0, 224, 0];
    let compiled = crate::common::compiler().compile(kernel, target).unwrap();
    let (code, what) = (&compiled.code[..], format!("{} for {target}", kernel.name));
    assert!(code.starts_with(b"\x7fELF") && code[16..20] == SHARED_OBJECT_FOR_AMDGPU, "{what}");
    let has = |text: String| after(code, text.as_bytes()).next().is_some();
    // LLVM 23 spells out the triple's empty environment.
    let names_target =
        ["", "unknown"].iter().any(|environment| has(format!("amdgcn-amd-amdhsa-{environment}-{target}")));
    assert!(
        names_target && has(format!("{}.kd", compiled.entry)),
        "{what} lacks its target or its descriptor"
    );
    assert_eq!(notes(code, ".max_flat_workgroup_size"), [compiled.threads], "{what}");
    assert_eq!(notes(code, ".wavefront_size"), [target.warp().unwrap().width()], "{what}");
    assert_eq!(notes(code, ".vgpr_spill_count"), [0], "{what}");
    if stack == Stack::Forbidden && notes(code, ".private_segment_fixed_size") != [0] {
        // LLVM can leave a frame behind for scalars that it went on to keep in the lanes of a vector register.
        let is_stack_access =
            |line: &&String| line.starts_with("scratch_") || line.starts_with("buffer_store");
        assert_eq!(Listing::new(kernel, target).0.iter().find(is_stack_access), None, "{what} uses a stack");
    }

    // The launcher passes the environment, then each parameter. The driver adds the hidden ones.
    let params = kernel.params.iter().map(|&param| kernel.type_of(param).scalar.bytes());
    let mut end = 0_u32;
    let mut passed = Vec::new();
    for size in [8].into_iter().chain(params) {
        passed.push((end.next_multiple_of(size), size));
        end = end.next_multiple_of(size) + size;
    }
    let mut declared: Vec<_> = notes(code, ".offset").into_iter().zip(notes(code, ".size")).collect();
    let hidden = after(code, b".value_kind").filter(|kind| kind[1..].starts_with(b"hidden_")).count();
    declared.truncate(declared.len() - hidden);
    assert_eq!(declared, passed, "{what}");
}

/// What follows each occurrence of `pattern`.
fn after<'a>(bytes: &'a [u8], pattern: &[u8]) -> impl Iterator<Item = &'a [u8]> {
    (0..bytes.len()).filter_map(move |start| bytes[start..].strip_prefix(pattern))
}

/// Each number that has this key in a code object's notes, which are MessagePack.
pub fn notes(code: &[u8], key: &str) -> Vec<u32> {
    let number = |bytes: &[u8]| match *bytes {
        [small @ ..0x80, ..] | [0xcc, small, ..] => small.into(),
        [0xcd, high, low, ..] => u16::from_be_bytes([high, low]).into(),
        [0xce, a, b, c, d, ..] => u32::from_be_bytes([a, b, c, d]),
        _ => panic!("{key} is not a number"),
    };
    after(code, &[&[0xa0 + key.len() as u8], key.as_bytes()].concat()).map(number).collect()
}
