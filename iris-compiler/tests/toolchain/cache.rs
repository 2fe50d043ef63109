use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};
use std::{env, io};

use iris_compiler::passes::Optimize;
use iris_compiler::{Compiled, Compiler, CpuLevel, Provenance, Target};
use tempfile::TempDir;

use crate::{AMD, NVIDIA, assert_mentions, copy};

/// A cache whose folder does not exist yet.
struct Cache {
    folder: PathBuf,
    compiler: Compiler,
    parent: TempDir,
}

impl Cache {
    fn new() -> Self {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("new/cache");
        Self { compiler: Compiler { cache_dir: Some(folder.clone()), ..Compiler::default() }, folder, parent }
    }

    fn compile(&self, lanes: u32) -> Compiled {
        self.compiler.compile(&copy(lanes), NVIDIA).unwrap()
    }

    fn entries(&self) -> Vec<PathBuf> {
        fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn a_hit_gives_what_the_miss_gave() {
    let cache = Cache::new();
    for target in [Target::HOST, NVIDIA, AMD] {
        let [miss, hit] = [(); 2].map(|()| cache.compiler.compile(&copy(1024), target).unwrap());
        assert_eq!(miss.provenance, Provenance::Compiler);
        assert_eq!(hit, Compiled { provenance: Provenance::Cache, ..miss });
    }
}

#[test]
fn whatever_changes_the_code_changes_the_key() {
    let cache = Cache::new();
    let unoptimized = Compiler { optimize: Optimize::Off, ..cache.compiler.clone() };
    let mut moved = copy(8);
    moved.locations[0].line += 1;
    let cases = [
        (&cache.compiler, copy(8), Target::HOST),
        (&cache.compiler, copy(16), Target::HOST),
        (&cache.compiler, moved, Target::HOST),
        (&cache.compiler, copy(8), Target::Cpu(CpuLevel::V3)),
        (&unoptimized, copy(8), Target::HOST),
    ];
    for (compiler, kernel, target) in &cases {
        assert_eq!(compiler.compile(kernel, *target).unwrap().provenance, Provenance::Compiler);
    }
    assert_eq!(cache.entries().len(), cases.len());
}

#[test]
fn a_hit_needs_the_same_llvm_but_never_opens_it() {
    let cache = Cache::new();
    cache.compile(8);
    // The same name, size and time, but it cannot be opened.
    let (real, _) = cache.compiler.open_llvm().unwrap();
    let (path, metadata) = (cache.parent.path().join(real.file_name().unwrap()), real.metadata().unwrap());
    let hollow = File::create(&path).unwrap();
    hollow.set_len(metadata.len()).unwrap();
    hollow.set_modified(metadata.modified().unwrap()).unwrap();
    let compiler = Compiler { llvm: Some(path), lld: Some("false".into()), ..cache.compiler.clone() };
    assert_eq!(compiler.compile(&copy(8), NVIDIA).unwrap().provenance, Provenance::Cache);

    hollow.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_mentions(compiler.compile(&copy(8), NVIDIA).unwrap_err(), &["not a 64-bit shared library"]);
}

#[test]
fn a_damaged_entry_is_replaced() {
    let cache = Cache::new();
    cache.compile(16);
    let other_kernel = fs::read(&cache.entries()[0]).unwrap();
    fs::remove_dir_all(&cache.folder).unwrap();

    let fresh = cache.compile(8);
    let path = &cache.entries()[0];
    let whole = fs::read(path).unwrap();
    let truncated = [0, 5, 30, 50, whole.len() - 1].map(|length| whole[..length].to_vec());
    // In the format's version, the checksum, the header and the code.
    let flipped = [12, 20, 60, whole.len() - 1].map(|at| {
        let mut bytes = whole.clone();
        bytes[at] ^= 2;
        bytes
    });
    for damaged in truncated.into_iter().chain(flipped).chain([other_kernel]) {
        fs::write(path, damaged).unwrap();
        assert_eq!(cache.compile(8), fresh);
        assert_eq!(cache.compile(8).provenance, Provenance::Cache);
    }
}

#[test]
fn a_folder_that_cannot_be_written_is_not_a_fault() {
    let cache = Cache::new();
    cache.compile(8);
    chmod(&cache.folder, 0o500);
    assert_eq!(cache.compile(8).provenance, Provenance::Cache);
    assert_eq!(cache.compile(16).provenance, Provenance::Compiler);
    chmod(&cache.folder, 0o700);

    // Permissions do not stop root, but a file in the way does.
    fs::remove_dir_all(&cache.folder).unwrap();
    fs::write(&cache.folder, "").unwrap();
    assert_eq!(cache.compile(8), cache.compile(8));
}

fn set_last_use(path: &Path, seconds: u64) {
    File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
}

#[test]
fn a_full_cache_evicts_the_least_recently_used_kernel_and_nothing_else() {
    let mut cache = Cache::new();
    // The same code on other lines, so that all entries are of one size.
    let compile = |cache: &Cache, line| {
        let mut kernel = copy(8);
        kernel.locations[0].line = line;
        cache.compiler.compile(&kernel, NVIDIA).unwrap().provenance
    };
    let mut kernels = Vec::new();
    for line in 1..=3 {
        compile(&cache, line);
        kernels.extend(cache.entries().into_iter().find(|entry| !kernels.contains(entry)));
        set_last_use(kernels.last().unwrap(), line.into());
    }
    let entry = fs::read(&kernels[0]).unwrap();
    let key = "0".repeat(64);
    let others = [
        ("0123456789abcdef.autotune.json".into(), &b"{}"[..]),
        ("copy.sm_90".into(), &entry),
        (format!("{key}.json"), &entry),
        (format!("{key}.sm_90"), b"only named like an entry"),
    ]
    .map(|(name, contents)| {
        let path = cache.folder.join(name);
        fs::write(&path, contents).unwrap();
        set_last_use(&path, 0);
        path
    });

    cache.compiler.cache_size = entry.len() * 7 / 2;
    assert_eq!(compile(&cache, 1), Provenance::Cache);
    assert_eq!(compile(&cache, 4), Provenance::Compiler);
    assert_eq!(kernels.iter().map(|path| path.exists()).collect::<Vec<_>>(), [true, false, true]);
    assert_eq!(compile(&cache, 4), Provenance::Cache);

    for line in 5..=8 {
        compile(&cache, line);
        assert_eq!(cache.entries().len(), 3 + others.len());
    }
    assert!(others.iter().all(|path| path.exists()));

    // A kernel that can never fit evicts nothing.
    cache.compiler.cache_size = 10;
    assert_eq!([9, 9].map(|line| compile(&cache, line)), [Provenance::Compiler; 2]);
    assert_eq!(cache.entries().len(), 3 + others.len());
}

#[test]
fn the_cache_is_private() {
    let cache = Cache::new();
    cache.compile(8);
    let entry = &cache.entries()[0];
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&cache.folder), mode(entry)), (0o700, 0o600));

    chmod(entry, 0o666);
    assert_eq!(cache.compile(8).provenance, Provenance::Compiler);
    assert_eq!(mode(entry), 0o600);

    for open in [0o777, 0o1777, 0o702] {
        chmod(&cache.folder, open);
        let error = cache.compiler.compile(&copy(8), NVIDIA).unwrap_err();
        assert_mentions(error, &[cache.folder.to_str().unwrap(), "writable by all users", "IRIS_CACHE_DIR"]);
    }
}

#[test]
fn eight_processes_share_an_empty_cache_and_leave_nothing_else() {
    const FOLDER: &str = "CACHE_TEST_FOLDER";
    if let Some(folder) = env::var_os(FOLDER) {
        // Wait until all eight have started.
        io::read_to_string(io::stdin()).unwrap();
        let cached = Compiler { cache_dir: Some(folder.into()), ..Compiler::default() };
        let [shared, own] = [cached, Compiler::default()].map(|c| c.compile(&copy(8), Target::HOST).unwrap());
        return assert_eq!(shared.code, own.code);
    }

    let (cache, temporary) = (Cache::new(), tempfile::tempdir().unwrap());
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg("cache::eight_processes").env(FOLDER, &cache.folder).env("TMPDIR", temporary.path());
    let mut children =
        [(); 8].map(|()| command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    children.iter_mut().for_each(|child| child.stdin = None);
    for output in children.map(|child| child.wait_with_output().unwrap()) {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    assert_eq!(cache.entries().len(), 1);
    assert_eq!(cache.compiler.compile(&copy(8), Target::HOST).unwrap().provenance, Provenance::Cache);
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}
