//! `iris bundle`, and the programs that then run with no LLVM. The program is this test binary, or `iris bench`.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use iris::prelude::*;

use crate::{assert_mentions, check_error, iris, stdout_of};

const ROLE: &str = "BUNDLE_TEST_ROLE";

#[iris_kernel]
fn pass_on(out: Symmetric<u32>, index: usize, #[comptime] value: u32) {
    debug!("writing to element {index}");
    out.on(next_rank())[index] = value;
}
const LINE_OF_WRITE: u32 = line!() - 2;

/// The ranks' part. A `role` is `put`, `shift`, or the value to write and its index.
fn play(role: &str) -> iris::Result<()> {
    let ctx = iris::init()?;
    if role == "shift" {
        let (src, dst) = (ctx.arange::<u32>(8)?, ctx.zeros::<u32>(8)?);
        for start in [4, 1] {
            ctx.put(&src.slice(start..)?, &dst, ctx.rank())?;
        }
        assert_eq!(dst.to_vec()?, [1, 2, 3, 4, 5, 6, 7, 0]);
        return Ok(());
    }
    let Some((value, index)) = role.split_once(' ') else {
        let data = ctx.ones::<u32>(4)?;
        return ctx.put(&data, &data, ctx.rank());
    };
    let (value, index): (u32, usize) = (value.parse().unwrap(), index.parse().unwrap());
    let out = ctx.zeros::<u32>(4)?;
    iris::bundle::include(pass_on::kernel(9)?)?;
    pass_on::launch(&ctx, 0, &out, 0, 10)?;
    pass_on::launch(&ctx, 1, &out, index, value)?;
    ctx.barrier()?;
    assert_eq!(out.to_vec()?[index], value);
    Ok(())
}

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn iris(&self, arguments: &str) -> Command {
        let mut command = iris(arguments);
        command.current_dir(&self.0).envs([("IRIS_DEVICE", "cpu"), ("IRIS_LOG_LEVEL", "warn")]);
        command
    }

    /// `iris`, on a machine that has the bundle and no LLVM.
    fn deployed(&self, arguments: &str) -> Command {
        let mut command = self.iris(arguments);
        command.envs([("IRIS_BUNDLE", "kernels.iris"), ("IRIS_LLVM", "/absent"), ("IRIS_LLD", "/absent")]);
        command
    }

    fn file(&self) -> impl AsRef<Path> {
        self.0.path().join("kernels.iris")
    }
}

/// Gives `command` this binary as its program, and returns whether it passed and what it said.
fn with_ranks(mut command: Command, role: &str) -> (bool, String) {
    let test = "bundle::a_program_runs_from_its_bundle";
    command.arg(env::current_exe().unwrap()).args(["--exact", "--nocapture", test]);
    let output = command.env(ROLE, role).output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&output.stderr).into())
}

#[track_caller]
fn check(command: Command, role: &str, passes: bool, expected: &[&str]) {
    let (passed, log) = with_ranks(command, role);
    assert_eq!(passed, passes, "{log}");
    assert!(!expected.is_empty() || log.is_empty(), "{log}");
    assert_mentions(&log, expected);
}

#[test]
fn a_program_runs_from_its_bundle() {
    if let Ok(role) = env::var(ROLE) {
        return play(&role).unwrap();
    }
    let folder = Folder::new();
    check(folder.iris("bundle --target x86-64-v2"), "7 0", true, &[]);
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 1);
    let run = || folder.deployed("run -n 3");
    check(run(), "7 3", true, &[]);
    check(run(), "9 3", true, &[]);
    check(run(), "10 3", true, &[]);
    check(run(), "7 4", false, &[&format!("bundle.rs:{LINE_OF_WRITE}: index 4 is out of range")]);
    check(run(), "8 0", false, &["kernels.iris lacks `pass_on<value=8>` for host", "iris::bundle::include"]);

    let mut with_llvm = folder.iris("run -n 2");
    with_llvm.env("IRIS_BUNDLE", "kernels.iris");
    check(with_llvm, "8 0", true, &["WARN", "lacks `pass_on<value=8>`", "compiled now"]);

    let mut elsewhere = run();
    elsewhere.env("IRIS_DEVICE", "simt32");
    check(elsewhere, "7 0", false, &["for x86-64-v2", "--target simt32"]);

    check(folder.iris("bundle --target simt32 --append"), "8 0", true, &[]);
    let listed = ["- simt32: pass_on<value=8>", "- x86-64-v2: pass_on<value=7>", "6 kernels"];
    assert_mentions(&stdout_of(&mut folder.deployed("info")), &listed);
}

