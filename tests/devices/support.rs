//! Runs part of a test in a process of its own, on the virtual GPU or with no driver.

use std::env;
use std::fmt::Debug;
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::LazyLock;

use iris::log::LevelFilter;
use iris::{DeviceKind, Result, Settings};

const HEAP_SIZE: usize = 32 << 20;

const CHILD: &str = "DEVICES_TEST_CHILD";
const PASSED: &str = "the child has passed";

/// The environment's settings, with `device` and a small heap.
pub fn settings(device: DeviceKind) -> Settings {
    let defaults = Settings::default().with_log_level(LevelFilter::WARN);
    defaults.with_env().unwrap().with_device(device).with_heap_size(HEAP_SIZE)
}

/// Runs `test` on each host device, or only on `IRIS_DEVICE` if that is set. The test may make its world fail.
pub fn on_every_device(test: impl Fn(Settings) -> Result<()>) -> Result<()> {
    let hosts = DeviceKind::ALL.iter().copied().filter(|device| !device.is_gpu());
    match Settings::from_env()?.device {
        Some(device) => test(settings(device)),
        None => hosts.map(settings).try_for_each(test),
    }
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[track_caller]
pub fn assert_fails<T, E: Debug + ToString>(outcome: Result<T, E>, parts: &[&str]) {
    assert_says(&outcome.err().expect("it should have failed").to_string(), parts);
}

/// Checks that the log's line about the heap gives the device, an address, a length that holds the heap, and a handle.
#[track_caller]
pub fn assert_logs_the_heap(log: &str, device: DeviceKind, handle: &str) {
    let (_, line) = log.split_once(&format!("{device} allocated heap: address 0x")).expect(log);
    let (length, rest) =
        line.split_once(", length ").and_then(|(_, rest)| rest.split_once(", handle ")).expect(log);
    assert!(
        (HEAP_SIZE..2 * HEAP_SIZE).contains(&length.parse().unwrap()) && rest.starts_with(handle),
        "{log}"
    );
}

/// Runs the calling test again in a new process, because a driver reads its variables only once in a process.
pub struct Child {
    pub device: DeviceKind,
    test: &'static str,
    variables: Vec<(&'static str, String)>,
    processes: Option<usize>,
    is_mocked: bool,
    may_stop: bool,
}

impl Child {
    /// `test` is the test's path, with the crate's name first.
    pub fn new(test: &'static str, device: DeviceKind) -> Self {
        let test = test.split_once("::").unwrap().1;
        Self { device, test, variables: Vec::new(), processes: None, is_mocked: false, may_stop: false }
    }

    pub fn mocked(self) -> Self {
        Self { is_mocked: true, ..self }.set("VIRTUAL_GPU_LEAKS", 1).set("VIRTUAL_GPU_MEMORY", 1024)
    }

    pub fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    /// Starts the child as this many processes, each of which is a rank.
    pub fn processes(self, count: usize) -> Self {
        Self { processes: Some(count), ..self }
    }

    /// Lets the child pass also if the virtual GPU stops one of its kernels.
    pub fn may_stop(self) -> Self {
        Self { may_stop: true, ..self }
    }

    /// Picks the name that this child's vendor uses, such as that of a driver's function.
    pub fn call(&self, cuda: &'static str, hip: &'static str) -> &'static str {
        if self.device == DeviceKind::Cuda { cuda } else { hip }
    }

    /// Runs `body` in the child, and gives all that it printed. A test calls this once.
    pub fn run(self, body: impl FnOnce(Settings) -> Result<()>) -> String {
        if env::var_os(CHILD).is_some() {
            body(settings(self.device)).unwrap();
            println!("{PASSED}");
            process::exit(0);
        }
        let this = env::current_exe().unwrap();
        let mut command = match self.processes {
            Some(count) => {
                let mut command = Command::new(env::var_os("CARGO_BIN_EXE_iris").unwrap());
                command.args(["run", "-n", &count.to_string()]).arg(&this);
                command
            }
            None => Command::new(&this),
        };
        command.args([self.test, "--exact", "--include-ignored", "--nocapture"]).env(CHILD, "1");
        for (name, _) in
            env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"VIRTUAL_GPU_"))
        {
            command.env_remove(name);
        }
        command.env_remove("IRIS_ALLOCATOR").env_remove("IRIS_LOG_LEVEL").envs(self.variables);
        if self.is_mocked {
            let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
            let folders = env::join_paths([DRIVER.clone()].into_iter().chain(env::split_paths(&others)));
            // Iris takes a driver that the process already has, before any in ROCm's folders.
            command.env("LD_LIBRARY_PATH", folders.unwrap()).env("LD_PRELOAD", "libcuda.so");
        }
        let output = command.output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if self.may_stop && text.contains(") stops kernel `") {
            return text;
        }
        assert!(output.status.success(), "{}\n{text}", output.status);
        assert_eq!(text.matches(PASSED).count(), self.processes.unwrap_or(1), "{text}");
        text
    }
}

/// A folder that has the virtual GPU under the drivers' names. Cargo has built it beside the test.
pub static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = env::current_exe().unwrap().with_extension("driver");
    std::fs::create_dir_all(&folder).unwrap();
    for name in ["libcuda.so", "libamdhip64.so"] {
        let linked = std::os::unix::fs::symlink("../libvirtual_gpu.so", folder.join(name));
        assert!(folder.join(name).exists(), "{linked:?}");
    }
    folder
});
