//! Triton's kernels, which benches/triton/export.py compiles. They are launched from here, so that they share Iris's
//! buffers, stream and clock, and pay nothing for Python.

use std::ffi::CString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use iris::prelude::*;
use serde::Deserialize;

use crate::driver::{Argument, Card, Function, tensor_map};
use crate::report::{Aim, Rival};
use crate::timing::Contender;
use crate::{Bench, Result};

/// Where the script is, from the root of the repository or of the pack's `source`.
const SCRIPT: &str = "benches/triton/export.py";

#[derive(Deserialize)]
struct Manifest {
    version: String,
    target: String,
    kernels: Vec<Candidate>,
}

/// One of the kernels of benches/triton/kernels.py, with one tile and one choice of settings.
#[derive(Deserialize)]
pub struct Candidate {
    kernel: String,
    pub tile: Vec<usize>,
    settings: String,
    file: PathBuf,
    threads: u32,
    shared_bytes: u32,
    /// The global memory in which each program builds its tensor maps.
    scratch_bytes: usize,
    /// Whether its grid has at most one program for each multiprocessor.
    is_persistent: bool,
    /// If the host makes the tensor maps, one for each matrix.
    maps: Vec<MapLayout>,
}

#[derive(Deserialize)]
struct MapLayout {
    block_size: [u32; 2],
    swizzle: usize,
}

/// A kernel's arguments: matrices, and then addresses and integers.
pub struct Arguments<'a> {
    pub matrices: &'a [&'a Buffer<bf16>],
    pub scalars: &'a [usize],
}

pub struct Triton {
    version: String,
    candidates: Vec<(Candidate, Function)>,
}

impl Triton {
    /// Loads the kernels in `folder`, or has Python compile them.
    pub fn open(card: &Card, folder: Option<PathBuf>, is_virtual: bool) -> Result<Self> {
        let (target, scratch) = (format!("sm_{}", card.capability), tempfile::tempdir()?);
        if folder.is_none() {
            let mut python = Command::new("python3");
            python
                .args(["-B", SCRIPT, &target])
                .arg(scratch.path())
                .args(is_virtual.then_some("--virtual-gpu"));
            let output = python.output().map_err(|error| format!("cannot run python3: {error}"))?;
            let errors = String::from_utf8_lossy(&output.stderr);
            if !output.status.success() {
                return Err(format!("{SCRIPT} failed: {}", errors.lines().last().unwrap_or_default()).into());
            }
            errors
                .lines()
                .filter(|line| line.starts_with("Triton cannot"))
                .for_each(|line| println!("{line}"));
        }
        let folder = folder.unwrap_or(scratch.path().into());
        let read =
            |file| fs::read(folder.join(file)).map_err(|error| format!("{}: {error}", folder.display()));
        let manifest: Manifest = serde_json::from_slice(&read(PathBuf::from("manifest.json"))?)?;
        if manifest.target != target {
            return Err(format!("its kernels are for {}, and the card is {target}", manifest.target).into());
        }
        let mut candidates = Vec::new();
        for candidate in manifest.kernels {
            let (code, name) = (read(candidate.file.clone())?, CString::new(&*candidate.kernel)?);
            let function = card.load(&code, &name, candidate.threads, candidate.shared_bytes)?;
            candidates.extend(function.map(|function| (candidate, function)));
        }
        Ok(Self { version: manifest.version, candidates })
    }
}

/// The fastest of Triton's candidates for `kernel`. `grid` gives the programs that cover the work, or `None` for a
/// candidate that does not apply.
///
/// # Safety
///
/// `arguments` must be those of the kernel in kernels.py, and describe buffers that outlive the result.
pub unsafe fn autotuned<'a>(
    bench: &'a Bench,
    kernel: &str,
    arguments: &Arguments,
    grid: impl Fn(&Candidate) -> Option<[usize; 2]>,
    aim: Option<Aim>,
) -> Result<Rival<'a>> {
    let (card, triton) = match (&bench.card, &bench.triton) {
        (Ok(card), Ok(triton)) => (card, triton),
        (Err(reason), _) | (_, Err(reason)) => {
            return Ok(Rival { name: "Triton", contender: Err(reason.clone()), aim });
        }
    };
    let mut contenders = Vec::new();
    for (candidate, function) in triton.candidates.iter().filter(|(candidate, _)| candidate.kernel == kernel)
    {
        let Some([across, down]) = grid(candidate) else { continue };
        let across = if candidate.is_persistent { across.min(card.multiprocessors) } else { across };
        let scratch = bench.ctx.zeros::<u8>(across * down * candidate.scratch_bytes)?;
        let (values, grid) = (candidate.values(arguments, &scratch)?, [across.try_into()?, down.try_into()?]);
        let name = format!("Triton {}, {:?}, {}", triton.version, candidate.tile, candidate.settings);
        contenders.push(Contender::new(name, move || {
            let _kept = &scratch;
            let mut pointers: Vec<_> =
                values.iter().map(|value| (&raw const *value).cast_mut().cast()).collect();
            // SAFETY: the caller vouches for the arguments, and the scratch memory has the size that Triton asked for.
            unsafe { card.launch(*function, grid, &mut pointers) }
        }));
    }
    let count = contenders.len();
    let fastest =
        bench.timer.fastest(contenders)?.ok_or("none of its kernels compiled and fits the card".into());
    let contender = fastest.map(|it| Contender { name: format!("{} (fastest of {count})", it.name), ..it });
    Ok(Rival { name: "Triton", contender, aim })
}

impl Candidate {
    /// The kernel's parameters, as Triton's launcher passes them.
    fn values(&self, arguments: &Arguments, scratch: &Buffer<u8>) -> Result<Vec<Argument>> {
        let mut values = Vec::new();
        for (index, matrix) in arguments.matrices.iter().enumerate() {
            if let Some(map) = self.maps.get(index) {
                values.push(tensor_map(matrix, map.block_size, map.swizzle)?);
                values.extend([matrix.rows(), matrix.cols(), matrix.row_stride(), 1].map(Argument::from));
            } else {
                values.push((matrix.as_ptr() as usize).into());
            }
        }
        // The last parameter is the memory of Triton's profiler, which is off.
        let hidden = [scratch.as_ptr() as usize, 0];
        values.extend(arguments.scalars.iter().chain(&hidden).map(|&scalar| Argument::from(scalar)));
        Ok(values)
    }
}
