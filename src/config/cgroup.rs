//! Finds the memory limit of the process's control group, as a container or systemd sets it.

use std::{fs, path::Path};

/// `None` where there is no limit, or no control groups.
pub fn memory_limit() -> Option<u64> {
    lowest_limit(&fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
}

/// A limit on any ancestor applies too. A container may see its own group as the root.
fn lowest_limit(groups: &str, root: &Path) -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (folder, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read =
            |group| fs::read_to_string(folder.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_group_counts_in_both_versions() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("pod/app")).unwrap();
        fs::create_dir_all(root.path().join("memory")).unwrap();
        for (file, limit) in [
            ("pod/app/memory.max", "max\n"),
            ("pod/memory.max", "500\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
        ] {
            fs::write(root.path().join(file), limit).unwrap();
        }
        assert_eq!(lowest_limit("0::/pod/app\n", root.path()), Some(500));
        assert_eq!(lowest_limit("4:memory:/docker/1f\n1:cpu:/\n0::/\n", root.path()), Some(700));
        assert_eq!(lowest_limit("0::/\n", root.path()), None);
    }
}
