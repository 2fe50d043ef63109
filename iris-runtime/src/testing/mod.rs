//! Runs the tests that `#[iris::test]` generates: one test for each world size of a function.

mod processes;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use iris_device::{Allocator, DeviceKind};
use parking_lot::Mutex;

use crate::log::LevelFilter;
use crate::ranks::run_threads;
use crate::{Context, Error, Result, Settings};

/// The default heap size. It is enough for most tests, and small enough for eight ranks on one GPU.
const HEAP_SIZE: usize = 64 << 20;

/// The default timeout. It is much shorter than an application's, so that a test that hangs fails soon.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The variable that limits the world sizes. See [`narrow`].
const RANKS_VARIABLE: &str = "IRIS_TEST_RANKS";

/// The variable that overrides the attribute's `run_as`.
const RUN_AS_VARIABLE: &str = "IRIS_TEST_RUN_AS";

/// One generated test, with the attribute's options still as text.
#[derive(Debug)]
pub struct Case {
    /// The module that holds all the tests of the function.
    pub module: &'static str,
    /// This test's name within that module.
    pub name: &'static str,
    /// The function under the attribute.
    pub body: fn(&Context) -> Result<()>,
    /// This test's world size.
    pub world_size: usize,
    /// All the world sizes that the attribute lists.
    pub world_sizes: &'static [usize],
    /// Whether ranks are processes, not threads.
    pub processes: bool,
    /// The device, unless `IRIS_DEVICE` is set.
    pub device: Option<&'static str>,
    /// The allocator.
    pub allocator: Option<&'static str>,
    /// The size of the heap.
    pub heap_size: Option<&'static str>,
    /// The limit on each wait.
    pub timeout: Option<&'static str>,
}

/// What a test's function may return.
#[diagnostic::on_unimplemented(message = "an `#[iris::test]` function returns nothing, or a `Result<(), _>`")]
pub trait Verdict {
    /// Converts to Iris's result. Iris's own errors are not wrapped again.
    fn into_result(self) -> Result<()>;
}

impl Verdict for () {
    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl<E: Into<Box<dyn std::error::Error>>> Verdict for Result<(), E> {
    fn into_result(self) -> Result<()> {
        self.map_err(|error| error.into().downcast().map_or_else(Error::other, |own| *own))
    }
}

/// A test's outcome. The error is the message to panic with.
type Outcome = Result<(), String>;

impl Case {
    /// Runs the test, and panics with the first cause if it fails.
    #[track_caller]
    pub fn run(&self) {
        if let Err(failure) = self.try_run() {
            panic!("{failure}");
        }
    }

    fn try_run(&self) -> Outcome {
        let settings = self.settings().map_err(|error| error.to_string())?;
        if processes::is_child() {
            processes::run_as_child(self, settings);
        }
        let allowed = std::env::var(RANKS_VARIABLE).unwrap_or_default();
        let world_size = narrow(self.world_size, self.world_sizes, &allowed)?;
        let device = settings.device.unwrap_or_else(DeviceKind::detect);
        let as_processes = match std::env::var(RUN_AS_VARIABLE).unwrap_or_default().trim() {
            "" => self.processes,
            "threads" => false,
            "processes" => true,
            other => return Err(format!("{RUN_AS_VARIABLE}={other:?}: expected threads or processes")),
        };
        let form = if as_processes { "processes" } else { "threads" };
        let world = format!("{world_size} ranks as {form} on {device} with a {} heap", settings.allocator);

        // The variables can give several tests of a function the same world. It runs once, and they share its outcome.
        static OUTCOMES: Mutex<BTreeMap<String, Arc<OnceLock<Outcome>>>> = Mutex::new(BTreeMap::new());
        let key = format!("{} {world}", self.module);
        let outcome = OUTCOMES.lock().entry(key).or_default().clone();
        let outcome = outcome.get_or_init(|| {
            // Tests take turns on the GPU. The device's own lock between worlds is not enough: it stops waiting for a
            // slow world, and it does not cover ranks that are processes.
            static GPU: Mutex<()> = Mutex::new(());
            let _gpu = device.is_gpu().then(|| GPU.lock());
            match as_processes {
                true => processes::run(self, &settings, world_size),
                false => self.run_as_threads(&settings, world_size),
            }
        });
        outcome.clone().map_err(|failure| format!("{failure}\n({world})"))
    }

    fn run_as_threads(&self, settings: &Settings, world_size: usize) -> Outcome {
        run_threads(settings, world_size, &self.body).map_err(|failure| match failure {
            (_, Error::World(error)) if error.culprit().is_some() => error.to_string(),
            (Some(rank), error) => format!("rank {rank} failed: {error}"),
            (None, error) => error.to_string(),
        })
    }

    /// `IRIS_DEVICE` overrides the attribute's device. The attribute's other options override the environment, because
    /// the test depends on them.
    fn settings(&self) -> Result<Settings> {
        let device = self.device.map(str::parse).transpose()?;
        let defaults = Settings {
            device,
            heap_size: HEAP_SIZE,
            timeout: TIMEOUT,
            log_level: LevelFilter::WARN,
            ..Settings::default()
        };
        let mut settings = defaults.with_env()?;
        if let Some(allocator) = self.allocator {
            settings.allocator = allocator.parse::<Allocator>()?;
        }
        if let Some(size) = self.heap_size {
            let refuse = |problem| Error::other(format!("heap_size = {size:?}: {problem}"));
            settings.heap_size = crate::settings::parse_size(size).map_err(refuse)?;
        }
        if let Some(time) = self.timeout {
            let refuse = |problem| Error::other(format!("timeout = {time:?}: {problem}"));
            settings.timeout = crate::settings::parse_timeout(time).map_err(refuse)?;
        }
        Ok(settings)
    }
}

/// The world size at which a test of `size` runs: the nearest of the function's `sizes` that the comma-separated list
/// `allowed` contains. If it contains none of them, the test runs at the smallest, so that no test is skipped.
fn narrow(size: usize, sizes: &[usize], allowed: &str) -> Result<usize, String> {
    if allowed.trim().is_empty() {
        return Ok(size);
    }
    let allowed: Vec<usize> = (allowed.split(',').map(|size| size.trim().parse()).collect::<Result<_, _>>())
        .map_err(|_| {
            format!("{RANKS_VARIABLE}={allowed:?}: expected world sizes with commas between, as 1,2,4")
        })?;
    let nearest = sizes.iter().filter(|size| allowed.contains(size)).min_by_key(|other| other.abs_diff(size));
    Ok(nearest.or(sizes.iter().min()).copied().unwrap_or(size))
}

#[cfg(test)]
mod tests {
    use super::narrow;

    #[test]
    fn the_variable_narrows_sizes_and_skips_no_test() {
        assert_eq!(narrow(8, &[1, 2, 8], " "), Ok(8));
        assert_eq!(narrow(8, &[1, 2, 8], "1, 2"), Ok(2));
        assert_eq!(narrow(1, &[1, 2, 8], "1,2"), Ok(1));
        assert_eq!(narrow(8, &[8, 3], "2"), Ok(3));
        assert!(narrow(2, &[2], "two").unwrap_err().contains("IRIS_TEST_RANKS=\"two\""));
    }
}
