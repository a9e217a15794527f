//! The host's memory, within the limits of this process's control groups.

use std::path::Path;

use super::SystemFiles;

/// The files of cgroup v2 and v1 that limit memory. Beyond `memory.high` a process crawls.
const LIMITS: [&str; 3] = ["memory.max", "memory.high", "memory.limit_in_bytes"];

/// The bytes of memory that this process may use: what is installed, or less where a container or a
/// scheduler limits it.
pub fn host_memory() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let installed = Some(system.total_memory()).filter(|&bytes| bytes > 0);
    installed.into_iter().chain(cgroup_limit(&SystemFiles::own())).min()
}

/// The lowest limit of this process's group and of those above it. SLURM limits the job and the
/// step, and puts the process into a group below them.
fn cgroup_limit(system: &SystemFiles) -> Option<u64> {
    let groups = system.read("/proc/self/cgroup")?;
    let mounts = system.read("/proc/self/mountinfo")?;
    let mut limits = Vec::new();
    for mount in mounts.lines().filter_map(Mount::parse) {
        let group = groups.lines().find_map(|line| mount.group_in(line));
        for folder in group.unwrap_or(Path::new("")).ancestors() {
            let texts = LIMITS.map(|file| system.read(mount.point.join(folder).join(file)));
            // Where there is no limit, v2 says `max`.
            limits.extend(texts.iter().flatten().filter_map(|text| text.parse::<u64>().ok()));
        }
    }
    limits.into_iter().min()
}

/// A mounted hierarchy of groups that can limit memory.
struct Mount<'a> {
    /// The group that is at `point`. A container may see only its own part of the hierarchy.
    root: &'a Path,
    point: &'a Path,
    /// Its name in `/proc/self/cgroup`, which is empty for v2.
    controller: &'static str,
}

impl<'a> Mount<'a> {
    /// Parses a line of `/proc/self/mountinfo`: `ID PARENT DEVICE ROOT POINT ... - TYPE SOURCE
    /// OPTIONS`.
    fn parse(line: &'a str) -> Option<Self> {
        let (mount, file_system) = line.split_once(" - ")?;
        let controller = match file_system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => "",
            ["cgroup", _, options] if options.split(',').any(|name| name == "memory") => "memory",
            _ => return None,
        };
        let mut paths = mount.split(' ').skip(3).map(Path::new);
        Some(Self { root: paths.next()?, point: paths.next()?, controller })
    }

    /// The folder below `point` of the group in `ID:CONTROLLERS:GROUP`, if it is in this hierarchy.
    fn group_in<'b>(&self, line: &'b str) -> Option<&'b Path> {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let is_here = controllers.split(',').any(|name| name == self.controller);
        Path::new(group).strip_prefix(self.root).ok().filter(|_| is_here)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw";

    /// The limit that is found on a made-up system. The names of `files` are relative to
    /// `/sys/fs/cgroup`.
    fn limit(mounts: &str, groups: &str, files: &[(&str, &str)]) -> Option<u64> {
        let names: Vec<_> =
            files.iter().map(|(name, _)| format!("/sys/fs/cgroup/{name}")).collect();
        let mut all = vec![("/proc/self/mountinfo", mounts), ("/proc/self/cgroup", groups)];
        all.extend(names.iter().zip(files).map(|(name, (_, text))| (name.as_str(), *text)));
        let (system, _folder) = SystemFiles::made_up(&all);
        cgroup_limit(&system)
    }

    #[test]
    fn the_lowest_limit_above_a_nested_group_counts() {
        let files = [
            ("slurm/memory.max", "9000"),
            ("slurm/job_7/memory.max", "4000"),
            ("slurm/job_7/step_0/memory.max", "5000"),
            ("slurm/job_7/step_0/task_0/memory.max", "max"),
            ("slurm/job_8/memory.max", "1000"),
            ("slurm/job_9/memory.high", "3000"),
        ];
        assert_eq!(limit(V2, "0::/slurm/job_7/step_0/task_0", &files), Some(4000));
        assert_eq!(limit(V2, "0::/slurm/job_9", &files), Some(3000));
        assert_eq!(limit(V2, "0::/user.slice", &files), None);
    }

    #[test]
    fn version_1_has_a_hierarchy_of_its_own_for_memory() {
        let mounts = "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                      40 36 0:36 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
                      46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw";
        let files = [
            ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/job_7/memory.limit_in_bytes", "4000"),
            ("memory/other/memory.limit_in_bytes", "1000"),
        ];
        let groups = "5:cpu:/other\n4:memory:/job_7/step_0\n0::/other";
        assert_eq!(limit(mounts, groups, &files), Some(4000));
    }

    #[test]
    fn a_container_sees_its_own_group_at_the_mount_point() {
        assert_eq!(limit(V2, "0::/", &[("memory.max", "2000")]), Some(2000));
        let mount = "40 36 0:36 /docker/ab /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory";
        let files = [
            ("memory/memory.limit_in_bytes", "2000"),
            ("memory/inner/memory.limit_in_bytes", "1500"),
        ];
        assert_eq!(limit(mount, "4:memory:/docker/ab", &files), Some(2000));
        assert_eq!(limit(mount, "4:memory:/docker/ab/inner", &files), Some(1500));
        assert_eq!(limit(mount, "4:memory:/elsewhere", &files), Some(2000));
    }

    #[test]
    fn a_system_without_groups_has_no_limit() {
        assert_eq!(cgroup_limit(&SystemFiles::made_up(&[]).0), None);
    }
}