#[test]
fn a_bundle_that_lacks_a_logging_variant_warns_and_runs() {
    let folder = Folder::new();
    let logged = |role| {
        let mut run = folder.deployed("run -n 2");
        run.envs([
            ("IRIS_LOG_LEVEL", "debug"),
            ("IRIS_TRACE", "t.json"),
            ("IRIS_TRACE_ANNOTATION_LEVEL", "1"),
        ]);
        with_ranks(run, role)
    };
    check(folder.iris("bundle --target host"), "7 0", true, &[]);
    let (passed, log) = logged("7 1");
    assert!(passed && log.contains("--all-logs") && !log.contains("writing to"), "{log}");
    let (passed, log) = logged("7 4");
    assert!(!passed && log.contains(&format!("bundle.rs:{LINE_OF_WRITE}: index 4")), "{log}");

    check(folder.iris("bundle --target host --all-logs"), "7 0", true, &[]);
    let (passed, log) = logged("7 1");
    assert!(passed && !log.contains("WARN"), "{log}");
    assert_mentions(&log, &["writing to element 1", "from the bundle: pass_on"]);
}

#[test]
fn a_gpu_gets_its_own_tile_sizes_with_no_gpu_here() {
    let folder = Folder::new();
    check(folder.iris("bundle --target sm_90,GFX942 -n 1"), "put", true, &[]);
    let listed =
        ["- sm_90: put<T=u32, BLOCK=1024,", "- gfx942: put<T=u32, BLOCK=1024,", "- sm_90: fill_value<T=u32>"];
    assert_mentions(&stdout_of(&mut folder.deployed("info")), &listed);
}

#[test]
fn a_bundle_has_both_variants_and_can_do_without_the_fast_one() {
    const FAST: &str = "from the bundle: put<T=u32, BLOCK=1024, load=Default, store=Default> (fast) for";
    const GENERAL: &str = "from the bundle: put<T=u32, BLOCK=1024, load=Default, store=Default> for";
    let folder = Folder::new();
    for (optimize, has_fast) in [("1", true), ("0", false)] {
        let mut bundle = folder.iris("bundle --target simt32 -n 1");
        bundle.env("IRIS_OPTIMIZE", optimize);
        check(bundle, "put", true, &[]);
        let mut run = folder.deployed("run -n 1");
        run.envs([("IRIS_DEVICE", "simt32"), ("IRIS_LOG_LEVEL", "debug")]);
        let (passed, log) = with_ranks(run, "shift");
        assert!(passed && log.contains(GENERAL) && !log.contains("WARN"), "{log}");
        assert_eq!(log.contains(FAST), has_fast, "{log}");
    }
}

#[test]
fn a_transfer_is_bundled_with_the_modifiers_of_both_makers_of_processors() {
    let folder = Folder::new();
    check(folder.iris("bundle --target x86-64-v2 -n 1"), "put", true, &[]);
    let listed =
        ["load=Default, store=Global>", "load=Streaming, store=Streaming>", "load=Default, store=Streaming>"];
    assert_mentions(&stdout_of(&mut folder.deployed("info")), &listed);
}

/// A run at one size and one number of ranks must do for all.
fn check_library(operations: &[&str], small: &str, others: &str) {
    for operation in operations {
        let folder = Folder::new();
        let mut bundle = folder.iris("bundle --target x86-64-v2");
        bundle.arg(env::var_os("CARGO_BIN_EXE_iris").unwrap()).args(["bench", operation]);
        stdout_of(bundle.args(small.split(' ')));
        for ranks in [2, 3] {
            stdout_of(&mut folder.deployed(&format!("bench {operation} -n {ranks} {others}")));
        }
    }
}

#[test]
#[ignore = "needs a minute"]
fn the_librarys_operations_are_bundled_for_every_size() {
    check_library(&["put", "all_reduce", "all_gather"], "--sizes 24", "--sizes 48,600K,9M");
    check_library(
        &["matmul_all_reduce", "all_gather_matmul"],
        "--shape 8x8x8",
        "--shape 1536x1536x8,512x512x512",
    );
}

/// `simt` chooses between packets, one fenced round and shards, as a GPU does.
#[test]
#[ignore = "needs minutes; run on request"]
fn a_gpus_protocols_are_bundled_for_every_size() {
    for operation in ["all_reduce", "reduce_scatter", "reduce", "all_gather", "broadcast"] {
        let folder = Folder::new();
        let mut bundle = folder.iris("bundle --target simt32");
        stdout_of(
            bundle
                .arg(env::var_os("CARGO_BIN_EXE_iris").unwrap())
                .args(["bench", operation, "--sizes", "24"]),
        );
        for protocol in ["", "--protocol staged"] {
            let mut bench =
                folder.deployed(format!("bench {operation} -n 3 --sizes 48,6K {protocol}").trim_end());
            stdout_of(bench.env("IRIS_DEVICE", "simt32"));
        }
    }
}

