//! AMD's GPUs and their links, as the kernel's driver lists them in sysfs. That needs no ROCm, and includes the GPUs
//! that a variable hides from this process.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

/// The numbers in one `properties` file, by name.
struct Properties(HashMap<String, u64>);

impl Properties {
    /// The properties of each folder in `parent`. GPUs outside the process's cgroup are unreadable, and are left out.
    fn of_each(parent: PathBuf) -> impl Iterator<Item = (PathBuf, Self)> {
        fs::read_dir(parent).into_iter().flatten().flatten().filter_map(|entry| {
            let text = fs::read_to_string(entry.path().join("properties")).ok()?;
            let pairs = text.lines().filter_map(|line| line.split_once(' '));
            let numbers = pairs.filter_map(|(name, value)| Some((name.into(), value.parse().ok()?)));
            Some((entry.path(), Self(numbers.collect())))
        })
    }

    fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }
}

/// The nodes that are GPUs, in the file system whose root is `root`.
fn nodes(root: &Path) -> impl Iterator<Item = (PathBuf, Properties)> {
    Properties::of_each(root.join("sys/class/kfd/kfd/topology/nodes"))
        .filter(|(_, node)| node.get("simd_count") > 0)
}

/// The architecture and the device file of each GPU.
pub fn gpus(root: &Path) -> impl Iterator<Item = (String, PathBuf)> {
    nodes(root).map(|(_, node)| {
        let version = node.get("gfx_target_version");
        let architecture = format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100);
        (architecture, root.join(format!("dev/dri/renderD{}", node.get("drm_render_minor"))))
    })
}

/// Whether the link between the GPUs at two PCI addresses carries atomics, by the rule of ROCm's runtime. `None` if the
/// kernel lists no such link.
#[cfg(any(test, feature = "hip"))]
pub fn has_atomics(root: &Path, from: &str, to: &str) -> Option<bool> {
    const PCIE: u64 = 2;
    const XGMI: u64 = 11;
    const FLAGS_ARE_VALID: u64 = 1;
    /// No 32-bit atomics, no 64-bit atomics, and no peer access.
    const RESTRICTIONS: u64 = 0b1_1100;

    let folder_of = |address: &str| {
        nodes(root).find_map(|(folder, node)| {
            let (domain, id) = (node.get("domain"), node.get("location_id"));
            let theirs = format!("{domain:04x}:{:02x}:{:02x}.{}", id >> 8, id >> 3 & 0x1f, id & 7);
            theirs.eq_ignore_ascii_case(address).then_some(folder)
        })
    };
    let (from, to) = (folder_of(from)?, folder_of(to)?);
    if from == to {
        // Two partitions of one GPU.
        return Some(true);
    }
    let to: u64 = to.file_name()?.to_str()?.parse().ok()?;
    let mut links =
        ["io_links", "p2p_links"].into_iter().flat_map(|kind| Properties::of_each(from.join(kind)));
    let (_, link) = links.find(|(_, link)| link.get("node_to") == to)?;
    Some(match link.get("flags") {
        flags if flags & FLAGS_ARE_VALID != 0 => flags & RESTRICTIONS == 0,
        _ => matches!(link.get("type"), PCIE | XGMI),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_has_atomics_unless_its_flags_deny_them() {
        let root = tempfile::tempdir().unwrap();
        let write = |folder: &str, text: &str| {
            let folder = root.path().join("sys/class/kfd/kfd/topology/nodes").join(folder);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("properties"), text).unwrap();
        };
        for node in 1..=5 {
            write(
                &node.to_string(),
                &format!("simd_count 4\ndomain 0\nlocation_id {}\n", (0xc0 + node) << 8),
            );
        }
        write("1/io_links/0", "type 11\nnode_to 2\nflags 1\n");
        write("1/p2p_links/0", "type 2\nnode_to 3\nflags 9\n");
        write("1/p2p_links/1", "type 2\nnode_to 4\nflags 0\n");
        let answers = [1, 2, 3, 4, 5, 6]
            .map(|to| has_atomics(root.path(), "0000:c1:00.0", &format!("0000:C{to}:00.0")));
        assert_eq!(answers, [Some(true), Some(true), Some(false), Some(true), None, None]);
    }
}
