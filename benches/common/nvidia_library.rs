//! Opens one of NVIDIA's libraries at run time, so that nothing else in the project needs it.

use std::path::PathBuf;
use std::process::Command;

use libloading::Library;

/// Prints the folders of the libraries that pip has installed from NVIDIA, as it does for PyTorch.
const FIND_WHEELS: &str = "import glob, nvidia
for root in nvidia.__path__: print(*glob.glob(root + '/*/lib'), sep='\\n')";

/// The first of these files that loads. It is never closed, so its functions stay valid.
pub fn open(names: &[&str]) -> Result<&'static Library, String> {
    let wheels = Command::new("python3").args(["-c", FIND_WHEELS]).output().map(|output| output.stdout);
    let wheels = String::from_utf8_lossy(&wheels.unwrap_or_default()).into_owned();
    // With no folder, the loader searches its own path.
    let folders = ["", "/usr/local/cuda/lib64"].into_iter().chain(wheels.lines());
    let mut files = folders.flat_map(|folder| names.iter().map(move |name| PathBuf::from(folder).join(name)));
    // SAFETY: the library's initialisers only set up its own state.
    let library = files.find_map(|file| unsafe { Library::new(file) }.ok());
    let absent =
        || format!("no {} on the loader's path, in /usr/local/cuda or in Python", names.join(" or "));
    Ok(Box::leak(Box::new(library.ok_or_else(absent)?)))
}