#[test]
fn a_file_that_is_no_bundle_is_refused_and_kept() {
    let folder = Folder::new();
    let output = folder.deployed("bench put").output().unwrap();
    assert!(!output.status.success());
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["bundle kernels.iris: No such file"]);
    for (contents, cause) in [
        ("my notes", "not a file that `iris bundle` made"),
        ("iris-bundle 1\ncut", "truncated"),
        ("iris-bundle 2\n", "version 2"),
    ] {
        fs::write(folder.file(), contents).unwrap();
        check_error(&mut folder.deployed("info"), &["kernels.iris", cause]);
        check_error(&mut folder.iris("bundle --target host true"), &[cause]);
        assert_eq!(fs::read_to_string(folder.file()).unwrap(), contents);
    }
}

#[test]
fn the_output_goes_through_links_and_keeps_its_permissions() {
    let folder = Folder::new();
    let [link, inner, file] =
        ["kernels.iris", "store/latest", "store/1.iris"].map(|name| folder.0.path().join(name));
    fs::create_dir(folder.0.path().join("store")).unwrap();
    symlink(&inner, &link).unwrap();
    symlink("1.iris", &inner).unwrap();
    check(folder.iris("bundle --target x86-64-v2 -n 1"), "7 0", true, &[]);
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    check(folder.iris("bundle --target x86-64-v2 -n 1 --append"), "8 0", true, &[]);
    assert!(link.is_symlink() && inner.is_symlink());
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_mentions(&stdout_of(&mut folder.deployed("info")), &["pass_on<value=7>", "pass_on<value=8>"]);

    symlink("circle", folder.0.path().join("circle")).unwrap();
    check_error(&mut folder.iris("bundle --target host -o circle true"), &["circle", "symbolic links"]);
}

#[test]
fn a_file_that_the_run_itself_makes_is_not_overwritten() {
    let folder = Folder::new();
    let mut bundle = folder.iris("bundle --target x86-64-v2 -n 1 sh -c");
    bundle.args([r#"echo results > kernels.iris; exec "$@""#, "sh"]);
    check(bundle, "7 0", false, &["not a file that `iris bundle` made"]);
    assert_eq!(fs::read_to_string(folder.file()).unwrap(), "results\n");
}

#[test]
fn a_run_that_gives_nothing_writes_nothing() {
    let folder = Folder::new();
    check_error(&mut folder.iris("bundle --target host true"), &["true launched no kernel"]);
    check_error(&mut folder.iris("bundle --target host false"), &["rank"]);
    check_error(&mut folder.iris("bundle --target host -o no/such.iris true"), &["no/such.iris"]);
    check_error(&mut folder.iris("bundle --target sm_9 true"), &["sm_9", "sm_90"]);
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 0);
}

/// Unpacks a bundle of a released format, made as in `a_program_runs_from_its_bundle`. Never make one again: users have
/// such files. When its code stops working, raise `abi::VERSION` and store another beside it.
fn folder_with_stored(bundle: &[u8]) -> Folder {
    let folder = Folder::new();
    fs::write(folder.file(), bundle).unwrap();
    let listed = ["6 kernels", "- sm_80: pass_on<value=9>", "- x86-64-v2: pass_on<value=7>"];
    assert_mentions(&stdout_of(&mut folder.deployed("info")), &listed);
    folder
}

#[test]
fn a_stored_bundle_opens_whole_and_runs() {
    let folder = folder_with_stored(include_bytes!("stored/bundle-1-abi-3.iris"));
    check(folder.deployed("run -n 2"), "7 1", true, &[]);
    check(folder.deployed("run -n 5"), "7 1", true, &[]);
    check(folder.deployed("run -n 2"), "7 4", false, &["index 4 is out of range"]);
}

/// Code of ABI 2 would misread the table of peers, and write to the wrong place.
#[test]
fn a_stored_bundle_of_an_earlier_abi_opens_whole_and_its_code_never_runs() {
    let folder = folder_with_stored(include_bytes!("stored/bundle-1-abi-2.iris"));
    check(folder.deployed("run -n 4"), "7 1", false, &["kernels.iris lacks", "bundle this program again"]);

    let mut with_llvm = folder.iris("run -n 4");
    with_llvm.env("IRIS_BUNDLE", "kernels.iris");
    check(with_llvm, "7 1", true, &["lacks `pass_on<value=7>`", "compiled now"]);
}
