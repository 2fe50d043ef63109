//! Looks for a GPU without its vendor's library, to tell a machine that has none from one whose GPU cannot be used.

use std::fs;
use std::path::Path;

use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::gpu::driver::kfd;
use crate::kind::DeviceKind;

/// The architectures of the GPUs that are built into AMD's processors, as prefixes. Many desktops and laptops have
/// one, and nobody expects a job to run there.
const INTEGRATED: [&str; 10] = [
    "gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx115",
];

/// Whether a variable hides every GPU of this kind, as an empty `CUDA_VISIBLE_DEVICES` or `-1` does.
pub(super) fn are_hidden(kind: DeviceKind, variable: impl Fn(&str) -> Option<String>) -> bool {
    let lists = match kind {
        DeviceKind::Cuda => vec![variable("CUDA_VISIBLE_DEVICES")],
        // HIP reads CUDA's variable if its own is unset.
        _ => vec![
            variable("ROCR_VISIBLE_DEVICES"),
            variable("HIP_VISIBLE_DEVICES").or_else(|| variable("CUDA_VISIBLE_DEVICES")),
        ],
    };
    // A list ends at its first entry that is neither a number nor a UUID.
    let names_a_gpu = |list: &str| {
        list.starts_with(|first: char| first.is_ascii_digit())
            || list.starts_with("GPU-")
            || list.starts_with("MIG-")
    };
    lists.iter().flatten().any(|list| !names_a_gpu(list.trim()))
}

/// Describes a GPU of this kind that is meant for this process, in the file system whose root is `root`.
pub(super) fn find(kind: DeviceKind, root: &Path) -> Option<String> {
    if kind == DeviceKind::Cuda {
        let is_card =
            |name: &str| name.strip_prefix("nvidia").is_some_and(|rest| rest.parse::<u32>().is_ok());
        let mut files = fs::read_dir(root.join("dev")).into_iter().flatten().flatten();
        let file =
            files.find(|file| file.file_name().to_str().is_some_and(is_card) && is_granted(&file.path()));
        // The PCI classes are those of VGA and 3D controllers.
        file.map(|file| format!("an NVIDIA GPU (/dev/{})", file.file_name().display()))
            .or_else(|| without_driver(root, "NVIDIA", "0x10de", &["0x0300", "0x0302"]))
    } else {
        let is_integrated = |name: &str| INTEGRATED.iter().any(|it| name.starts_with(it));
        let card =
            kfd::gpus(root).find(|(architecture, file)| !is_integrated(architecture) && is_granted(file));
        // The PCI classes are those of Instinct cards. With no driver, a Radeon card cannot be told from a built-in GPU.
        card.map(|(architecture, _)| format!("an AMD GPU ({architecture})"))
            .or_else(|| without_driver(root, "AMD", "0x1002", &["0x0380", "0x1200"]))
    }
}

/// Whether a GPU's device file is meant for this process. A container hides a GPU by leaving out the file, and a job
/// scheduler by a cgroup, which gives `EPERM`. Wrong permissions (`EACCES`) do not hide it: they are a mistake to report.
fn is_granted(file: &Path) -> bool {
    !matches!(access(file, Access::READ_OK | Access::WRITE_OK), Err(Errno::NOENT | Errno::PERM))
}

/// Describes a card on the PCI bus that has no kernel driver. nouveau does not count, since CUDA cannot use it.
fn without_driver(root: &Path, vendor: &str, id: &str, classes: &[&str]) -> Option<String> {
    fs::read_dir(root.join("sys/bus/pci/devices")).ok()?.flatten().find_map(|card| {
        let read = |name| fs::read_to_string(card.path().join(name)).unwrap_or_default();
        let is_gpu =
            read("vendor").trim() == id && classes.iter().any(|class| read("class").starts_with(class));
        let has_driver =
            fs::read_link(card.path().join("driver")).is_ok_and(|driver| !driver.ends_with("nouveau"));
        (is_gpu && !has_driver).then(|| {
            format!("an {vendor} GPU (PCI {}) without {vendor}'s kernel driver", card.file_name().display())
        })
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use DeviceKind::{Cuda, Hip};

    fn write(root: &Path, file: &str, text: &str) {
        let file = root.join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }

    #[test]
    fn a_list_that_names_no_gpu_hides_all() {
        let hides = |kind, name: &str, list: &str| are_hidden(kind, |it| (it == name).then(|| list.into()));
        for (list, is_hidden) in
            [("", true), ("-1", true), ("NoDevFiles", true), ("0,-1", false), ("GPU-8f", false)]
        {
            assert_eq!(hides(Cuda, "CUDA_VISIBLE_DEVICES", list), is_hidden, "{list:?}");
            for name in ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] {
                assert_eq!(hides(Hip, name, list), is_hidden, "{name}={list}");
            }
        }
        assert!(!hides(Cuda, "HIP_VISIBLE_DEVICES", ""));
    }

    #[test]
    fn an_nvidia_card_counts_if_it_has_a_device_file_or_no_driver() {
        let folder = tempfile::tempdir().unwrap();
        let (root, card) = (folder.path(), "sys/bus/pci/devices/0000:3b:00.0");
        write(root, "dev/nvidiactl", "");
        write(root, &format!("{card}/vendor"), "0x10de\n");
        write(root, &format!("{card}/class"), "0x040300\n");
        assert_eq!(find(Cuda, root), None, "a sound device is no GPU");

        write(root, &format!("{card}/class"), "0x030200\n");
        assert_eq!(
            find(Cuda, root).unwrap(),
            "an NVIDIA GPU (PCI 0000:3b:00.0) without NVIDIA's kernel driver"
        );
        assert_eq!(find(Hip, root), None);

        symlink("../../drivers/nvidia", root.join(card).join("driver")).unwrap();
        assert_eq!(find(Cuda, root), None, "a container that was not given the card");

        write(root, "dev/nvidia3", "");
        assert_eq!(find(Cuda, root).unwrap(), "an NVIDIA GPU (/dev/nvidia3)");
    }

    #[test]
    fn an_amd_card_counts_if_it_has_a_device_file_and_is_not_integrated() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        for (node, simds, version) in [(0, 0, 0), (1, 4, 100_306), (2, 416, 90_010)] {
            let text = format!(
                "simd_count {simds}\ngfx_target_version {version}\ndrm_render_minor {}\n",
                128 + node
            );
            write(root, &format!("sys/class/kfd/kfd/topology/nodes/{node}/properties"), &text);
        }
        write(root, "dev/dri/renderD128", "");
        write(root, "dev/dri/renderD129", "");
        assert_eq!(find(Hip, root), None);

        write(root, "dev/dri/renderD130", "");
        assert_eq!(find(Hip, root).unwrap(), "an AMD GPU (gfx90a)");
    }
}
