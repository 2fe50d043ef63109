use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::{assert_mentions, check_error, iris, stdout_of};

#[test]
fn shows_devices_tools_and_settings() {
    let report = stdout_of(iris("info").env("IRIS_DEVICE", " Reference").env("IRIS_HEAP_SIZE", "512M"));
    let report = report.split_whitespace().collect::<Vec<_>>().join(" ");
    let devices = ["selected reference", "target host", "shared memory is supported", " cuda "];
    assert_mentions(&report, &devices);
    assert_mentions(&report, &["libLLVM", "linker", "gfx942", "feature hip", "IRIS_HEAP_SIZE=512MiB"]);
}

#[test]
fn finds_and_runs_the_tools_where_sigchld_is_ignored() {
    let mut command = std::process::Command::new("env");
    command.arg("--ignore-signal=CHLD").arg(iris("").get_program()).arg("info");
    assert_mentions(&stdout_of(&mut command), &["libLLVM", "linker"]);
}

#[test]
fn a_bad_setting_is_named() {
    check_error(iris("info").env("IRIS_DEVICE", "tpu"), &["IRIS_DEVICE", "tpu", "cuda"]);
}

#[test]
fn an_absent_device_is_an_error() {
    let mut command = iris("info");
    command.env("IRIS_DEVICE", "cuda").env("CUDA_VISIBLE_DEVICES", "");
    check_error(&mut command, &["cuda", "IRIS_DEVICE=cpu"]);
}

#[test]
fn an_unusable_tool_is_an_error_after_the_whole_report() {
    for (variable, path, cause) in [
        ("IRIS_LLVM", "/no/such/libLLVM.so", "No such file"),
        // A real ELF file, which the dynamic loader is the one to refuse.
        ("IRIS_LLVM", "/bin/sh", "cannot"),
        ("IRIS_LLD", "/bin/true", "is not LLD"),
    ] {
        let mut command = iris("info");
        check_error(command.env(variable, path), &[path, cause, &format!("Set {variable}")]);
        let report = String::from_utf8(command.output().unwrap().stdout).unwrap();
        assert_mentions(&report, &["unusable: ", "IRIS_TIMEOUT="]);
    }
}

#[test]
fn a_cache_that_others_can_write_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    check_error(iris("info").env("IRIS_CACHE_DIR", folder.path()), &["writable by all users", "chmod"]);
}
